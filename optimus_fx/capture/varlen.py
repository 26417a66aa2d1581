"""Variable-length attention as one operator, so that a graph does not depend on the windows.

Tensors are (1, heads, tokens, width), and the key and value may have fewer heads. `bounds` holds
cumulative lengths: a token attends to those between the same two bounds.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.window_kernels import empty_gradients, empty_results, kernels_for

Tensor = torch.Tensor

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


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    kernels, results = kernels_for(query, key, value), empty_results(query, key, value)
    inputs = [kernels.prepare(tensor) for tensor in (query, key, value)]
    _in_batches(kernels.forward, inputs, results, bounds, scale, is_causal, None)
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
    kernels = kernels_for(query, key, value)
    results = empty_gradients(grad_out, query, key, value)
    inputs = [kernels.prepare(tensor) for tensor in (grad_out, query, key, value, out)]
    _in_batches(kernels.backward, [*inputs, logsumexp], results, bounds, scale, is_causal, None)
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
torch.library.register_fake(VARLEN_ATTENTION, empty_results, lib=_LIBRARY)
torch.library.register_fake(VARLEN_ATTENTION_BACKWARD, empty_gradients, lib=_LIBRARY)
torch.library.register_autograd(VARLEN_ATTENTION, _differentiate, setup_context=_save, lib=_LIBRARY)
