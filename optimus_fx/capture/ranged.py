"""Attention in which each query sees its own range of the keys, as one operator with no mask.

The query is (1, heads, queries, width), and the key and value may have other numbers of heads and
tokens. `ranges` is (2, queries): each one's first key, and the one after its last. The host cuts
the queries into `windows`, each one or two kernel calls. A query in no window sees nothing and
gives zeros, as in SDPA. `scores` counts the query-key pairs that are computed, only for costs.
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
_LEAST_RUN = 32  # queries; fewer are not worth a window of their own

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
    """In a `CAUSAL` one the last query sees all the keys, and each earlier one sees one fewer."""

    first_query: int
    end_query: int
    first_key: int
    end_key: int
    kind: int

    @property
    def scores(self) -> int:
        queries = self.end_query - self.first_query
        pairs = queries * (self.end_key - self.first_key)
        return pairs - queries**2 // 2 if self.kind == CAUSAL else pairs


def cut_windows(first: np.ndarray, end: np.ndarray) -> list[Window]:
    """Groups consecutive queries whose ranges overlap. A ragged group is cut into its long runs
    that need no mask, and tiles of what lies between them."""

    def window(start: int, stop: int) -> Window:
        firsts, ends = first[start:stop], end[start:stop]
        low, high, kind = int(firsts.min()), int(ends.max()), RAGGED
        if firsts.max() == low and ends.min() == high:
            kind = FULL
        elif firsts.max() == low and (np.diff(ends) == 1).all():
            kind = CAUSAL
        return Window(start, stop, low, high, kind)

    def tiles(start: int, stop: int) -> list[Window]:
        return [window(at, min(at + _TILE, stop)) for at in range(start, stop, _TILE)]

    is_apart = np.maximum(first[1:], first[:-1]) >= np.minimum(end[1:], end[:-1])
    edges = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(first)]
    windows = []
    for start, stop in itertools.pairwise(edges):
        if first[start] == end[start]:
            continue
        if (whole := window(start, stop)).kind != RAGGED:
            windows.append(whole)
            continue
        done = start
        for low, high in start + _plain_runs(first[start:stop], end[start:stop]):
            windows += [*tiles(done, int(low)), window(max(done, int(low)), int(high))]
            done = int(high)
        windows += tiles(done, stop)
    return windows


def _plain_runs(first: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Returns the start and stop of each long run of queries that is full or causal."""
    growth = np.diff(end)
    kinds = np.where((np.diff(first) == 0) & np.isin(growth, (FULL, CAUSAL)), growth, RAGGED)
    edges = np.flatnonzero(np.diff(kinds, prepend=-1, append=-1))
    runs = np.stack([edges[:-1], edges[1:] + 1], 1)
    return runs[(kinds[edges[:-1]] != RAGGED) & (np.diff(edges) >= _LEAST_RUN)]


class _Call(NamedTuple):
    kernels: Kernels
    queries: Any  # indices
    keys: Any
    options: tuple[bool, Tensor | None]
    adds: bool  # to the call before it, which had the same queries


def _calls(
    tensors: tuple[Tensor, Tensor, Tensor], windows: Tensor, ranges: Tensor
) -> Iterator[_Call]:
    """The kernels' causal masks are square, so any earlier keys get a call of their own."""
    numbers, fields = window_bounds(windows), len(Window._fields)
    for at in range(0, len(numbers), fields):
        start, stop, low, high, kind = numbers[at : at + fields]
        queries, bias = np.s_[:, :, start:stop], None
        if start == stop:
            continue
        if kind == RAGGED:
            places, own = torch.arange(low, high, device=ranges.device), ranges[:, start:stop, None]
            is_hidden = (places < own[0]) | (places >= own[1])
            bias = tensors[0].new_zeros(is_hidden.shape).masked_fill_(is_hidden, -math.inf)
        kernels = kernels_for(*tensors, has_bias=bias is not None)
        square = high - (stop - start) if kind == CAUSAL else low
        yield _Call(kernels, queries, np.s_[:, :, square:high], (kind == CAUSAL, bias), False)
        if low < square:
            yield _Call(kernels, queries, np.s_[:, :, low:square], (False, None), True)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, windows: Tensor, ranges: Tensor, scale: float, _: int
) -> tuple[Tensor, Tensor]:
    out, logsumexp = (result.zero_() for result in empty_results(q, k, v))
    for kernels, queries, keys, options, adds in _calls((q, k, v), windows, ranges):
        inputs = map(kernels.prepare, (q[queries], k[keys], v[keys]))
        y, logs = kernels.forward(*inputs, scale, *options)
        if adds:
            share = (logs - logsumexp[queries]).sigmoid_()[..., None]
            y = torch.lerp(out[queries].to(share.dtype), y.to(share.dtype), share)
            logs = logs.logaddexp(logsumexp[queries])
        out[queries], logsumexp[queries] = y, logs
    return out, logsumexp


def _attention_backward(*args: Any) -> tuple[Tensor, ...]:
    dy, q, k, v, windows, ranges, y, logsumexp, scale, _ = args
    dq, *others = empty_gradients(dy, q, k, v)
    # Windows may share keys, whose gradients then add up.
    dk, dv = (torch.zeros_like(like, dtype=accumulator(like.dtype)) for like in others)
    dq.zero_()
    for kernels, queries, keys, options, _ in _calls((q, k, v), windows, ranges):
        inputs = map(kernels.prepare, (dy[queries], q[queries], k[keys], v[keys], y[queries]))
        shares = kernels.backward(*inputs, logsumexp[queries], scale, *options)
        for total, share in zip((dq[queries], dk[keys], dv[keys]), shares, strict=True):
            total.add_(share)
    return dq, dk.to(k.dtype), dv.to(v.dtype)


_LIBRARY.impl("ranged_attention", _attention, "CompositeExplicitAutograd")
_LIBRARY.impl("ranged_attention_backward", _attention_backward, "CompositeExplicitAutograd")
torch.library.register_fake(RANGED_ATTENTION, empty_results, lib=_LIBRARY)
torch.library.register_fake(RANGED_ATTENTION_BACKWARD, empty_gradients, lib=_LIBRARY)
