"""Variable-length attention as one operator, so that a graph does not depend on the windows.

Tensors are (1, heads, tokens, width), and the key and value may have fewer heads. `bounds` holds
cumulative lengths: a token attends to those between the same two bounds.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.window_kernels import (
    FLASH,
    Kernels,
    empty_gradients,
    empty_results,
    kernels_for,
)
from optimus_fx.ir.graphs import aten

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


def _checked(bounds: Tensor, inputs: Sequence[Tensor]) -> list[int]:
    if bounds.dim() != 1 or bounds.is_floating_point():
        raise ValueError(f"The bounds must be a 1-D tensor of integers, but they are {bounds}.")
    on_host, tokens = window_bounds(bounds), inputs[0].shape[2]
    check_bounds(on_host, tokens)
    if any(tensor.shape[0] != 1 or tensor.shape[2] != tokens for tensor in inputs):
        shapes = [tuple(tensor.shape) for tensor in inputs]
        raise ValueError(f"Attention's tensors must be (1, heads, {tokens}, width), not {shapes}.")
    return on_host


def _in_batches(
    kernel: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    bounds: Sequence[int],
    *options: Any,
) -> Any:
    """Fills `results` with one call of `kernel` for each batch of windows."""
    for batch in _batches(bounds):
        parts = kernel(*map(batch.of, inputs), *options)
        for result, part in zip(results, parts, strict=True):
            batch.of(result).copy_(part)
    return results


def _for_one_launch(kernels: Kernels, bounds: Tensor, on_host: list[int], like: Tensor) -> Any:
    """Returns the windows as CUDA's flash kernel takes them all at once, or None if it cannot."""
    longest = max((end - start for start, end in itertools.pairwise(on_host)), default=0)
    # With single queries it takes a path for decoding, whose logsumexp has another shape.
    if kernels is not FLASH or longest < 2 or len(on_host) > _MAX_BATCH:
        return None
    edges = bounds.to(like.device, torch.int32, non_blocking=True)
    return edges, edges, longest, longest


def _by_token(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


def _by_head(tensor: Tensor) -> Tensor:
    return tensor[None].transpose(1, 2)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, is_causal: bool
) -> tuple[Tensor, Tensor]:
    kernels, on_host = kernels_for(query, key, value), _checked(bounds, (query, key, value))
    inputs = [kernels.prepare(tensor) for tensor in (query, key, value)]
    if windows := _for_one_launch(kernels, bounds, on_host, query):
        out, logsumexp, *_ = aten._flash_attention_forward.default(
            *map(_by_token, inputs), *windows, 0.0, is_causal, False, scale=scale
        )
        return _by_head(out), logsumexp[None]
    results = empty_results(query, key, value)
    return _in_batches(kernels.forward, inputs, results, on_host, scale, is_causal, None)


def _attention_backward(*args: Any) -> tuple[Tensor, ...]:
    dy, q, k, v, bounds, y, logsumexp, scale, is_causal = args
    kernels, on_host = kernels_for(q, k, v), _checked(bounds, (dy, q, k, v, y, logsumexp))
    inputs = [kernels.prepare(tensor) for tensor in (dy, q, k, v, y)]
    if windows := _for_one_launch(kernels, bounds, on_host, q):
        no_seed = q.new_empty(2, dtype=torch.uint64)
        saved = *map(_by_token, inputs), logsumexp[0].contiguous()
        gradients = aten._flash_attention_backward.default(
            *saved, *windows, 0.0, is_causal, no_seed, no_seed[0], scale=scale
        )
        return tuple(map(_by_head, gradients))
    results, options = empty_gradients(dy, q, k, v), (scale, is_causal, None)
    return _in_batches(kernels.backward, [*inputs, logsumexp], results, on_host, *options)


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
