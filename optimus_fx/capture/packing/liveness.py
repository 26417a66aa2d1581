"""Walks back from the loss, and finds the rows of each value that the loss can depend on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optimus_fx.capture.loss.draft import LAYER, Draft, name_of
from optimus_fx.capture.packing.layers import WORTH_PACKING, Layers, PackedCall
from optimus_fx.capture.packing.rows import FILLER, Array, never_empty, regridded, union
from optimus_fx.capture.packing.rules import Rule, rule_of
from optimus_fx.capture.packing.tokenwise import KeepsTokens
from optimus_fx.capture.record import Line, Ref, refs_in

ALL = np.ones(1, bool)
_NARROWER = 4  # a reduction leaves at most this many times fewer elements


class Demand(NamedTuple):
    """A line's rule, and the rows of it that are read. A result `is_reduced` if all its readers
    reduce it row by row, so that it need never be whole."""

    rule: Rule
    live: Array
    is_reduced: bool


class Liveness:
    """`demands` has an entry for each line that need not see all rows. `obstacles` maps each
    reason for computing dead rows to the modules that it holds for, and `undivided` each reason for
    keeping a layer whole under CP."""

    def __init__(
        self, draft: Draft, lines: Sequence[Line], loss: Ref, layers: Layers, spared: set[Ref]
    ) -> None:
        self.demands: dict[int, Demand | PackedCall] = {}
        self.obstacles: dict[str, list[str]] = {}
        self.undivided: dict[str, list[str]] = {}
        self._draft, self._layers, self._spared = draft, layers, spared
        self._live = {loss: ALL}
        self._whole = {loss}  # the values that are not reduced
        for at in reversed(range(len(lines))):
            line = lines[at]
            results = [Ref("value", key) for key in line.results if key is not None]
            masks = [self._live[ref] for ref in results if ref in self._live]
            if results and not masks:
                continue  # its reader's rule has looked through it
            live = masks[0] if masks else ALL
            for mask in masks[1:]:
                live = union(live, mask)
            if (demand := self._visit(line, results, live)) is not None:
                self.demands[at] = demand
                continue
            for ref in refs_in(line[1:3]):
                self._need(ref, ALL)

    def _need(self, ref: Ref, live: Array, is_reduced: bool = False) -> None:
        if ref.kind == "value":
            known = self._live.get(ref, live)
            self._live[ref] = ALL if known is ALL or live is ALL else union(known, live)
            self._whole.update(() if is_reduced else [ref])

    def _visit(self, line: Line, results: list[Ref], live: Array) -> Demand | PackedCall | None:
        draft, first = self._draft, (results or refs_in(line.args))[:1]
        is_own = first and first[0].kind == "value" and first[0] in draft.places
        if not is_own or first[0] in self._spared or not draft.tensor(first[0]).has_weights:
            return None
        if name_of(line) == LAYER:
            return self._visit_layer(line, live)
        rule = rule_of(draft, line, len(live))
        if rule is None:
            if any(ref.kind == "value" for ref in refs_in(line.args)):
                self._note(line, live, f"{name_of(line)} may mix tokens")
            return None
        # A write in place needs nothing of its target, whose own readers say what they need.
        reads, live = rule.reads if results else (), regridded(live, rule.length)
        is_narrow = rule.kind == "loss" or self._shrinks(first[0], rule)
        is_reduced = first[0] not in self._whole and not draft.tensor(first[0]).memory.is_written
        passes_on = rule.kind in ("computes", "move", "loss") and (is_narrow or is_reduced)
        for read in reads:
            self._need(read.ref, _sources(live, read.rows, read.length), passes_on)
        operands, known = refs_in(line[1:3]), {read.ref for read in rule.reads}
        looks_through = not known.issubset(operands)  # its first operand, to what that is made of
        for ref in set(operands[looks_through:]) - known:
            self._need(ref, ALL)
        return Demand(rule, live, is_reduced)

    def _shrinks(self, result: Ref, rule: Rule) -> bool:
        widths = (self._draft.meta(read.ref).numel() // read.length for read in rule.reads)
        return self._draft.meta(result).numel() // rule.length * _NARROWER <= max(widths, default=0)

    def _visit_layer(self, line: Line, live: Array) -> PackedCall | None:
        try:
            call = self._layers.plan(line, live)
        except KeepsTokens as reason:
            self._note(line, live, str(reason))
            if self._layers.ranks > 1:
                self.undivided.setdefault(str(reason), []).append(line.context.module or "forward")
            return None
        for place, ref in enumerate(line.args[0] if call else ()):
            assert call is not None
            needed = ALL
            if ref.kind == "value" and place in call.proof.inputs:
                sizes, tokens = self._draft.meta(ref).shape, call.proof.inputs[place][1]
                if math.prod(sizes[: tokens + 1]) == len(call.needed):
                    ids, count, _ = call.input_rows(place, sizes)
                    needed = call.needed if ids is call.ids else _sources(ids >= 0, ids, count)
            self._need(ref, needed)
        return call

    def _note(self, line: Line, live: Array, reason: str) -> None:
        if live.mean() <= 1 - WORTH_PACKING:
            self.obstacles.setdefault(reason, []).append(line.context.module)


def _sources(live: Array, rows: Array | None, count: int) -> Array:
    if rows is None:
        return ALL if live.all() else live
    needed = np.zeros(count + 1, bool)
    needed[rows[live]] = True
    needed = needed[:FILLER]
    return ALL if needed.all() else never_empty(needed)
