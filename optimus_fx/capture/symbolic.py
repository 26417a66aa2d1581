"""Traces a microbatch with its sequence length as a symbol. PyTorch then guards every use that the
model makes of that length, so it is known which other lengths give the same graph."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import nn
from torch.fx import Graph

from optimus_fx.batch import Dimension, Microbatch
from optimus_fx.capture.modules import Outline
from optimus_fx.capture.recording import record
from optimus_fx.capture.trace import AnyLength, Trace, capture, finish, is_symbolic
from optimus_fx.graphs import Weight, is_view, kernel_name, operations, origin, value
from optimus_fx.lengths import NotGeneral
from optimus_fx.torch_private import Symbol, tree_leaves

_NEIGHBOURS = 64  # how far from a wanted length a usable one is looked for


def capture_any_length(
    model: nn.Module,
    weights: Mapping[str, Weight],
    outline: Outline,
    microbatch: Microbatch,
    device: torch.device,
    backward: bool,
    dimensions: frozenset[Dimension],
) -> Trace:
    """`dimensions` are those of the batch that have the length."""
    given = microbatch.length(dimensions)
    assert given is not None
    symbol = Symbol(given)
    recording = record(model, weights, microbatch, device, backward, (symbol, dimensions))
    if not symbol.is_free:
        raise NotGeneral("forward needs the length as a plain number")
    admits = functools.lru_cache(4096)(symbol.guards())
    lengths = _probes(given, admits, *_sizes(recording.module.graph, symbol.expression))
    first, *others = (
        finish(recording, outline, microbatch, _evaluator(symbol.expression, length))
        for length in lengths
    )
    if first.reads_cache:
        raise NotGeneral("forward keeps a table from call to call")
    own = finish(recording, outline, microbatch, _evaluator(symbol.expression, given))
    _check_same_work(own, capture(model, weights, outline, microbatch, device, backward))
    first.host.generalise([other.host for other in others], lengths)
    return replace(first, any_length=AnyLength(dimensions, admits, lengths, tuple(others)))


def _check_same_work(symbolic: Trace, ordinary: Trace) -> None:
    """No guard covers code that can tell a symbol from a number, as with `isinstance`."""
    ours, theirs = (Counter(_work(trace.graph)) for trace in (symbolic, ordinary))
    for name, *_ in (ours - theirs) + (theirs - ours):
        raise NotGeneral(f"{name} runs differently when the length is a symbol")


def _work(graph: Graph) -> Iterator[tuple[str, str, str]]:
    """Forward's kernels, without the views and copies that PyTorch picks otherwise for symbols."""
    for node in operations(graph):
        if origin(node).backward or is_view(node) or kernel_name(node) in ("clone", "contiguous"):
            continue
        numbers = [x for x in tree_leaves((node.args, node.kwargs)) if type(x) in (int, float)]
        counts = [item.numel() for item in tree_leaves(value(node)) if torch.is_tensor(item)]
        yield kernel_name(node), repr(list(map(float, numbers))), repr(counts)


def _sizes(graph: Graph, length: sympy.Symbol) -> tuple[set[int], set[tuple[int, int]]]:
    """Those that are fixed, and the slopes and offsets of the others."""
    found: set[Any] = set()
    for node in graph.nodes:
        val = node.meta.get("val")
        if is_symbolic(val) and all(is_symbolic(user.meta.get("val")) for user in node.users):
            continue
        for item in tree_leaves(val):
            sizes: Any = item.shape if torch.is_tensor(item) else [item] * is_symbolic(item)
            found.update(size.node.expr if is_symbolic(size) else size for size in sizes)
    fixed, lines = set(), set()
    for size in map(sympy.sympify, found):
        if not size.free_symbols:
            fixed.update([int(size)] if size.is_Integer else [])
            continue
        offset, rest = size.expand().as_coeff_Add()
        slope, factor = rest.as_coeff_Mul()
        if factor != length or not (slope.is_Integer and offset.is_Integer):
            formula = size.subs(length, sympy.Symbol("length"))
            raise NotGeneral(f"forward uses {formula}, which is not a straight line")
        lines.add((int(slope), int(offset)))
    return fixed, lines


def _probes(
    given: int, admits: Callable[[int], bool], fixed: set[int], lines: set[tuple[int, int]]
) -> tuple[int, ...]:
    """Three lengths, spread out if possible, at which no two sizes are equal by chance."""

    def usable(wanted: int) -> Iterator[int]:
        for distance in sorted(range(-_NEIGHBOURS, _NEIGHBOURS), key=abs):
            sizes = {slope * (wanted + distance) + offset for slope, offset in lines}
            is_plain = len(sizes) == len(lines) and sizes.isdisjoint(fixed)
            if is_plain and wanted + distance > 1 and admits(wanted + distance):
                yield wanted + distance

    chosen: list[int] = []
    for wanted in (given, given * 3 // 2, given * 2, given // 2, given, given):
        chosen += next(([one] for one in usable(wanted) if one not in chosen), [])
        if len(chosen) == 3:
            return tuple(chosen)
    raise NotGeneral("forward takes this path at too few lengths")


def _evaluator(symbol: sympy.Symbol, length: int) -> Callable[[Any], Any]:
    at_length = functools.cache(lambda expression: expression.subs(symbol, length))
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return lambda item: kinds[type(item)](at_length(item.node.expr)) if is_symbolic(item) else item
