"""Reads from an attention's mask, on the host, which keys each query sees.

Rows are numbered through all samples. A mask is understood if it hides some keys from all queries,
as padding, and shows each query one range of the others. That covers causal masks, packed samples,
sliding windows, and blocks of tokens that see each other.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from optimus_fx.capture.packing.tokenwise import KeepsTokens
from optimus_fx.capture.varlen import check_bounds
from optimus_fx.ir.graphs import (
    ancestors,
    is_opaque,
    is_random,
    is_source,
    source,
)
from optimus_fx.ir.sizes import Sizes, evaluate

Tensor = torch.Tensor
Array = np.ndarray


class Visibility(NamedTuple):
    """Query `i` sees the rows from `first[i]` up to `end[i]` for which `is_key` holds."""

    is_key: Array
    first: Array
    end: Array
    is_dense: bool = False  # whether the mask has a row for each query

    def needed_for(self, live: Array) -> Array:
        """Adds to `live` what its rows see, and what those see, so that it serves a whole stack of
        layers. Returns `live` itself if nothing is new."""
        while True:
            count = len(live) + 1
            edges = np.bincount(self.first[live], minlength=count)
            edges -= np.bincount(self.end[live], minlength=count)
            new = (edges.cumsum()[:-1] > 0) & self.is_key & ~live
            if not new.any():
                return live
            live = live | new


def compute_mask(
    mask: Node, sizes: Sizes, inputs: Callable[[int], Tensor], constants: Mapping[str, Tensor]
) -> Tensor:
    """Runs the template's nodes that make the mask. `inputs` gives an input by its place."""

    def on_host(arg: Any) -> Any:
        return torch.device("cpu") if isinstance(arg, torch.device) else evaluate(arg, sizes)

    values: dict[Node, Any] = {}
    for node in sorted(ancestors([mask])):
        if is_source(node, "constant"):
            values[node] = constants[source(node).name].cpu()
        elif node.op == "placeholder":
            values[node] = inputs(int(source(node).name))
        elif is_opaque(node) or is_random(node.target, node.args, node.kwargs):
            raise KeepsTokens("only the device knows its attention's mask")
        else:
            given: Any = map_aggregate((node.args, node.kwargs), on_host)
            args, kwargs = map_arg(given, values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[mask]


def visibility_of(mask: Tensor | None, is_causal: bool, samples: int, tokens: int) -> Visibility:
    shown = np.ones((1, 1, tokens), bool) if mask is None else _shown(mask, tokens)
    is_dense, places = shown.shape[1] > 1, np.arange(tokens)
    if is_dense:
        shown = shown & np.tri(tokens, dtype=bool) if is_causal else shown
        is_key, first = shown.any(1), shown.argmax(2)
        count = np.count_nonzero(shown, 2)
        end = np.where(count > 0, tokens - shown[:, :, ::-1].argmax(2), first)
        before = np.pad(is_key.cumsum(1), ((0, 0), (1, 0)))
        spanned = np.take_along_axis(before, end, 1) - np.take_along_axis(before, first, 1)
        if not np.array_equal(spanned, count):
            raise KeepsTokens("its mask shows a query several ranges of keys")
    else:
        is_key, first = shown[:, 0], np.zeros(tokens, np.int64)
        end = places + 1 if is_causal else np.full(tokens, tokens)
    starts = tokens * np.arange(samples)[:, None]
    is_key = np.broadcast_to(is_key, (samples, tokens)).ravel()
    return Visibility(is_key, (first + starts).ravel(), (end + starts).ravel(), is_dense)


def _shown(mask: Tensor, tokens: int) -> Array:
    """Returns the mask as (samples or 1, queries or 1, keys) booleans."""
    mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride())]
    if mask.shape[1] > 1 and not (mask == mask[:, :1]).all():
        raise KeepsTokens("its mask differs from head to head")
    shown = mask = mask[:, 0]
    if mask.dtype != torch.bool:
        shown, is_finite = mask == 0, mask > -math.inf
        if not (shown | (mask <= torch.finfo(mask.dtype).min)).all():
            raise KeepsTokens("its mask is a bias, and does more than hide keys")
        # With a finite number for "hidden", a query that is shown no key sees them all.
        if (is_finite.any(2) & ~shown.any(2)).any():
            raise KeepsTokens("its mask hides every key from a query by a finite number")
    return np.broadcast_to(shown.numpy(), (*shown.shape[:2], tokens))


def visibility_of_windows(bounds: Tensor, is_causal: bool, tokens: int) -> Visibility:
    """Reads the bounds of variable-length attention."""
    edges, places = bounds.numpy(), np.arange(tokens)
    check_bounds(edges.tolist(), tokens)
    window = np.searchsorted(edges, places, "right")
    end = places + 1 if is_causal else edges[window]
    return Visibility(np.ones(tokens, bool), edges[window - 1], end)
