"""A convolution's patches as the rows of a matrix, which makes a patch embedding a linear layer.

Inputs are (samples, channels, ...) with up to three more dimensions. A row is a sample's position,
and its columns are in the order of the convolution's weight.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels import devices
from optimus_fx.triton_kernels.launch import Kernel, blocks_of, index_type

Tensor = torch.Tensor
Sizes = Sequence[int]

_BLOCK = 512
_INTERPRETER_BLOCK = 16384


@Kernel
def _digits(number, sizes):  # type: ignore[no-untyped-def]
    """Unravels a flat index into an array whose last three dimensions are `sizes`."""
    rows = number // sizes[2]
    planes = rows // sizes[1]
    return planes // sizes[0], planes % sizes[0], rows % sizes[1], number % sizes[2]


@Kernel
def patches_kernel(  # type: ignore[no-untyped-def]
    inputs, strides, output, count, width, sizes, grid, window, step, padding,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    row, column = _digits(offsets // width, grid), _digits(offsets % width, window)
    place, inside = row[0] * strides[0] + column[0] * strides[1], offsets < count
    for dim in tl.static_range(3):
        at = row[dim + 1] * step[dim] + column[dim + 1] - padding[dim]
        place += at * strides[dim + 2]
        inside &= (at >= 0) & (at < sizes[dim])
    tl.store(output + offsets, tl.load(inputs + place, inside, 0.0), offsets < count)


@Kernel
def patches_backward_kernel(  # type: ignore[no-untyped-def]
    gradient, output, count, width, channels, sizes, grid, window, step, padding,
    INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each input element sums over the patches that hold it, so it needs no atomics."""
    offsets = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    element = _digits(offsets, sizes)
    overlaps = (
        blocks_of(window[0], step[0]), blocks_of(window[1], step[1]), blocks_of(window[2], step[2])
    )  # fmt: skip
    total = tl.full((BLOCK,), 0.0, tl.float32)
    for index in range(overlaps[0] * overlaps[1] * overlaps[2]):
        back = _digits(index, overlaps)
        row, column, inside = element[0] // channels, element[0] % channels, offsets < count
        for dim in tl.static_range(3):
            at = element[dim + 1] + padding[dim]
            patch = at // step[dim] - back[dim + 1]
            within = at - patch * step[dim]
            row, column = row * grid[dim] + patch, column * window[dim] + within
            inside &= (patch >= 0) & (patch < grid[dim]) & (within < window[dim])
        total += tl.load(gradient + row * width + column, inside, 0.0).to(tl.float32)
    tl.store(output + offsets, total.to(output.dtype.element_ty), offsets < count)


def patches(x: Tensor, window: Sizes, step: Sizes, padding: Sizes) -> Tensor:
    geometry = _geometry(x.shape, window, step, padding)
    output = x.new_empty(len(x) * math.prod(geometry[1]), x.shape[1] * math.prod(window))
    strides, block = (*x.stride()[:2], *_in_three(x.stride()[2:], 0)), _block(x)
    patches_kernel.launch(
        x,
        triton.cdiv(output.numel(), block),
        *(x, strides, output, output.numel(), output.shape[1], *geometry),
        INDEX=index_type(x, output),
        BLOCK=block,
    )
    return output


def patches_backward(
    gradient: Tensor, sizes: Sizes, window: Sizes, step: Sizes, padding: Sizes
) -> Tensor:
    """Sums the patches' gradients into that of the input, which has these `sizes`."""
    gradient, output, block = gradient.contiguous(), gradient.new_empty(sizes), _block(gradient)
    patches_backward_kernel.launch(
        gradient,
        triton.cdiv(output.numel(), block),
        *(gradient, output, output.numel(), gradient.shape[1], sizes[1]),
        *_geometry(sizes, window, step, padding),
        INDEX=index_type(gradient, output),
        BLOCK=block,
    )
    return output


def _geometry(sizes: Sizes, window: Sizes, step: Sizes, padding: Sizes) -> tuple[Sizes, ...]:
    """The input's sizes, the grid of patches, and the other three, each in three dimensions."""
    dims = zip(sizes[2:], window, step, padding, strict=True)
    grid = [(size + 2 * pad - span) // stride + 1 for size, span, stride, pad in dims]
    return *(_in_three(s, 1) for s in (sizes[2:], grid, window, step)), _in_three(padding, 0)


def _in_three(sizes: Sizes, filler: int) -> Sizes:
    return (filler,) * (3 - len(sizes)) + tuple(sizes)


def _block(like: Tensor) -> int:
    return _BLOCK if devices.describe(like.device).capability else _INTERPRETER_BLOCK
