"""Attention in which each query sees its own range of the keys, as one operator with no mask.

The query is (1, heads, queries, width), and the key and value may have other numbers of heads and
tokens. `ranges` is (2, queries): each one's first key, and the one after its last. The host cuts
the queries into `windows`, each one kernel call. A query in no window sees nothing and gives zeros,
as in SDPA. `scores` counts the query-key pairs that the windows compute, and is only for costs.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from optimus_fx.capture.varlen import window_bounds
from optimus_fx.capture.window_kernels import (
    Kernels,
    accumulator,
    empty_gradients,
    empty_results,
    kernels_for,
)

Tensor = torch.Tensor
FULL, CAUSAL, RAGGED = range(3)
_TILE = 512  # queries; a ragged window builds a bias for these, and computes all their keys

_LIBRARY = torch.library.Library("optimus_fx", "FRAGMENT")
_LIBRARY.define(
    "ranged_attention(Tensor query, Tensor key, Tensor value, Tensor windows, Tensor ranges, "
    "float scale, SymInt scores) -> (Tensor, Tensor)"
)
_LIBRARY.define(
    "ranged_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, "
    "Tensor windows, Tensor ranges, Tensor out, Tensor logsumexp, float scale, SymInt scores) "
    "-> (Tensor, Tensor, Tensor)"
)
RANGED_ATTENTION = torch.ops.optimus_fx.ranged_attention.default
RANGED_ATTENTION_BACKWARD = torch.ops.optimus_fx.ranged_attention_backward.default


class Window(NamedTuple):
    first_query: int
    end_query: int
    first_key: int
    end_key: int
    kind: int

    @property
    def scores(self) -> int:
        pairs = (self.end_query - self.first_query) * (self.end_key - self.first_key)
        return pairs // 2 if self.kind == CAUSAL else pairs


def cut_windows(first: np.ndarray, end: np.ndarray) -> list[Window]:
    """Groups consecutive queries whose ranges overlap, and cuts a ragged group into tiles."""

    def window(start: int, stop: int) -> Window:
        firsts, ends = first[start:stop], end[start:stop]
        low, high, kind = int(firsts.min()), int(ends.max()), RAGGED
        if firsts.max() == low and ends.min() == high:
            kind = FULL
        elif firsts.max() == low and np.array_equal(ends, np.arange(low, low + len(ends)) + 1):
            kind = CAUSAL
        return Window(start, stop, low, high, kind)

    is_apart = np.maximum(first[1:], first[:-1]) >= np.minimum(end[1:], end[:-1])
    edges = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(first)]
    windows = []
    for start, stop in itertools.pairwise(edges):
        if first[start] == end[start]:
            continue
        if (whole := window(start, stop)).kind != RAGGED:
            windows.append(whole)
            continue
        windows += [window(at, min(at + _TILE, stop)) for at in range(start, stop, _TILE)]
    return windows


def _calls(
    tensors: tuple[Tensor, Tensor, Tensor], windows: Tensor, ranges: Tensor
) -> Iterator[tuple[Kernels, Any, Any, tuple[bool, Tensor | None]]]:
    """Yields each window's kernels, its indices into the queries and the keys, and its options."""
    numbers, fields = window_bounds(windows), len(Window._fields)
    for at in range(0, len(numbers), fields):
        window, bias = Window(*numbers[at : at + fields]), None
        queries, keys = slice(*window[:2]), slice(*window[2:4])
        if window.kind == RAGGED:
            places = torch.arange(keys.start, keys.stop, device=ranges.device)
            is_hidden = (places < ranges[0, queries, None]) | (places >= ranges[1, queries, None])
            bias = tensors[0].new_zeros(is_hidden.shape).masked_fill_(is_hidden, -math.inf)
        if queries.start < queries.stop:
            kernels = kernels_for(*tensors, has_bias=bias is not None)
            yield kernels, np.s_[:, :, queries], np.s_[:, :, keys], (window.kind == CAUSAL, bias)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, windows: Tensor, ranges: Tensor, scale: float, _: int
) -> tuple[Tensor, Tensor]:
    out, logsumexp = (result.zero_() for result in empty_results(q, k, v))
    for kernels, queries, keys, options in _calls((q, k, v), windows, ranges):
        inputs = map(kernels.prepare, (q[queries], k[keys], v[keys]))
        out[queries], logsumexp[queries] = kernels.forward(*inputs, scale, *options)
    return out, logsumexp


def _attention_backward(*args: Any) -> tuple[Tensor, ...]:
    dy, q, k, v, windows, ranges, y, logsumexp, scale, _ = args
    dq, *others = empty_gradients(dy, q, k, v)
    # Windows may share keys, whose gradients then add up.
    dk, dv = (torch.zeros_like(like, dtype=accumulator(like.dtype)) for like in others)
    dq.zero_()
    for kernels, queries, keys, options in _calls((q, k, v), windows, ranges):
        inputs = map(kernels.prepare, (dy[queries], q[queries], k[keys], v[keys], y[queries]))
        dq[queries], *shares = kernels.backward(*inputs, logsumexp[queries], scale, *options)
        dk[keys].add_(shares[0])
        dv[keys].add_(shares[1])
    return dq, dk.to(k.dtype), dv.to(v.dtype)


_LIBRARY.impl("ranged_attention", _attention, "CompositeExplicitAutograd")
_LIBRARY.impl("ranged_attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake(RANGED_ATTENTION, empty_results, lib=_LIBRARY)
torch.library.register_fake(RANGED_ATTENTION_BACKWARD, empty_gradients, lib=_LIBRARY)
