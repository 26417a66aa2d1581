"""A weight that files hold in parts or transposed, as they do most mixtures' experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from optimus_fx.storage.chunks import Chunk, Stored


class _Part(NamedTuple):
    stored: Stored
    axes: tuple[int, ...]  # the whole's dimension for each of its own
    offsets: tuple[int, ...]

    def share_of(self, chunk: Chunk) -> Chunk | None:
        """Returns the box that it has in common with a chunk of the whole, in its own terms."""
        sizes, values, starts = (
            dict(zip(self.axes, self.stored.shape, strict=True)),
            chunk.values,
            [],
        )
        for dim, (own, wanted) in enumerate(zip(self.offsets, chunk.slices, strict=True)):
            first, end = max(own, wanted.start), min(own + sizes.get(dim, 1), wanted.stop)
            if first >= end:
                return None
            values = values.narrow(dim, first - wanted.start, end - first)
            starts.append(first - own)
        added = [dim for dim in range(values.dim()) if dim not in sizes]
        values = values.permute(*added, *self.axes)[(0,) * len(added)]
        return Chunk(tuple(starts[dim] for dim in self.axes), values)


class Assembled(Stored):
    """Reads only the parts that a chunk touches."""

    def __init__(self, parts: Sequence[_Part], shape: Sequence[int]) -> None:
        self.parts, self.shape, self.dtype = parts, torch.Size(shape), parts[0].stored.dtype

    @staticmethod
    def of(stored: Stored) -> "Assembled":
        dims = len(stored.shape)
        return Assembled([_Part(stored, tuple(range(dims)), (0,) * dims)], stored.shape)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        for part in self.parts:
            if shares := [share for share in map(part.share_of, chunks) if share is not None]:
                part.stored.fill(shares)

    def unsqueezed(self, dim: int) -> "Assembled":
        order: list[int | None] = [*range(len(self.shape))]
        order.insert(dim % (len(order) + 1), None)
        return self._arranged(order)

    def transposed(self, first: int, second: int) -> "Assembled":
        order: list[int | None] = [*range(len(self.shape))]
        order[first], order[second] = order[second], order[first]
        return self._arranged(order)

    def _arranged(self, order: list[int | None]) -> "Assembled":
        """`order` has the old dimension for each new one, or None for one of size 1."""

        def arrange(numbers: Sequence[int], new: int) -> tuple[int, ...]:
            return tuple(new if dim is None else numbers[dim] for dim in order)

        parts = [
            _Part(stored, tuple(map(order.index, axes)), arrange(offsets, 0))
            for stored, axes, offsets in self.parts
        ]
        return Assembled(parts, arrange(self.shape, 1))


def concatenated(tensors: Sequence[Assembled], dim: int) -> Assembled:
    shape, parts = list(tensors[0].shape), []
    shape[dim] = 0
    for tensor in tensors:
        if [n for at, n in enumerate(tensor.shape) if n != shape[at] and at != dim % len(shape)]:
            raise ValueError(f"parts of shapes {tensors[0].shape} and {tensor.shape} do not join")
        for part in tensor.parts:
            offsets = list(part.offsets)
            offsets[dim] += shape[dim]
            parts.append(part._replace(offsets=tuple(offsets)))
        shape[dim] += tensor.shape[dim]
    return Assembled(parts, shape)
