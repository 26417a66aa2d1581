"""Finds what follows the samples, by comparing a pass with one on its microbatch joined to itself.

A tensor whose size doubles has a value for each sample, and a number that doubles counts them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.loss.draft import DIVISIONS, LAYER, SCALINGS, Draft, name_of
from optimus_fx.capture.record import Line, Ref, refs_in, results_of
from optimus_fx.capture.template import Template
from optimus_fx.ir.graphs import kernel_name, operations, origin, value
from optimus_fx.ir.sizes import is_symbolic, symbol
from optimus_fx.torch_private import named_arguments

Place = tuple[int, int]  # a line, and one of its results or arguments
_COPIES = {"contiguous", "clone", "alias", "reshape", "expand", "slice"}  # a size of 1 skips some
_PICKS = {"select", "slice", "narrow", "split", "split_with_sizes", "chunk", "unbind"}
_LOOKUPS = {"index", "index_select", "gather"}
_ALONG = {"softmax", "log_softmax", "roll", "flip", "cumsum", "cumprod", "sort", "argsort", "topk"}
_STATISTICS = ("sum", "mean", "var", "native_batch_norm", "_native_batch_norm")


class Growth(NamedTuple):
    """How a number grows: as a count to the `power` 1 or -1, plus `offset`. Power 0 means that it
    follows the samples in some other way. `is_read` means that it came from `.item()`."""

    power: int
    offset: float = 0.0
    is_read: bool = False


@dataclass
class SampleAnalysis:
    """How the lines that both passes have depend on the samples."""

    is_sampled: dict[Place, bool] = field(default_factory=dict)
    growths: dict[Place, Growth] = field(default_factory=dict)  # of numbers and inputs
    local_counts: set[Place] = field(default_factory=set)  # of one sample, as in a loop
    loops: set[int] = field(default_factory=set)  # Python sums, with a term for each sample
    partial_loops: set[int] = field(default_factory=set)  # such sums with other terms too
    mixed: set[Place] = field(default_factory=set)  # values that mix samples after the last layer
    has_loops: bool = False  # over samples, whether they sum, stack or do anything else
    keeps_samples_apart: bool = True


def compare(
    once: Draft, twice: Draft, templates: Mapping[str, Template], layers: set[str]
) -> SampleAnalysis:
    """Compares both passes. `layers` are the paths of modules that may pack samples together."""
    return _Comparison(once, twice, templates, layers).analysis


class _Comparison:
    def __init__(
        self, once: Draft, twice: Draft, templates: Mapping[str, Template], layers: set[str]
    ) -> None:
        self.analysis = analysis = SampleAnalysis()
        self._once, self._twice, self._templates = once, twice, templates
        self._pairs: dict[Ref, Ref] = {}
        self._in_loops: set[Ref] = set()
        self._pair_all()
        analysis.has_loops = bool(self._in_loops)

        def is_layer(line: Line) -> bool:
            return name_of(line) == LAYER or line.context.module in layers

        tail = set(once.ancestors(once.loss, is_layer))
        own_code = set(once.ancestors(once.loss, once.is_head))
        self._statistics: set[Ref] = set()
        for ref in sorted(self._pairs.keys() & once.places.keys(), key=once.places.__getitem__):
            place, line, other = once.places[ref], once.maker(ref), twice.maker(self._pairs[ref])
            if ref in own_code:
                self._note_if_local(ref)
            if line is None:
                analysis.keeps_samples_apart &= self._note_input(ref, ref in own_code)
                continue
            analysis.is_sampled[place] = self._is_sampled(ref, line)
            if other is None or name_of(line) != name_of(other):
                continue
            if name_of(line) == LAYER:
                analysis.keeps_samples_apart &= not self._has_statistics(line, other)
            if is_layer(line):
                continue
            has_counts = self._note_numbers(place[0], line, other)
            if self._mixes(ref, line):
                analysis.mixed.add(place)
            if place in analysis.mixed or (has_counts and ref not in own_code):
                analysis.keeps_samples_apart = False
            if ref in tail and ref not in self._in_loops and self._moves_samples(line, other):
                analysis.keeps_samples_apart = False

    def _pair_all(self) -> None:
        """Pairs each value of the first pass with the second's, walking back from the loss."""
        once, twice, pending = self._once, self._twice, [(self._once.loss, self._twice.loss, False)]
        while pending:
            first, second, is_in_loop = pending.pop()
            lines = once.maker(first), twice.maker(second)
            names = [line and name_of(line) for line in lines]
            if names[0] != names[1] and lines[1] and names[1] in _COPIES:
                pending.append((first, lines[1].args[0], is_in_loop))
                continue
            if first in self._pairs:
                continue
            self._pairs[first] = second
            self._in_loops.update([first] * is_in_loop)
            sources = _terms(once, first), _terms(twice, second)
            if len(sources[1]) == 2 * len(sources[0]) and lines[0]:
                self.analysis.loops.add(once.places[first][0])
            elif len(sources[0]) != len(sources[1]) and lines[0]:
                self.analysis.partial_loops.add(once.places[first][0])
            elif names[0] == names[1]:
                sources = once.sources(first), twice.sources(second)
            elif lines[0] and names[0] in _COPIES:
                sources = [lines[0].args[0]], [second]
            else:
                continue
            is_in_loop |= len(sources[0]) != len(sources[1])
            pending += ((*pair, is_in_loop) for pair in zip(*sources, strict=False))

    def _grown(self, ref: Ref) -> list[int]:
        """Returns the dimensions of `ref` that grow with the samples."""
        if ref not in self._pairs or ref.kind not in ("value", "input"):
            return []
        once, twice = self._once.meta(ref).shape, self._twice.meta(self._pairs[ref]).shape
        if len(once) != len(twice):  # `squeeze` has dropped a single sample's dimension
            return [0] if once.numel() != twice.numel() else []
        return [dim for dim in range(len(once)) if once[dim] != twice[dim] or not once[dim]]

    def _is_sampled(self, ref: Ref, line: Line) -> bool:
        """Whether `ref` is per sample. A random mask may pick as many rows from twice as many."""
        is_picked = name_of(line) == "index" and self._once.meta(ref).dim()
        return bool(self._grown(ref) or (is_picked and self._grown(line.args[0])))

    def _mixes(self, ref: Ref, line: Line) -> bool:
        """Whether different samples meet in `ref`. Also notes `ref` if it is a statistic."""
        name, given, places = name_of(line), refs_in(line[1:3]), self._once.places
        is_sampled = self.analysis.is_sampled[places[ref]]
        takes_statistic = not self._statistics.isdisjoint(given)
        reduces = name not in _PICKS and any(map(self._grown, given))
        if not is_sampled and (takes_statistic or reduces) and not self._once.is_known_on_host(ref):
            self._statistics.add(ref)
        if len(self._grown(ref)) > 1 or name == "pdist" or (is_sampled and takes_statistic):
            return True
        if name == "batch_norm" and named_arguments(line.op, *line[1:3])["training"]:
            return True
        return (name in _ALONG and self._is_along(line)) or any(
            places.get(arg) in self.analysis.mixed for arg in given
        )

    def _is_along(self, line: Line) -> bool:
        given, first = named_arguments(line.op, *line[1:3]), line.args[0]
        dims, grown = given.get("dim", given.get("dims", 0)), self._grown(first)
        dims = [dims] if type(dims) is int else dims or grown
        return any(dim % max(self._once.meta(first).dim(), 1) in grown for dim in dims)

    def _moves_samples(self, line: Line, other: Line) -> bool:
        """Whether the line picks samples by position, as in `chosen, rejected = x.chunk(2)`."""
        name = name_of(line)
        if name in _PICKS:
            is_whole = self._once.meta(Ref("value", line.results[0])).shape
            return self._is_along(line) and is_whole != self._once.meta(line.args[0]).shape
        if name not in _LOOKUPS or not self._is_along(line):
            return False
        first, second = (refs_in(lookup.args[1:])[0] for lookup in (line, other))
        if first.kind != "input" or second.kind != "input":
            return True
        index, rows = self._once.meta(first).flatten(), len(self._once.meta(line.args[0]))
        return not torch.equal(self._twice.meta(second).flatten(), torch.cat([index, index + rows]))

    def _note_if_local(self, ref: Ref) -> None:
        once, line = self._once, self._once.maker(ref)
        is_sum = name_of(line) == "sum" if line else once.provenance(ref).role == "count"
        if is_sum and not once.meta(ref).dim() and once.is_known_on_host(ref):
            other = self._pairs[ref]
            count = once.on_host(ref)
            is_same = self._twice.is_known_on_host(other) and count.equal(
                self._twice.on_host(other)
            )
            if is_same and (count or ref in self._in_loops):
                self.analysis.local_counts.add(once.places[ref])

    def _note_numbers(self, at: int, line: Line, other: Line) -> bool:
        """Notes how the line's numbers grow. Returns whether any does."""
        name = name_of(line)
        if torch.Tag.pointwise not in line.op.tags and name not in (*SCALINGS, "rsub"):
            return False
        for place, (first, second) in enumerate(zip(line.args, other.args, strict=False)):
            is_number = type(first) in (int, float) and type(second) in (int, float)
            is_divisor = name in DIVISIONS and place == 1
            if is_number and (growth := self._growth(first, second, is_divisor)):
                self.analysis.growths[at, place] = growth
        return any((at, place) in self.analysis.growths for place in range(len(line.args)))

    def _note_input(self, ref: Ref, is_in_loss: bool) -> bool:
        """Notes how an input grows. Returns whether a cut microbatch would keep or pool it."""
        draft, other, place = self._once, self._pairs[ref], self._once.places[ref]
        if other.kind != "input":
            return True
        once, twice, line = draft.meta(ref), self._twice.meta(other), draft.lines[place[0]]
        if draft.provenance(ref).role == "count":
            return is_in_loss or torch.Tag.pointwise not in getattr(line.op, "tags", ())
        if once.numel() != twice.numel():  # the host may have divided its values by a count
            may_be_halved = (
                once.is_floating_point() and once.any() and twice.shape[1:] == once.shape[1:]
            )
            if is_in_loss and may_be_halved and torch.allclose(2 * twice[: len(once)], once):
                self.analysis.growths[place] = Growth(0)
            return True
        if once.numel() == 1 and name_of(line) not in _PICKS | _LOOKUPS and is_in_loss:
            is_divisor = (
                name_of(line) in DIVISIONS and line.args[1] == ref and draft.is_from_batch(ref)
            )
            if growth := self._growth(once.item(), twice.item(), is_divisor):
                self.analysis.growths[place] = growth
                return True
        is_statistic = is_in_loss and draft.is_from_batch(ref) and once.numel()
        if is_statistic and ref not in self._in_loops:
            self.analysis.mixed.add(place)
        return place not in self.analysis.mixed

    def _growth(self, first: float, second: float, is_divisor: bool) -> Growth | None:
        recorder = self._once.recorder
        if math.isclose(first, second, rel_tol=1e-6) or math.isnan(first):
            # A count of zero does not grow, and nor does `max(count, 1)` or `count + epsilon`.
            is_zero = is_divisor and recorder.has_zero_count and 0 <= first <= 1
            return Growth(1, first) if is_zero else None
        offset = 2 * first - second
        is_read = any(math.isclose(second - first, count) for count in recorder.counts_read)
        if is_read or abs(offset) <= 1e-3 * abs(first):
            return Growth(1, offset, is_read)
        return Growth(-1 if math.isclose(first, 2 * second, rel_tol=1e-3) else 0)

    def _has_statistics(self, line: Line, other: Line) -> bool:
        """Whether a template sums over the samples."""
        pairs = enumerate(zip(line.args[2], other.args[2], strict=False))
        grown = [at for at, (old, new) in pairs if old != new] if line.op == other.op else [0]
        symbols = set(map(symbol, grown))

        def follows(tensor: Any) -> bool:
            return any(is_symbolic(size) and size.free_symbols & symbols for size in tensor.shape)

        nodes = operations(self._templates[other.op].graph)
        return any(
            follows(value(node.args[0])) and not all(map(follows, results_of(value(node))))
            for node in nodes
            if not origin(node).backward
            if kernel_name(node).startswith(_STATISTICS) and value(node.args[0]).is_floating_point()
        )


def _terms(draft: Draft, ref: Ref) -> list[Ref]:
    """Returns the scalars that `ref` is the sum of, in order."""
    leaves, pending = [], [ref]
    while pending:
        line = draft.maker(term := pending.pop())
        if line and name_of(line) in ("add", "sub") and draft.meta(term).numel() == 1:
            terms = (arg for arg in line.args[1::-1] if type(arg) is Ref)
            pending += (arg for arg in terms if draft.follows_batch(arg))
        else:
            leaves.append(term)
    return leaves or [ref]
