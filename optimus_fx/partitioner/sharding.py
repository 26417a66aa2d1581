"""How a tensor is divided among tensor-parallel ranks, and how that survives a reshape."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from optimus_fx.ir.sizes import Size, is_symbolic, plain, quotient

UNDECIDED = 255


class Unshardable(Exception):
    """An operation cannot keep a tensor sharded this way."""


@dataclass(frozen=True)
class Shard:
    """Index i along `dim` belongs to rank `owners[i]`. A rank keeps its indices in order.

    Owners need not be contiguous: a fused qkv weight gives each rank a piece of all three.
    """

    dim: int
    owners: bytes

    @property
    def unit(self) -> Size:
        """How many indices in a row each of the `owners` stands for."""
        return 1

    @staticmethod
    def even(dim: int, size: Size, ranks: int) -> "Shard":
        if (each := quotient(size, ranks)) is None:
            raise Unshardable(f"its width, {size}, is not a multiple of {ranks}")
        return _of_pattern(dim, bytes(range(ranks)), each, size)

    @staticmethod
    def nearly_even(dim: int, size: Size, ranks: int) -> "Shard":
        """As `even`, but the last rank may have fewer indices."""
        if is_symbolic(size) or (each := -(-size // ranks)) * (ranks - 1) >= size:
            return Shard.even(dim, size, ranks)
        return Shard(dim, b"".join(bytes([rank]) * each for rank in range(ranks))[:size])

    @functools.cached_property
    def shortfall(self) -> int:
        """How many fewer of the `owners` the last rank is than each of the others."""
        return self.owners.count(0) - self.owners.count(max(self.owners))

    @property
    def is_even(self) -> bool:
        """Whether each rank has one run of indices, in the order of the ranks."""
        return self.owners == bytes(sorted(self.owners))

    def local_shape(self, sizes: Sequence[Size], is_last_rank: Size = 0) -> list[Size]:
        local = quotient(sizes[self.dim] * self.owners.count(0), len(self.owners))
        if self.shortfall:
            local -= is_last_rank * quotient(sizes[self.dim] * self.shortfall, len(self.owners))
        return [local if dim == self.dim else size for dim, size in enumerate(sizes)]

    def spans(self) -> list[list[tuple[int, int]]]:
        """For each rank, the start and length of each run of its indices."""
        spans: list[list[tuple[int, int]]] = [[] for _ in range(max(self.owners) + 1)]
        start = 0
        for owner, run in itertools.groupby(self.owners):
            length = len(list(run))
            spans[owner].append((start, length))
            start += length
        return spans

    def local_offset(self, index: int, ranks: int) -> int:
        """Where an index falls in the local tensor. Ranks share one graph, so they must agree."""
        offsets = {self.owners.count(rank, 0, index) for rank in range(ranks)}
        if len(offsets) != 1:
            raise Unshardable("a slice would fall unevenly on the ranks")
        return offsets.pop()

    def resized(self, dim: int, size: Size) -> "Shard":
        """Returns this division for another number of heads, as from query heads to key heads."""
        if is_symbolic(size) != isinstance(self, RepeatingShard):
            raise Unshardable("only one of two sizes is known to be fixed")
        if is_symbolic(size):
            if quotient(size, len(self.owners) * self.unit) is None:
                raise Unshardable("two sizes are not known to be equal")
            return replace(self, dim=dim)
        count = len(self.owners)
        if size == count:
            return Shard(dim, self.owners)
        if size > count:
            return Shard(dim, bytes(owner for owner in self.owners for _ in range(size // count)))
        coarse = Shard(dim, self.owners[:: count // size])
        if coarse.resized(self.dim, count) != self:
            raise Unshardable("heads that share a key would fall on different ranks")
        return coarse

    def merged(self, other: "Shard") -> "Shard":
        """Returns the shard that meets both requirements, or raises `Unshardable`."""
        if self == other:
            return self
        pairs = list(zip(self.owners, other.owners, strict=False))
        is_alike = (self.dim, self.unit, len(pairs)) == (other.dim, other.unit, len(self.owners))
        if not is_alike or any(a != b and UNDECIDED not in (a, b) for a, b in pairs):
            raise Unshardable("two of its uses need different shards")
        return replace(self, owners=bytes(map(min, pairs)))


@dataclass(frozen=True)
class RepeatingShard(Shard):
    """A shard of a dimension whose size varies. `owners` repeats until the dimension is full."""

    span: Size

    @property
    def unit(self) -> Size:
        return self.span

    @property
    def is_even(self) -> bool:
        return False  # it may repeat


def shares_heads(heads: Size, ranks: int) -> bool:
    """Whether several ranks need each of these key-value heads. A single one just broadcasts."""
    return type(heads) is int and 1 < heads < ranks and ranks % heads == 0


def _of_pattern(dim: int, owners: bytes, unit: Size, size: Size) -> Shard:
    """Builds a shard in which each of the `owners` has `unit` indices, repeated up to `size`."""
    if is_symbolic(size):
        return RepeatingShard(dim, owners, plain(unit))
    once = b"".join(bytes([owner]) * unit for owner in owners)
    return Shard(dim, once * (size // len(once)))


@functools.lru_cache(maxsize=4096)
def reshaped(shard: Shard, before: tuple[Size, ...], after: tuple[Size, ...]) -> Shard:
    """The shard of a reshaped tensor, if ownership still varies along a single dimension."""
    if 0 in before:
        raise Unshardable("it is empty")
    # In flat order, the owner changes only at multiples of `run`, and follows the `cycle`.
    owners = torch.tensor(list(shard.owners))
    changes = (owners[1:] != owners[:-1]).nonzero().flatten() + 1
    step = math.gcd(len(owners), *changes.tolist())
    run, coarse = step * shard.unit * math.prod(before[shard.dim + 1 :]), shard.owners[::step]
    cycle = coarse[: (coarse + coarse).index(coarse, 1)]
    for dim, size in enumerate(after):
        unit = quotient(run, math.prod(after[dim + 1 :]))
        if size != 1 and unit is not None and quotient(size, unit * len(cycle)) is not None:
            return _of_pattern(dim, cycle, unit, size)
    raise Unshardable("a head would be cut in two")
