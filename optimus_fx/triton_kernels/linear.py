"""A matrix product, with what follows it in an MLP. Transposed, it also gives both gradients.

A launcher given `part` computes only those rows, into the results `out` of an earlier call.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels import devices
from optimus_fx.triton_kernels.activation import activate, times_slope
from optimus_fx.triton_kernels.launch import (
    EVERYTHING,
    Kernel,
    blocks_of,
    dense,
    index_type,
    precision,
)
from optimus_fx.triton_kernels.tuning import Config, tiles

Tensor = torch.Tensor

# The first of each is the default. The last fits any GPU, and suits small products.
_SIZES = "TILE_M TILE_N TILE_K"
_HOPPER = tiles(_SIZES, (128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (64, 128, 64, 4, 3))
_AMPERE = tiles(_SIZES, (128, 128, 64, 8, 3), (128, 256, 32, 8, 3), (64, 128, 32, 4, 4))
_FLOAT32 = tiles(_SIZES, (128, 64, 32, 8, 3), (64, 64, 16, 4, 3))
_INTERPRETER = tiles(_SIZES, (128, 128, 128, 4, 1))  # it pays for each tile, whatever the size
_GROUP = 8  # rows of tiles


@Kernel
def product_kernel(  # type: ignore[no-untyped-def]
    left, right, bias, other, output, activated, M, N, K,
    EPILOGUE: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, GROUP: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Computes `left @ right` and the `EPILOGUE`. Each matrix is a pointer and two strides."""
    down, across = blocks_of(M, TILE_M), blocks_of(N, TILE_N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), disable_licm=True):
        # Tiles go down a group of rows, then across, so that those in flight share the L2 cache.
        top, within = tile // (GROUP * across) * GROUP, tile % (GROUP * across)
        height = tl.minimum(down - top, GROUP)
        rows = ((top + within % height) * TILE_M + tl.arange(0, TILE_M)[:, None]).to(INDEX)
        columns = (within // height * TILE_N + tl.arange(0, TILE_N)[None, :]).to(INDEX)
        inner, step = tl.arange(0, TILE_K).to(INDEX), tl.full((), TILE_K, INDEX)
        a, b = _at(left, rows, inner[None, :]), _at(right, inner[:, None], columns)
        total = tl.full((TILE_M, TILE_N), 0.0, tl.float32)
        for start in range(0, K, TILE_K):
            a_tile = tl.load(a, (rows < M) & (inner[None, :] < K - start), 0.0)
            b_tile = tl.load(b, (inner[:, None] < K - start) & (columns < N), 0.0)
            total = tl.dot(a_tile, b_tile, total, input_precision=PRECISION)
            a += step * left[2]
            b += step * right[1]

        inside = (rows < M) & (columns < N)
        if bias is not None:
            total += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
        if other is not None:
            extra = tl.load(_at(other, rows, columns), inside, 0.0).to(tl.float32)
        if EPILOGUE == "add":
            total += extra
        elif EPILOGUE == "slope":
            # Rounded first, as in eager. Unrounded, Triton 3.9 runs out of registers on sm_80.
            gradient = total.to(left[0].dtype.element_ty).to(tl.float32)
            total = times_slope(gradient, extra, ACTIVATION)
        rounded = total.to(left[0].dtype.element_ty)  # the activation takes what backward will see
        if output is not None:
            tl.store(_at(output, rows, columns), rounded, inside)
        if activated is not None:
            if EPILOGUE == "gate":
                y = activate(extra, ACTIVATION) * rounded.to(tl.float32)
            else:
                y = activate(rounded.to(tl.float32), ACTIVATION)
            tl.store(_at(activated, rows, columns), y.to(rounded.dtype), inside)


@Kernel
def _at(matrix, rows, columns):  # type: ignore[no-untyped-def]
    return matrix[0] + rows * matrix[1] + columns * matrix[2]


def linear(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    *,
    part: slice = EVERYTHING,
    out: Tensor | None = None,
) -> Tensor:
    """`left @ right + bias`."""
    out = _empty(left, right) if out is None else out
    _launch(left, right, part, bias=bias, output=out)
    return out


def linear_activation(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    kind: str,
    keeps_product: bool = True,
    *,
    part: slice = EVERYTHING,
    out: tuple[Tensor | None, Tensor] | None = None,
) -> tuple[Tensor | None, Tensor]:
    """Returns the layer's output and its activation, or with a `gate`, `output * act(gate)`."""
    out = out or (_empty(left, right) if keeps_product else None, _empty(left, right))
    _launch(left, right, part, bias, gate, *out, "" if gate is None else "gate", kind)
    return out


def linear_activation_backward(
    left: Tensor,
    right: Tensor,
    before: Tensor,
    kind: str,
    *,
    part: slice = EVERYTHING,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of an activation's input `before`, given `left @ right` for its output."""
    out = _empty(left, right) if out is None else out
    _launch(left, right, part, other=before, output=out, epilogue="slope", kind=kind)
    return out


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`: a weight's gradient."""
    _launch(left, right, EVERYTHING, other=total, output=total, epilogue="add")
    return total


def _empty(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _launch(
    left: Tensor,
    right: Tensor,
    part: slice,
    bias: Tensor | None = None,
    other: Tensor | None = None,
    output: Tensor | None = None,
    activated: Tensor | None = None,
    epilogue: str = "",
    kind: str = "",
) -> None:
    def rows_of(matrix: Tensor | None) -> Any:
        if matrix is not None:
            return matrix if part is EVERYTHING else matrix[part], *matrix.stride()

    def programs(config: Config) -> int:
        count = triton.cdiv(M, config["TILE_M"]) * triton.cdiv(N, config["TILE_N"])
        return devices.programs(count, device)

    device, M, (K, N) = devices.describe(left.device), len(range(len(left))[part]), right.shape
    product_kernel.launch_tuned(
        left,
        programs,
        *(rows_of(left), (right, *right.stride()), dense(bias)),
        *(rows_of(other), rows_of(output), rows_of(activated), M, N, K),
        configs=_configs(device, left.dtype),
        problem=(M.bit_length(), N, K.bit_length(), left.stride(1) == 1, right.stride(1) == 1),
        updates=output if epilogue == "add" else None,
        EPILOGUE=epilogue,
        ACTIVATION=kind,
        GROUP=_GROUP,
        PRECISION=precision(left),
        INDEX=index_type(left, right, other, output, activated),
    )


def _configs(device: devices.Device, dtype: torch.dtype) -> tuple[Config, ...]:
    if not device.capability:
        return _INTERPRETER
    return _FLOAT32 if dtype == torch.float32 else _HOPPER if device.capability >= 90 else _AMPERE
