"""Where a rank's part of a parameter lies: in its bucket, and in the whole parameter."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from optimus_fx.partitioner.layout import Placement
from optimus_fx.storage.chunks import Chunk, chunks_of_run

Tensor = torch.Tensor


@dataclass(frozen=True)
class Slot:
    """A parameter's shard under TP and EP, at `offset` in a bucket that this rank holds.

    `owned` are the shard's flat elements that this rank optimizes; None means all, in shape. They
    are at `piece_offset` in the rank's piece of the bucket.
    """

    bucket: int
    offset: int
    placement: Placement
    tp_rank: int
    ep_rank: int
    owned: range | None
    piece_offset: int

    @functools.cached_property
    def shape(self) -> list[int]:
        return self.placement.shape_on(self.tp_rank)

    @property
    def piece_shape(self) -> list[int]:
        return self.shape if self.owned is None else [len(self.owned)]

    def shard_in(self, flat: Tensor) -> Tensor:
        return _view(flat, self.offset, self.shape)

    def piece_in(self, piece_of_bucket: Tensor) -> Tensor:
        return _view(piece_of_bucket, self.piece_offset, self.piece_shape)

    def chunks_of_shard(self, shard: Tensor) -> list[Chunk]:
        return list(self._in_whole([Chunk.all_of(shard)]))

    def chunks_of_piece(self, piece: Tensor) -> list[Chunk]:
        if self.owned is None:
            return self.chunks_of_shard(piece)
        sizes = self.shape
        return list(self._in_whole(chunks_of_run(piece, self.owned.start, sizes)))

    def _in_whole(self, local: Iterable[Chunk]) -> Iterator[Chunk]:
        if self.ep_rank:
            first = self.ep_rank * self.shape[0]
            local = (Chunk((first + at[0], *at[1:]), values) for at, values in local)
        if (shard := self.placement.shard) is None:
            yield from local
            return
        dim, spans = shard.dim, shard.spans()[self.tp_rank]
        for offsets, values in local:
            at = -offsets[dim]  # where the span begins, counted from the chunk's start
            for start, length in spans:
                first, last = max(at, 0), min(at + length, values.shape[dim])
                if first < last:
                    moved = (*offsets[:dim], start + first - at, *offsets[dim + 1 :])
                    yield Chunk(moved, values.narrow(dim, first, last - first))
                at += length


def _view(flat: Tensor, offset: int, sizes: list[int]) -> Tensor:
    return flat[offset : offset + math.prod(sizes)].view(sizes)
