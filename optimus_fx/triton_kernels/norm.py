"""LayerNorm and RMSNorm over the last dimension, forward and backward, with ATen's outputs."""

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels.column_sum import column_sum
from optimus_fx.triton_kernels.launch import ADD, Kernel, as_rows

Tensor = torch.Tensor

MAX_WIDTH = 16384  # a row stays in registers
_MAX_BACKWARD_PROGRAMS = 512


@Kernel
def norm_kernel(  # type: ignore[no-untyped-def]
    inputs, weight, bias, output, means, rstds, M, N, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    """Without `means`, it is an RMS norm."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    offsets, inside = rows * N + columns, (rows < M) & (columns < N)
    x = tl.load(inputs + offsets, inside, 0.0).to(tl.float32)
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
    gradient, inputs, weight, means, rstds, output, weight_sums, bias_sums, M, N, programs,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each program writes one row of partial sums for the weight and the bias."""
    columns = tl.arange(0, WIDTH)[None, :]
    for_weight = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    for_bias = tl.full((ROWS, WIDTH), 0.0, tl.float32)
    for start in range(0, M, programs * ROWS):
        rows = (start + tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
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
        tl.store(output + offsets, (dx * rstd).to(output.dtype.element_ty), inside)
    own = tl.program_id(0) * N + columns
    tl.store(weight_sums + own, tl.reduce(for_weight, 0, ADD)[None, :], columns < N)
    tl.store(bias_sums + own, tl.reduce(for_bias, 0, ADD)[None, :], columns < N)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's mean and reciprocal standard deviation."""
    means = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    output, rstds = _forward(x, weight, bias, means, eps)
    return output, means, rstds


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and each row's reciprocal root mean square."""
    return _forward(x, weight, None, None, eps)


def layer_norm_backward(
    gradient: Tensor, x: Tensor, means: Tensor | None, rstds: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, the weight and the bias."""
    matrix, output = as_rows(x), x.new_empty(x.shape)
    options = tile(matrix.shape[1], x.is_cuda)
    programs = min(triton.cdiv(len(matrix), options["ROWS"]), _MAX_BACKWARD_PROGRAMS)
    sums = x.new_empty((2, programs, x.shape[-1]), dtype=torch.float32)
    norm_backward_kernel.launch(
        (programs,),
        *(as_rows(gradient), matrix, _dense(weight), _dense(means), _dense(rstds)),
        *(output, *sums, *matrix.shape, programs),
        **options,
    )
    return output, column_sum(sums[0]).to(x.dtype), column_sum(sums[1]).to(x.dtype)


def rms_norm_backward(
    gradient: Tensor, x: Tensor, rstds: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradients of x and the weight."""
    return layer_norm_backward(gradient, x, None, rstds, weight)[:2]


def tile(width: int, on_gpu: bool) -> dict[str, int]:
    """Narrow rows are taken several at a time, and many at a time by the interpreter."""
    padded = triton.next_power_of_2(width)
    rows = max((2048 if on_gpu else 32768) // padded, 1)
    return {"ROWS": rows, "WIDTH": padded, "num_warps": 8 if padded <= 4096 else 16}


def _forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, means: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    matrix, output = as_rows(x), x.new_empty(x.shape)
    rstds = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    options = tile(matrix.shape[1], x.is_cuda)
    norm_kernel.launch(
        (triton.cdiv(len(matrix), options["ROWS"]),),
        *(matrix, _dense(weight), _dense(bias), output, means, rstds, *matrix.shape, eps),
        **options,
    )
    return output, rstds


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
