"""How a tensor is divided among tensor-parallel ranks, and how that survives a reshape."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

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

    @staticmethod
    def even(dim: int, size: int, ranks: int) -> "Shard":
        if size % ranks:
            raise Unshardable(f"its width, {size}, is not a multiple of {ranks}")
        return Shard(dim, b"".join(bytes([rank]) * (size // ranks) for rank in range(ranks)))

    @property
    def is_even(self) -> bool:
        """Whether each rank has one run of indices, in the order of the ranks."""
        return self.owners == bytes(sorted(self.owners))

    def local_shape(self, sizes: Sequence[int]) -> list[int]:
        return [self.owners.count(0) if dim == self.dim else size for dim, size in enumerate(sizes)]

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

    def resized(self, dim: int, size: int) -> "Shard":
        """The same division of another number of heads, as from query heads to key heads."""
        own = len(self.owners)
        if size == own:
            return Shard(dim, self.owners)
        if size > own:
            return Shard(dim, bytes(owner for owner in self.owners for _ in range(size // own)))
        coarse = Shard(dim, self.owners[:: own // size])
        if coarse.resized(self.dim, own) != self:
            raise Unshardable("heads that share a key would fall on different ranks")
        return coarse

    def merged(self, other: "Shard") -> "Shard":
        """Both requirements at once."""
        if self == other:
            return self
        pairs = list(zip(self.owners, other.owners, strict=False))
        if self.dim != other.dim or any(a != b and UNDECIDED not in (a, b) for a, b in pairs):
            raise Unshardable("two of its uses need different shards")
        return Shard(self.dim, bytes(map(min, pairs)))


@functools.lru_cache(maxsize=4096)
def reshaped(shard: Shard, before: tuple[int, ...], after: tuple[int, ...]) -> Shard:
    """The shard of a reshaped tensor, if ownership still varies along a single dimension."""
    if 0 in before:
        raise Unshardable("it is empty")
    inner = math.prod(before[shard.dim + 1 :])
    period = inner * before[shard.dim]
    owners = torch.tensor(list(shard.owners))
    # In flat order, the owner changes only at multiples of `run`, and repeats after `period`.
    changes = (owners[1:] != owners[:-1]).nonzero().flatten() + 1
    run = math.gcd(len(owners), *changes.tolist()) * inner
    cycle = next(
        length
        for length in range(run, period + 1, run)
        if period % length == 0 and torch.equal(owners, owners.roll(length // inner))
    )
    for dim, size in enumerate(after):
        stride = math.prod(after[dim + 1 :])
        if size > 1 and run % stride == 0 and (stride * size) % cycle == 0:
            at_index = torch.arange(size) * stride % period // inner
            return Shard(dim, bytes(owners[at_index].tolist()))
    raise Unshardable("a head would be cut in two")
