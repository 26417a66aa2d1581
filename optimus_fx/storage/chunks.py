"""Boxes of a whole tensor, so that a rank can read or write its part without holding the rest."""

import abc
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

Tensor = torch.Tensor


class Chunk(NamedTuple):
    """`values` is the box of the whole that starts at `offsets`."""

    offsets: tuple[int, ...]
    values: Tensor

    @staticmethod
    def all_of(whole: Tensor) -> "Chunk":
        return Chunk((0,) * whole.dim(), whole)

    @property
    def slices(self) -> tuple[slice, ...]:
        edges = zip(self.offsets, self.values.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in edges)


class Stored(abc.ABC):
    """A whole tensor that is read only where it is needed."""

    shape: torch.Size
    dtype: torch.dtype
    is_lasting = True  # whether it can be counted on for the rest of the run

    @abc.abstractmethod
    def fill(self, chunks: Sequence[Chunk]) -> None: ...

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        whole = torch.empty(self.shape, dtype=dtype or self.dtype, device="cpu")
        self.fill([Chunk.all_of(whole)])
        return whole

    def equals(self, other: "Stored") -> bool:
        return self is other or torch.allclose(self.whole(), other.whole(self.dtype), 0, 0, True)


class InMemory(Stored):
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self._tensor = tensor.shape, tensor.dtype, tensor.detach()

    def fill(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            chunk.values.copy_(self._tensor[chunk.slices])


def chunks_of_run(run: Tensor, first: int, sizes: Sequence[int]) -> Iterator[Chunk]:
    """Yields views of `run`, a flat range from element `first` of a tensor of these `sizes`."""
    strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    if not sizes and len(run):
        yield Chunk((), run.view(()))
    while sizes and len(run):
        offsets = [first // stride % size for stride, size in zip(strides, sizes, strict=True)]
        dim = next(
            d for d, stride in enumerate(strides) if first % stride == 0 and stride <= len(run)
        )
        length = min(len(run) // strides[dim], sizes[dim] - offsets[dim])
        box, run = run.tensor_split([length * strides[dim]])
        yield Chunk(tuple(offsets), box.view(*[1] * dim, length, *sizes[dim + 1 :]))
        first += box.numel()
