"""ATen's attention kernels for a batch of equal windows, behind one signature on every device.

Tensors are (windows, heads, tokens, width), and the key and value may have fewer heads. A causal
window has as many queries as keys. A `bias` is (queries, keys), and leaves each query some key.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from optimus_fx.capture.strides import ALIGNED_BYTES, aligned_bias
from optimus_fx.ir.graphs import aten

Tensor = torch.Tensor
Bias = Tensor | None
_AMPERE = 8
_WIDEST_FLASH = 128  # wider heads have a backward only on some GPUs


class Kernels(NamedTuple):
    """`prepare` gives an input the layout that they need. `forward` takes the query, key, value,
    scale, `is_causal` and bias. `backward` takes the output's gradient first, and the output and
    its logsumexp after the value."""

    prepare: Callable[[Tensor], Tensor]
    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor]]


def kernels_for(query: Tensor, key: Tensor, value: Tensor, has_bias: bool = False) -> Kernels:
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        heads = [tensor.shape[1] for tensor in (query, key, value)]
        raise ValueError(f"The query, key and value have {heads} heads, which cannot be grouped.")
    width = query.shape[3]
    if width != value.shape[3]:
        return UNFUSED
    if query.is_cpu:
        return CPU
    if not query.is_cuda or torch.version.hip or query.dtype == torch.float64 or width % 8:
        return UNFUSED
    suits_flash = query.element_size() == 2 and width <= _WIDEST_FLASH and not has_bias
    is_recent = torch.cuda.get_device_properties(query.device).major >= _AMPERE
    return FLASH if suits_flash and is_recent and torch.backends.cuda.flash_sdp_enabled() else CUDA


def empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:3], dtype=accumulator(query.dtype))
    return _empty(query, value.shape[3]), logsumexp


def empty_gradients(grad_out: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(_empty(tensor, tensor.shape[3]) for tensor in inputs[:3])


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _empty(like: Tensor, width: int) -> Tensor:
    """Allocates with a token's heads side by side, as the linear layers around attention want."""
    samples, heads, tokens, _ = like.shape
    strides = tokens * heads * width, width, heads * width, 1
    return like.new_empty_strided((samples, heads, tokens, width), strides)


def _packed(tensor: Tensor) -> Tensor:
    """Gives it the alignment that CUDA's kernels need, and the strides that a backward assumes."""
    _, heads, tokens, width = tensor.shape
    is_packed = tensor.stride()[1:] == (width, heads * width, 1)
    is_packed &= len(tensor) == 1 or tensor.stride(0) == tokens * heads * width
    if is_packed and not tensor.data_ptr() % ALIGNED_BYTES:
        return tensor
    return _empty(tensor, width).copy_(tensor)


def _with_dense_rows(tensor: Tensor) -> Tensor:
    """Copies rows that have gaps or overlap, which ATen's CPU kernels silently misread."""
    _, by_head, by_token, by_column = tensor.stride()
    is_dense = by_column == 1 and min(by_head, by_token) >= tensor.shape[3]
    return tensor if is_dense else _packed(tensor)


def _for_each_query(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeats grouped heads."""
    group = query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, 1)


def _for_each_key(gradient: Tensor, key: Tensor) -> Tensor:
    """The backward of `_for_each_query`."""
    heads = key.shape[1]
    return gradient if gradient.shape[1] == heads else gradient.unflatten(1, (heads, -1)).sum(2)


def _cpu(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, bias: Bias) -> Any:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    return kernel(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(*args: Any) -> Any:
    *tensors, scale, causal, bias = args
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, _: None) -> Any:
    return aten._scaled_dot_product_flash_attention.default(q, k, v, 0.0, causal, scale=scale)[:2]


def _flash_backward(*args: Any) -> Any:
    dy, q, k, v, y, logs, scale, causal, _ = args
    no_seed = q.new_empty(2, dtype=torch.uint64)
    lengths = None, None, q.shape[2], k.shape[2]
    inputs = dy, q, k, v, y, logs.contiguous(), *lengths, 0.0, causal, no_seed, no_seed[0]
    return aten._scaled_dot_product_flash_attention_backward.default(*inputs, scale=scale)


def _cuda(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, bias: Bias) -> Any:
    kernel = aten._scaled_dot_product_efficient_attention.default
    k, v = _for_each_query(k, q), _for_each_query(v, q)
    bias = None if bias is None else aligned_bias(bias, q, k)
    y, logs, _, _ = kernel(q, k, v, bias, True, 0.0, causal, scale=scale)
    return y, logs[:, :, : q.shape[2]]


def _cuda_backward(*args: Any) -> Any:
    dy, q, k, v, y, logs, scale, causal, bias = args
    kernel = aten._scaled_dot_product_efficient_attention_backward.default
    # The kernel reads these in blocks of 32, which its forward pads with infinity.
    padded = F.pad(logs, (0, -q.shape[2] % 32), value=math.inf).contiguous()
    no_seed = torch.empty((), dtype=torch.int64, device="cpu")
    bias = None if bias is None else aligned_bias(bias, q, k)
    inputs = dy, q, _for_each_query(k, q), _for_each_query(v, q), bias, y, padded, no_seed, no_seed
    dq, dk, dv, _ = kernel(*inputs, 0.0, [True, True, True, False], causal, scale=scale)
    return dq, _for_each_key(dk, k), _for_each_key(dv, v)


def _scores(q: Tensor, k: Tensor, scale: float, causal: bool, bias: Bias) -> Tensor:
    scores = q @ _for_each_query(k, q).mT * scale
    if causal:
        future = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores.masked_fill_(future, -math.inf)
    return scores if bias is None else scores + bias


def _unfused(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    q, k, v = (tensor.to(accumulator(q.dtype)) for tensor in (q, k, v))
    scores = _scores(q, k, *options)
    return scores.softmax(3) @ _for_each_query(v, q), scores.logsumexp(3)


def _unfused_backward(*args: Any) -> Any:
    *tensors, logs, scale, causal, bias = args
    dy, q, k, v, y = (tensor.to(logs.dtype) for tensor in tensors)
    shares = (_scores(q, k, scale, causal, bias) - logs.unsqueeze(3)).exp()
    of_scores = shares * (dy @ _for_each_query(v, q).mT - (dy * y).sum(3, keepdim=True)) * scale
    dk, dv = of_scores.mT @ q, shares.mT @ dy
    return of_scores @ _for_each_query(k, q), _for_each_key(dk, k), _for_each_key(dv, v)


CPU = Kernels(_with_dense_rows, _cpu, _cpu_backward)
FLASH = Kernels(_packed, _flash, _flash_backward)
CUDA = Kernels(_packed, _cuda, _cuda_backward)
UNFUSED = Kernels(lambda tensor: tensor, _unfused, _unfused_backward)
