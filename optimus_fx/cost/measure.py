"""Times one kernel on made-up inputs of its real shapes and strides."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from optimus_fx.clock import time_call
from optimus_fx.ir.graphs import (
    has_tag,
    is_attention,
    is_matmul,
    is_random,
    is_triton,
    is_view,
    kernel_name,
    named,
    shape,
    value,
)
from optimus_fx.ir.sizes import is_tensor
from optimus_fx.torch_private import OpOverload

# Besides pointwise kernels, products and attention, these are valid whatever their inputs hold.
_TAKE_ANY_VALUES = {
    *("addmm_", "convolution", "convolution_backward"),
    *("native_layer_norm", "native_layer_norm_backward"),
    *("native_group_norm", "native_group_norm_backward"),
    *("_fused_rms_norm", "_fused_rms_norm_backward"),
    *("_softmax", "_safe_softmax", "_softmax_backward_data"),
    *("_log_softmax", "_log_softmax_backward_data", "sum", "mean", "amax", "cumsum"),
    *("gelu", "gelu_backward", "silu_backward", "native_dropout_backward", "masked_fill"),
    *("cat", "_to_copy", "copy", "constant_pad_nd", "slice_backward", "select_backward"),
}
# Their integers are all indices, and zero is a valid one into any tensor that is not empty.
_TAKE_INDICES = {
    *("embedding", "embedding_dense_backward", "index", "index_select", "index_add_", "index_put"),
    *("gather", "nll_loss_forward", "nll_loss_backward"),
}


def can_measure(node: Node, device: torch.device) -> bool:
    """Whether made-up inputs are sure to be valid, since a failed device assert is fatal on CUDA.
    Random kernels would disturb the generator, and interpreted Triton says nothing."""
    if not isinstance(node.target, OpOverload):
        return is_triton(node) and device.type == "cuda"
    if is_view(node) or is_random(node.target, node.args, node.kwargs):
        return False
    if is_attention(node):  # with dropout, its backward reads a seed that must be on the host
        return not named(node).get("dropout_p") and "windows" not in named(node)
    if node.target.namespace != "aten":
        return False
    if kernel_name(node) in _TAKE_INDICES:
        return all(
            value(tensor).numel()
            for tensor in (node, *node.all_input_nodes)
            if is_tensor(value(tensor))
        )
    is_pointwise = has_tag(node, torch.Tag.pointwise)
    return is_pointwise or is_matmul(node) or kernel_name(node) in _TAKE_ANY_VALUES


def time_kernel(node: Node, device: torch.device) -> float | None:
    """Returns the kernel's seconds, or None if it rejects made-up inputs."""

    def make(arg: Node) -> torch.Tensor:
        like = value(arg)
        if is_bounds(arg, node):
            return even_bounds(shape(node.args[0])[2], len(like))
        if is_attention(node) and arg is named(node).get("attn_bias"):
            return _whole_bias(node, device)
        fill = 0.01 if like.is_floating_point() else 0
        return storage_like(like, device).fill_(fill).as_strided(like.shape, like.stride())

    target: Any = node.target
    try:
        args, kwargs = map_arg((node.args, node.kwargs), make)
        return time_call(lambda: target(*args, **kwargs), device)
    except (RuntimeError, IndexError):
        return None


def _whole_bias(attention: Node, device: torch.device) -> torch.Tensor:
    """Makes a bias as CUDA's kernels get it at run time: aligned, and in the scores' shape."""
    bias, query, key = (value(named(attention)[name]) for name in ("attn_bias", "query", "key"))
    keys = key.shape[2]
    rows = torch.zeros(*bias.shape[:-1], keys + -keys % 8, dtype=bias.dtype, device=device)
    return rows[..., :keys].expand(*query.shape[:3], keys)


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
