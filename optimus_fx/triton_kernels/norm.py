"""LayerNorm and RMSNorm over the last dimension, with the residual's add, forward and backward."""

from typing import Any

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels import devices
from optimus_fx.triton_kernels.column_sum import column_sum
from optimus_fx.triton_kernels.launch import ADD, Kernel, dense

Tensor = torch.Tensor

MAX_WIDTH = 16384  # a row stays in registers
_BACKWARD_PROGRAMS = 2  # for each multiprocessor


@Kernel
def norm_kernel(  # type: ignore[no-untyped-def]
    inputs, residual, weight, bias, output, totals, means, rstds, M, N, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Computes a LayerNorm, or an RMSNorm if `means` is None."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    offsets, inside = rows * N + columns, (rows < M) & (columns < N)
    x = tl.load(inputs + offsets, inside, 0.0).to(tl.float32)
    if residual is not None:
        x += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
        rounded = x.to(totals.dtype.element_ty)
        tl.store(totals + offsets, rounded, inside)
        x = rounded.to(tl.float32)  # what backward will see
    if means is not None:
        mean = tl.reduce(x, 1, ADD)[:, None] / N
        tl.store(means + rows, mean, rows < M)
        x = tl.where(inside, x - mean, 0.0)
    rstd = tl.rsqrt(tl.where(rows < M, tl.reduce(x * x, 1, ADD)[:, None] / N + eps, 1.0))
    tl.store(rstds + rows, rstd, rows < M)
    y = x * rstd
    if weight is not None:
        y *= tl.load(weight + columns, columns < N, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
    tl.store(output + offsets, y.to(output.dtype.element_ty), inside)


@Kernel
def norm_backward_kernel(  # type: ignore[no-untyped-def]
    gradient, inputs, weight, means, rstds, carried, output, sums, M, N,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each program writes a row of `sums`: its share of the weight's gradient, then the bias's."""
    columns = tl.arange(0, WIDTH)[None, :]
    for_weight = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    for_bias = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    for start in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offsets, inside = rows * N + columns, (rows < M) & (columns < N)
        x = tl.load(inputs + offsets, inside, 0.0).to(tl.float32)
        dy = tl.load(gradient + offsets, inside, 0.0).to(tl.float32)
        rstd = tl.load(rstds + rows, rows < M, 0.0).to(tl.float32)
        if means is not None:
            x -= tl.load(means + rows, rows < M, 0.0).to(tl.float32)
        normed = tl.where(inside, x * rstd, 0.0)
        for_weight += dy * normed
        for_bias += dy
        if weight is not None:
            dy *= tl.load(weight + columns, columns < N, 0.0).to(tl.float32)
        dx = dy - normed * (tl.reduce(dy * normed, 1, ADD)[:, None] / N)
        if means is not None:
            dx -= tl.reduce(dy, 1, ADD)[:, None] / N
        dx *= rstd
        if carried is not None:
            dx += tl.load(carried + offsets, inside, 0.0).to(tl.float32)
        tl.store(output + offsets, dx.to(output.dtype.element_ty), inside)
    if sums is not None:
        row = sums + tl.program_id(0) * 2 * N + columns
        tl.store(row, tl.reduce(for_weight, 0, ADD)[None, :], columns < N)
        tl.store(row + N, tl.reduce(for_bias, 0, ADD)[None, :], columns < N)


def layer_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor | None, ...]:
    """`x + residual`, its norm, and each row's mean and reciprocal standard deviation."""
    means = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    totals, output, rstds = _forward(x, residual, weight, bias, means, eps, x.dtype)
    return totals, output, means, rstds


def rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor | None, ...]:
    """`x + residual`, its norm as `dtype`, and each row's reciprocal root mean square."""
    return _forward(x, residual, weight, None, None, eps, dtype)


def layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    means: Tensor | None,
    rstds: Tensor,
    weight: Tensor | None,
    carried: Tensor | None,
    trains: bool,
) -> tuple[Any, ...]:
    """The gradient of x, plus that `carried` by the residual. If the norm `trains`, also those of
    the weight and the bias."""
    output, width, device = x.new_empty(x.shape), x.shape[-1], devices.describe(x.device)
    rows, options = x.numel() // width, _tile(width, device)
    programs = min(triton.cdiv(rows, options["ROWS"]), _BACKWARD_PROGRAMS * device.multiprocessors)
    sums = x.new_empty((programs, 2 * width), dtype=torch.float32) if trains else None
    inputs = map(dense, (gradient, x, weight, means, rstds, carried))
    norm_backward_kernel.launch(x, programs, *inputs, output, sums, rows, width, **options)
    if sums is None:
        return output, None, None
    return output, *column_sum(sums, (x if weight is None else weight).dtype).split(width)


def rms_norm_backward(
    gradient: Tensor,
    x: Tensor,
    rstds: Tensor,
    weight: Tensor | None,
    carried: Tensor | None,
    trains: bool,
) -> tuple[Any, ...]:
    return layer_norm_backward(gradient, x, None, rstds, weight, carried, trains)[:2]


def _tile(width: int, device: devices.Device) -> dict[str, int]:
    """Narrow rows are taken several at a time, and many at a time by the interpreter."""
    padded = triton.next_power_of_2(width)
    rows = max((2048 if device.capability else 16384) // padded, 1)
    return {"ROWS": rows, "WIDTH": padded, "num_warps": 8 if padded <= 4096 else 16}


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor, Tensor]:
    output, width = x.new_empty(x.shape, dtype=dtype), x.shape[-1]
    totals = None if residual is None else x.new_empty(x.shape)
    rstds = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    rows, options = rstds.numel(), _tile(width, devices.describe(x.device))
    norm_kernel.launch(
        x,
        triton.cdiv(rows, options["ROWS"]),
        *map(dense, (x, residual, weight, bias)),
        *(output, totals, means, rstds, rows, width, eps),
        **options,
    )
    return totals, output, rstds
