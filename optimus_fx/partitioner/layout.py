"""Who holds what. A layout only ever grows, when a new trace uses parameters for the first time."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from optimus_fx.ir.grid import LLM, Grid, Home
from optimus_fx.partitioner.sharding import Shard

Ranks = tuple[int, ...]
ALIGNMENT = 64  # elements; GPU matrix kernels want aligned weights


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

    The holders have the positions `ranks` in every replica, or for experts in every `ep`-th. They
    sum its gradient, and each then optimizes one equal piece, so data parallelism and tied weights
    are the same mechanism.

    Under FSDP it is first cut into `shards`. A holder keeps one, and its *sharers* have the others:
    they are on its pipeline rank, in its block of `fsdp` replicas. The holders of one shard are its
    *copies*, and treat it as others do a whole bucket. The buckets of one `unit` travel together.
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
    fsdp: int = 0
    shards: int = 1
    unit: str = ""


@dataclass(frozen=True)
class Layout:
    """Where all parts and parameters are. World ranks count through TP, CP, PP and then DP.

    Replicas reduce the buckets in `reduction_order`, and then any others, last used first. The
    sharded buckets that are `kept` are gathered once a step, and the others for each pass. Of
    those, the `pinned` ones are kept however short memory is.
    """

    world_size: int
    llm: Grid
    recompute: str = "none"
    sequence_parallel: bool = False
    parts: Mapping[str, Part] = field(default_factory=dict)
    parameters: Mapping[str, Placement] = field(default_factory=dict)
    buckets: tuple[Bucket, ...] = ()
    reduction_order: tuple[int, ...] = ()
    kept: frozenset[int] = frozenset()
    pinned: frozenset[int] = frozenset()

    @property
    def replicas(self) -> int:
        return self.world_size // self.llm.replica_size

    @functools.cached_property
    def streamed(self) -> frozenset[int]:
        """The buckets that each pass gathers and frees."""
        return frozenset(at for at, x in enumerate(self.buckets) if x.shards > 1) - self.kept

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.parts if name != LLM]

    def buckets_with(self, names: Set[str]) -> frozenset[int]:
        indexed = enumerate(self.buckets)
        return frozenset(index for index, bucket in indexed if not names.isdisjoint(bucket.names))

    def offsets(self, bucket: Bucket) -> list[int]:
        """Returns where each weight begins in the flat tensor, and then that tensor's length."""
        shapes = (self.parameters[name].shape_on(bucket.tp_rank) for name in bucket.names)
        sizes = (_round_up(math.prod(shape), ALIGNMENT) for shape in shapes)
        *starts, end = itertools.accumulate(sizes, initial=0)
        return [*starts, _round_up(end, self.holder_count(bucket) * ALIGNMENT)]

    def position(self, rank: int) -> int:
        """Returns a world rank's position in the LLM's grid, whose program it runs."""
        tp = self.llm.tp
        return rank % self.llm.replica_size // (tp * self.llm.cp) * tp + rank % tp

    def cp_rank(self, rank: int) -> int:
        return rank // self.llm.tp % self.llm.cp

    def rank_at(self, position: int, beside: int = 0) -> int:
        """Returns the world rank at `position` that has the replica and CP rank of `beside`."""
        (pp_rank, tp_rank), llm = divmod(position, self.llm.tp), self.llm
        first = beside - beside % llm.replica_size
        return first + (pp_rank * llm.cp + self.cp_rank(beside)) * llm.tp + tp_rank

    def context_group(self, rank: int) -> Ranks:
        """Returns the ranks that divide `rank`'s sequences."""
        first = rank - self.cp_rank(rank) * self.llm.tp
        return tuple(range(first, first + self.llm.cp * self.llm.tp, self.llm.tp))

    def ep_rank(self, rank: int) -> int:
        return rank // self.llm.replica_size % self.llm.ep

    def expert_group(self, rank: int) -> Ranks:
        """Returns the ranks that have `rank`'s place in the replicas that share its experts."""
        size = self.llm.replica_size
        first = rank - self.ep_rank(rank) * size
        return tuple(range(first, first + self.llm.ep * size, size))

    def tensor_groups(self) -> list[Ranks]:
        """Returns the world ranks of each TP group, of every part, and of each CP group."""
        sizes, everyone = {part.grid.tp for part in self.parts.values()}, range(self.world_size)
        groups = {tuple(everyone[at : at + size]) for size in sizes for at in everyone[::size]}
        return sorted(x for x in groups.union(map(self.context_group, everyone)) if len(x) > 1)

    def holder_count(self, bucket: Bucket) -> int:
        return len(bucket.ranks) * self.llm.cp * self.replicas // bucket.ep

    def sharers(self, bucket: Bucket, rank: int) -> Ranks:
        """Returns the ranks whose shards make up the bucket with that of its holder `rank`."""
        return self._groups(bucket)[rank][0]

    def copies(self, bucket: Bucket, rank: int) -> Ranks:
        """Returns the holders of the shard that the holder `rank` has."""
        return self._groups(bucket)[rank][1]

    def data_groups(self) -> list[Ranks]:
        kinds = {_kind(bucket): bucket for bucket in self.buckets}.values()
        pairs = (pair for bucket in kinds for pair in self._groups(bucket).values())
        return sorted({group for pair in pairs for group in pair if len(group) > 1})

    def _groups(self, bucket: Bucket) -> dict[int, tuple[Ranks, Ranks]]:
        """Maps each holder to its sharers and its copies."""
        known = vars(self).setdefault("_known_groups", {})
        if _kind(bucket) not in known:
            groups = known.setdefault(_kind(bucket), {})
            for ep_rank in range(bucket.ep):
                rows = self._sharer_groups(bucket, ep_rank)
                for copies in zip(*rows, strict=True):
                    groups |= {rank: (row, copies) for rank, row in zip(copies, rows, strict=True)}
        return known[_kind(bucket)]

    def _sharer_groups(self, bucket: Bucket, ep_rank: int) -> list[Ranks]:
        llm, rows = self.llm, defaultdict[object, list[int]](list)
        first = [rank for rank in range(llm.replica_size) if self.position(rank) in bucket.ranks]
        for replica in range(ep_rank, self.replicas, bucket.ep):
            for rank in (replica * llm.replica_size + own for own in first):
                row = bucket.fsdp and (replica // bucket.fsdp, self.position(rank) // llm.tp)
                rows[row or rank].append(rank)
        return list(map(tuple, rows.values()))


def _kind(bucket: Bucket) -> object:
    return bucket.ranks, bucket.ep, bucket.fsdp


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
