"""The backward pass of the activations that `linear_activation` applies."""

import torch
import triton
import triton.language as tl

from optimus_fx.triton_kernels.launch import Kernel

BLOCK = 1024
_INTERPRETER_BLOCK = 65536


@Kernel
def activation_backward_kernel(  # type: ignore[no-untyped-def]
    gradient, before, output, count, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(before + offsets, inside, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        slope = tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        slope = 0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * density
    else:  # the rest are x * sigmoid(z)
        if ACTIVATION == "gelu_tanh":
            z = 1.5957691216057308 * (x + 0.044715 * x * x * x)
            z_slope = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
        elif ACTIVATION == "quick_gelu":
            z, z_slope = 1.702 * x, 1.702
        else:
            z, z_slope = x, 1.0
        gate = 1 / (1 + tl.exp(tl.minimum(-z, 80.0)))
        slope = gate * (1 + x * (1 - gate) * z_slope)
    scaled = tl.load(gradient + offsets, inside, 0.0).to(tl.float32) * slope
    tl.store(output + offsets, scaled.to(output.dtype.element_ty), inside)


def activation_backward(
    gradient: torch.Tensor, before: torch.Tensor, activation: str
) -> torch.Tensor:
    """`before` is the activation's input; for ReLU, its output serves as well."""
    output = gradient.new_empty(gradient.shape)
    block = BLOCK if gradient.is_cuda else _INTERPRETER_BLOCK
    activation_backward_kernel.launch(
        (triton.cdiv(output.numel(), block),),
        *(gradient.contiguous(), before.contiguous(), output, output.numel()),
        ACTIVATION=activation,
        BLOCK=block,
    )
    return output
