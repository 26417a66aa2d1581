"""Variable-length attention as one operator, so that a graph does not depend on the windows.

Tensors are (1, heads, tokens, width), and the key and value may have fewer heads. `bounds` holds
cumulative lengths: a token attends to those between the same two bounds.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
aten = torch.ops.aten

_MAX_BATCH = 65535  # CUDA's limit on the grid dimension that counts a call's windows

# `custom_op` would cost more at each call, and import Dynamo at the first.
_LIBRARY = torch.library.Library("optimus_fx", "FRAGMENT")
_LIBRARY.define(
    "varlen_attention(Tensor query, Tensor key, Tensor value, Tensor bounds, float scale, "
    "bool is_causal) -> (Tensor, Tensor)"
)
_LIBRARY.define(
    "varlen_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, "
    "Tensor bounds, Tensor out, Tensor logsumexp, float scale, bool is_causal) "
    "-> (Tensor, Tensor, Tensor)"
)
VARLEN_ATTENTION = torch.ops.optimus_fx.varlen_attention.default
VARLEN_ATTENTION_BACKWARD = torch.ops.optimus_fx.varlen_attention_backward.default


def window_bounds(bounds: Tensor) -> list[int]:
    """Reads the CPU copy in `bounds.on_host` if there is one, so as not to wait for the device."""
    return getattr(bounds, "on_host", bounds).tolist()


def check_bounds(bounds: Sequence[int], tokens: int) -> None:
    """Raises unless the windows cover each token once."""
    if not bounds or bounds[0] != 0 or bounds[-1] != tokens or sorted(bounds) != list(bounds):
        shown = bounds if len(bounds) <= 12 else [*bounds[:6], "...", *bounds[-6:]]
        raise ValueError(
            f"The bounds of attention's windows must run from 0 to the number of tokens, {tokens}, "
            f"and never decrease, but they are [{', '.join(map(str, shown))}]."
        )


class _Batch(NamedTuple):
    """Consecutive windows of one length."""

    start: int
    windows: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a view of these tokens, with a sample for each window."""
        _, heads, _, *width = tensor.shape
        _, by_head, by_token, *by_column = tensor.stride()
        return tensor.as_strided(
            (self.windows, heads, self.length, *width),
            (self.length * by_token, by_head, by_token, *by_column),
            tensor.storage_offset() + self.start * by_token,
        )


def _batches(bounds: Sequence[int]) -> Iterator[_Batch]:
    start = 0
    lengths = (end - first for first, end in itertools.pairwise(bounds) if end > first)
    for length, equal in itertools.groupby(lengths):
        remaining = len(list(equal))
        while remaining:
            windows = min(remaining, _MAX_BATCH)
            yield _Batch(start, windows, length)
            start, remaining = start + windows * length, remaining - windows


def _in_batches(
    kernel: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    bounds: Tensor,
    *options: Any,
) -> None:
    """Fills `results` with one call of `kernel` for each batch of windows."""
    if bounds.dim() != 1 or bounds.is_floating_point():
        raise ValueError(f"The bounds must be a 1-D tensor of integers, but they are {bounds}.")
    on_host, tokens = window_bounds(bounds), inputs[0].shape[2]
    check_bounds(on_host, tokens)
    if any(tensor.shape[0] != 1 or tensor.shape[2] != tokens for tensor in inputs):
        shapes = [tuple(tensor.shape) for tensor in inputs]
        raise ValueError(f"Attention's tensors must be (1, heads, {tokens}, width), not {shapes}.")
    for batch in _batches(on_host):
        parts = kernel(*map(batch.of, inputs), *options)
        for result, part in zip(results, parts, strict=True):
            batch.of(result).copy_(part)


def _empty(like: Tensor, width: int) -> Tensor:
    """Allocates with a token's heads side by side, as the linear layers around attention want."""
    samples, heads, tokens, _ = like.shape
    strides = tokens * heads * width, width, heads * width, 1
    return like.new_empty_strided((samples, heads, tokens, width), strides)


def _packed(tensor: Tensor) -> Tensor:
    return _empty(tensor, tensor.shape[3]).copy_(tensor)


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


def _cpu(q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool) -> Sequence[Tensor]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    return kernel(q, k, v, 0.0, is_causal, scale=scale)


def _cpu_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, logs: Tensor, scale: float, causal: bool
) -> Sequence[Tensor]:
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return kernel(dy, q, k, v, y, logs, 0.0, causal, scale=scale)


def _cuda(q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool) -> Sequence[Tensor]:
    kernel = aten._scaled_dot_product_efficient_attention.default
    k, v = _for_each_query(k, q), _for_each_query(v, q)
    y, logs, _, _ = kernel(q, k, v, None, True, 0.0, is_causal, scale=scale)
    return y, logs[:, :, : q.shape[2]]


