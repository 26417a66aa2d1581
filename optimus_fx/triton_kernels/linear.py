"""A matrix product with bias and activation. Transposed, it also gives both gradients."""

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels.launch import Kernel

Tensor = torch.Tensor

TILES = {"TILE_M": 128, "TILE_N": 128, "TILE_K": 32}
GPU_OPTIONS = {"num_warps": 8, "num_stages": 3}
# The interpreter pays for each tile, whatever its size.
_INTERPRETER_TILES = {"TILE_M": 128, "TILE_N": 128, "TILE_K": 128}


@Kernel
def product_kernel(  # type: ignore[no-untyped-def]
    left, right, bias, output, activated,
    M, N, K, left_m, left_k, right_k, right_n, output_m, output_n,
    ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, PRECISION: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)[None, :]
    total = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
    for start in range(0, K, TILE_K):
        inner = (start + tl.arange(0, TILE_K)).to(tl.int64)
        across, down = inner[None, :], inner[:, None]
        a = tl.load(left + rows * left_m + across * left_k, (rows < M) & (across < K), 0.0)
        b = tl.load(right + down * right_k + columns * right_n, (down < K) & (columns < N), 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
    offsets, inside = rows * output_m + columns * output_n, (rows < M) & (columns < N)
    if ACCUMULATE:
        total += tl.load(output + offsets, inside, 0.0).to(tl.float32)
    rounded = total.to(output.dtype.element_ty)
    tl.store(output + offsets, rounded, inside)

    if activated is not None:
        x = rounded.to(tl.float32)  # what backward will see
        if ACTIVATION == "relu":
            y = tl.where(x < 0, 0.0, x)
        elif ACTIVATION == "gelu":
            y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
        else:  # the rest are x * sigmoid(z)
            if ACTIVATION == "gelu_tanh":
                z = 1.5957691216057308 * (x + 0.044715 * x * x * x)
            elif ACTIVATION == "quick_gelu":
                z = 1.702 * x
            else:
                z = x
            y = x / (1 + tl.exp(tl.minimum(-z, 80.0)))
        tl.store(activated + offsets, y.to(activated.dtype.element_ty), inside)


def linear(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`."""
    output = left.new_empty(left.shape[0], right.shape[1])
    _launch(left, right, bias, output)
    return output


def linear_activation(
    left: Tensor, right: Tensor, bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    """The layer's output before and after the activation."""
    output = left.new_empty(left.shape[0], right.shape[1])
    activated = torch.empty_like(output)
    _launch(left, right, bias, output, activated, activation)
    return output, activated


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`: a weight's gradient."""
    _launch(left, right, None, total, accumulate=True)
    return total


def _launch(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    output: Tensor,
    activated: Tensor | None = None,
    activation: str = "",
    accumulate: bool = False,
) -> None:
    options = {**TILES, **GPU_OPTIONS} if left.is_cuda else _INTERPRETER_TILES
    (rows, inner), columns = left.shape, right.shape[1]
    allows_tf32 = left.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    product_kernel.launch(
        (triton.cdiv(rows, options["TILE_M"]), triton.cdiv(columns, options["TILE_N"])),
        *(left, right, None if bias is None else bias.contiguous(), output, activated),
        *(rows, columns, inner, *left.stride(), *right.stride(), *output.stride()),
        ACTIVATION=activation,
        ACCUMULATE=accumulate,
        PRECISION="tf32" if allows_tf32 else "ieee",
        **options,
    )
