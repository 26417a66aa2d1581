"""Activations and their slopes, and the kernels for those that no matrix product takes in."""

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels import devices
from optimus_fx.triton_kernels.launch import Kernel, dense

Tensor = torch.Tensor

_BLOCK = 1024
_INTERPRETER_BLOCK = 16384


@Kernel
def _gate(x, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns `sigmoid(z)` and the slope of z, for an activation of the form `x * sigmoid(z)`."""
    if ACTIVATION == "gelu_tanh":
        z = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        z_slope = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    elif ACTIVATION == "quick_gelu":
        z, z_slope = 1.702 * x, 1.702
    else:
        z, z_slope = x, 1.0
    return 1 / (1 + tl.exp(tl.minimum(-z, 80.0))), z_slope


@Kernel
def activate(x, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    if ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        y = x * _gate(x, ACTIVATION)[0]
    return y


@Kernel
def times_slope(dy, x, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns `dy` times the activation's slope at `x`. For ReLU, `x` may be the output."""
    if ACTIVATION == "relu":
        y = tl.where(x <= 0, 0.0, dy)  # as in ATen, even an infinite gradient stops here
    elif ACTIVATION == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        y = dy * (0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * density)
    else:
        gate, z_slope = _gate(x, ACTIVATION)
        y = dy * (gate * (1 + x * (1 - gate) * z_slope))
    return y


@Kernel
def activation_kernel(  # type: ignore[no-untyped-def]
    before, factor, gradient, output, factor_output, count,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`activate(before) * factor`, or given a `gradient`, its backward."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(before + offsets, inside, 0.0).to(tl.float32)
    if gradient is None:
        y = activate(x, ACTIVATION)
    else:
        y = tl.load(gradient + offsets, inside, 0.0).to(tl.float32)
        if factor is not None:
            tl.store(factor_output + offsets, y * activate(x, ACTIVATION), inside)
    if factor is not None:
        y *= tl.load(factor + offsets, inside, 0.0).to(tl.float32)
    if gradient is not None:
        y = times_slope(y, x, ACTIVATION)
    tl.store(output + offsets, y, inside)


def activation(before: Tensor, factor: Tensor | None, kind: str) -> Tensor:
    """Returns `activate(before)`, times `factor` in a gated MLP."""
    return _launch(before, factor, None, None, kind)


def activation_backward(gradient: Tensor, before: Tensor, kind: str) -> Tensor:
    return _launch(before, None, gradient, None, kind)


def gated_backward(
    gradient: Tensor, before: Tensor, factor: Tensor, kind: str
) -> tuple[Tensor, Tensor]:
    """The gradients of `before` and `factor`."""
    of_factor = factor.new_empty(factor.shape)
    return _launch(before, factor, gradient, of_factor, kind), of_factor


def _launch(
    before: Tensor,
    factor: Tensor | None,
    gradient: Tensor | None,
    of_factor: Tensor | None,
    kind: str,
) -> Tensor:
    output = before.new_empty(before.shape)
    block = _BLOCK if devices.describe(before.device).capability else _INTERPRETER_BLOCK
    activation_kernel.launch(
        before,
        triton.cdiv(output.numel(), block),
        *(dense(before), dense(factor), dense(gradient), output, of_factor, output.numel()),
        ACTIVATION=kind,
        BLOCK=block,
    )
    return output
