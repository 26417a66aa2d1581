"""Times one kernel on made-up inputs of its real shapes and strides."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from optimus_fx.clock import time_call
from optimus_fx.ir.graphs import is_random, is_triton, is_view, kernel_name, shape, value
from optimus_fx.ir.sizes import is_tensor
from optimus_fx.torch_private import OpOverload


def can_measure(node: Node, device: torch.device) -> bool:
    """Excludes views, interpreted Triton, and random kernels, which would advance the generator."""
    if isinstance(node.target, OpOverload):
        return not is_view(node) and not is_random(node.target, node.args, node.kwargs)
    return is_triton(node) and device.type == "cuda"


def time_kernel(node: Node, device: torch.device) -> float | None:
    """Returns the kernel's seconds, or None if it rejects made-up inputs."""

    def make(arg: Node) -> torch.Tensor:
        like = value(arg)
        if is_bounds(arg, node):
            return even_bounds(shape(node.args[0])[2], len(like))
        fill = 0.01 if like.is_floating_point() else 0  # zero is always a valid index
        return storage_like(like, device).fill_(fill).as_strided(like.shape, like.stride())

    target: Any = node.target
    try:
        args, kwargs = map_arg((node.args, node.kwargs), make)
        return time_call(lambda: target(*args, **kwargs), device)
    except (RuntimeError, IndexError):
        return None


def is_bounds(node: Node, reader: Node) -> bool:
    """Whether `node` holds the window boundaries of the attention kernel `reader`."""
    is_integer = is_tensor(value(node)) and value(node).dtype in (torch.int32, torch.int64)
    return "attention" in kernel_name(reader) and is_integer and len(shape(node)) == 1


def even_bounds(tokens: int, count: int) -> torch.Tensor:
    return torch.linspace(0, tokens, count, dtype=torch.float64).round().int()


def storage_like(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Allocates a flat tensor that is large enough for `like`'s strides."""
    spans = (max(size - 1, 0) * step for size, step in zip(like.shape, like.stride(), strict=True))
    return torch.empty(1 + sum(spans), dtype=like.dtype, device=device)