def _cuda_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, logs: Tensor, scale: float, causal: bool
) -> Sequence[Tensor]:
    kernel = aten._scaled_dot_product_efficient_attention_backward.default
    # The kernel reads these in blocks of 32, which its forward pads with infinity.
    padded = F.pad(logs, (0, -q.shape[2] % 32), value=math.inf).contiguous()
    no_seed = torch.empty((), dtype=torch.int64, device="cpu")
    inputs = dy, q, _for_each_query(k, q), _for_each_query(v, q), None, y, padded, no_seed, no_seed
    dq, dk, dv, _ = kernel(*inputs, 0.0, [True, True, True, False], causal, scale=scale)
    return dq, _for_each_key(dk, k), _for_each_key(dv, v)


def _scores(q: Tensor, k: Tensor, scale: float, is_causal: bool) -> Tensor:
    scores = q @ _for_each_query(k, q).mT * scale
    if is_causal:
        future = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores.masked_fill_(future, -math.inf)
    return scores


def _unfused(q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool) -> Sequence[Tensor]:
    q, k, v = (tensor.to(_accumulator(q)) for tensor in (q, k, v))
    scores = _scores(q, k, scale, is_causal)
    return scores.softmax(3) @ _for_each_query(v, q), scores.logsumexp(3)


def _unfused_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, logs: Tensor, scale: float, causal: bool
) -> Sequence[Tensor]:
    dy, q, k, v, y = (tensor.to(logs.dtype) for tensor in (dy, q, k, v, y))
    shares = (_scores(q, k, scale, causal) - logs.unsqueeze(3)).exp()
    of_scores = shares * (dy @ _for_each_query(v, q).mT - (dy * y).sum(3, keepdim=True)) * scale
    dk, dv = of_scores.mT @ q, shares.mT @ dy
    return of_scores @ _for_each_query(k, q), _for_each_key(dk, k), _for_each_key(dv, v)


def _accumulator(query: Tensor) -> torch.dtype:
    return torch.float64 if query.dtype == torch.float64 else torch.float32


class _Kernels(NamedTuple):
    """Attention on a batch of equal windows. `prepare` gives an input the layout that it needs."""

    prepare: Callable[[Tensor], Tensor]
    forward: Callable[..., Sequence[Tensor]]
    backward: Callable[..., Sequence[Tensor]]


_CPU = _Kernels(_with_dense_rows, _cpu, _cpu_backward)
# A fresh copy has the alignment that the kernels need, and the strides that the backward assumes.
_CUDA = _Kernels(_packed, _cuda, _cuda_backward)
_UNFUSED = _Kernels(lambda tensor: tensor, _unfused, _unfused_backward)


def _kernels_for(query: Tensor, key: Tensor, value: Tensor) -> _Kernels:
    if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
        heads = [tensor.shape[1] for tensor in (query, key, value)]
        raise ValueError(f"The query, key and value have {heads} heads, which cannot be grouped.")
    width = query.shape[3]
    if width != value.shape[3]:
        return _UNFUSED
    if query.is_cpu:
        return _CPU
    is_nvidia = query.is_cuda and not torch.version.hip
    return _CUDA if is_nvidia and query.dtype != torch.float64 and width % 8 == 0 else _UNFUSED


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:3], dtype=_accumulator(query))
    return _empty(query, value.shape[3]), logsumexp


def _empty_gradients(grad_out: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    return tuple(_empty(tensor, tensor.shape[3]) for tensor in inputs[:3])


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    kernels, results = _kernels_for(query, key, value), _empty_results(query, key, value)
    inputs = [kernels.prepare(tensor) for tensor in (query, key, value)]
    _in_batches(kernels.forward, inputs, results, bounds, scale, is_causal)
    return results


def _attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    scale: float,
    is_causal: bool,
) -> tuple[Tensor, ...]:
    kernels = _kernels_for(query, key, value)
    results = _empty_gradients(grad_out, query, key, value)
    inputs = [kernels.prepare(tensor) for tensor in (grad_out, query, key, value, out)]
    _in_batches(kernels.backward, [*inputs, logsumexp], results, bounds, scale, is_causal)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 6
    return *VARLEN_ATTENTION_BACKWARD(grad_out, *ctx.saved_tensors, *ctx.options), None, None, None


_LIBRARY.impl("varlen_attention", _attention, "CompositeExplicitAutograd")
_LIBRARY.impl("varlen_attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake(VARLEN_ATTENTION, _empty_results, lib=_LIBRARY)
torch.library.register_fake(VARLEN_ATTENTION_BACKWARD, _empty_gradients, lib=_LIBRARY)
torch.library.register_autograd(VARLEN_ATTENTION, _differentiate, setup_context=_save, lib=_LIBRARY)
