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

    With `summed`, each tensor-parallel rank holds the whole weight but part of its gradient. With
    `ep`, so many replicas each hold a run of its first dimension, which counts experts.
    """

    homes: frozenset[Home]
    shape: tuple[int, ...]
    shard: Shard | None = None
    summed: bool = False
    ep: int = 1

    @property
    def local_shape(self) -> list[int]:
        """The first TP rank's, which is the largest."""
        return self.shape_on(0)

    def shape_on(self, tp_rank: int) -> list[int]:
        sizes = list(self.shape)
        if self.shard is not None:
            sizes = self.shard.local_shape(sizes, tp_rank == self.shard.owners[-1])
        return [sizes[0] // self.ep, *sizes[1:]] if sizes else []


@dataclass(frozen=True)
class Bucket:
    """Parameters that the same ranks hold alike, laid end to end in one flat tensor.

    The holders are `ranks` of every replica, or for experts of every `ep`-th. They sum its
    gradient, and each then optimizes one equal piece, so data parallelism and tied weights are the
    same mechanism.
    """

    part: str
    stage: int
    ranks: tuple[int, ...]
    tp_rank: int
    names: tuple[str, ...]
    nbytes: int  # in the dtype that kernels compute with
    master_bytes: int  # in the dtype that the optimizer updates and gradients are summed in
    repeats: int  # how many of a replica's ranks compute the same whole gradient
    ep: int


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

    def holders(self, bucket: Bucket, rank: int = 0) -> tuple[int, ...]:
        """Returns the world ranks that hold a bucket, with the experts of `rank`'s replica."""
        replicas = range(rank // self.llm.size % bucket.ep, self.replicas, bucket.ep)
        return tuple(replica * self.llm.size + at for replica in replicas for at in bucket.ranks)

    def data_groups(self) -> list[tuple[int, ...]]:
        kinds = {(bucket.ranks, bucket.ep): bucket for bucket in self.buckets}.values()
        return [self.holders(x, replica * self.llm.size) for x in kinds for replica in range(x.ep)]

    def ep_rank(self, rank: int) -> int:
        return rank // self.llm.size % self.llm.ep

    def expert_group(self, rank: int) -> tuple[int, ...]:
        """Returns the ranks that have `rank`'s place in the replicas that share its experts."""
        first = rank - self.ep_rank(rank) * self.llm.size
        return tuple(range(first, first + self.llm.ep * self.llm.size, self.llm.size))

    def tensor_groups(self) -> list[tuple[int, ...]]:
        """Returns the world ranks of each tensor-parallel group, of every part."""
        sizes = sorted({part.grid.tp for part in self.parts.values()} - {1})
        return [
            tuple(range(first, first + size))
            for size in sizes
            for first in range(0, self.world_size, size)
        ]
