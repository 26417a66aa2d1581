"""Who holds what. A layout only ever grows, when a new trace uses parameters for the first time."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from optimus_fx.ir.grid import LLM, Grid, Home
from optimus_fx.partitioner.sharding import Shard


@dataclass(frozen=True)
class Part:
    """The LLM or one encoder. `layers` gives each layer's stage, in the order in which they run."""

    grid: Grid
    layers: dict[str, int]
    sharded_blocks: int = 0
    whole_blocks: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    """A parameter's stages (several if it is tied) and its tensor-parallel shard.

    With `summed`, each tensor-parallel rank holds the whole weight but part of its gradient.
    """

    homes: frozenset[Home]
    shape: tuple[int, ...]
    shard: Shard | None = None
    summed: bool = False

    @property
    def local_shape(self) -> list[int]:
        return list(self.shape) if self.shard is None else self.shard.local_shape(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Parameters that the same ranks hold alike, laid end to end in one flat tensor.

    The holders are `ranks` of every replica. They sum its gradient, and each then optimizes one
    equal piece, so data parallelism and tied weights are the same mechanism.
    """

    part: str
    stage: int
    ranks: tuple[int, ...]
    tp_rank: int
    names: tuple[str, ...]
    nbytes: int  # in the dtype that kernels compute with
    master_bytes: int  # in the dtype that the optimizer updates and gradients are summed in
    repeats: int  # how many of a replica's ranks compute the same whole gradient


@dataclass(frozen=True)
class Layout:
    """Where all parts and parameters are. Ranks count within one replica, as all are alike.

    Replicas reduce the buckets in `reduction_order`, and then any others, last used first.
    """

    world_size: int
    llm: Grid
    recompute: str = "none"
    sequence_parallel: bool = False
    parts: Mapping[str, Part] = field(default_factory=dict)
    parameters: Mapping[str, Placement] = field(default_factory=dict)
    buckets: tuple[Bucket, ...] = ()
    reduction_order: tuple[int, ...] = ()

    @property
    def replicas(self) -> int:
        return self.world_size // self.llm.size

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.parts if name != LLM]

    def buckets_with(self, names: Set[str]) -> frozenset[int]:
        indexed = enumerate(self.buckets)
        return frozenset(index for index, bucket in indexed if not names.isdisjoint(bucket.names))

    def holders(self, bucket: Bucket) -> tuple[int, ...]:
        """Returns the world ranks that hold a bucket."""
        return self.in_all_replicas(bucket.ranks)

    def in_all_replicas(self, ranks: tuple[int, ...]) -> tuple[int, ...]:
        firsts = range(0, self.world_size, self.llm.size)
        return tuple(first + rank for first in firsts for rank in ranks)

    def tensor_groups(self) -> list[tuple[int, ...]]:
        """Returns the world ranks of each tensor-parallel group, of every part."""
        sizes = sorted({part.grid.tp for part in self.parts.values()} - {1})
        return [
            tuple(range(first, first + size))
            for size in sizes
            for first in range(0, self.world_size, size)
        ]
