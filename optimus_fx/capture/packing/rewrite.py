"""Runs each line on the rows that are live, where that pays, and a wide head in chunks of them.

A gather packs the rows before the first such line, and they stay packed from line to line. A line
that has no rule gets them back in their places. Under CP each rank takes a share of the rows, and
such a line runs whole on all of them.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from optimus_fx.capture.context import WITH_MEAN_GRADIENT
from optimus_fx.capture.decisions import Library
from optimus_fx.capture.deferred import trains
from optimus_fx.capture.loss.draft import Draft, name_of
from optimus_fx.capture.packing.layers import Layers, PackedCall
from optimus_fx.capture.packing.liveness import Demand, Liveness
from optimus_fx.capture.packing.rows import (
    FILLER,
    Array,
    Packing,
    filled,
    is_divided,
    never_empty,
    positions,
    through,
)
from optimus_fx.capture.packing.rules import SUM, Read, Rule, rule_of
from optimus_fx.capture.packing.values import Packed, Values
from optimus_fx.capture.record import Line, Ref, Skipped, map_refs, needed_lines, refs_in
from optimus_fx.ir.graphs import aten, is_random

_WIDE = 4  # a head is chunked if its logits are more than this many times as wide as its input
_CHUNKS = 64, 16, 4  # each number has a graph of its own, so there are few
_LEAST_DEALT = 16  # rows for each rank; fewer are not worth gathering again
_REDUCTION, _IGNORED = 3, 4  # the places of a loss function's arguments


def pack(
    draft: Draft, lines: Sequence[Line], loss: Ref, library: Library, how: Packing, may_trace: bool
) -> tuple[list[Line], Skipped]:
    """Returns lines that give the same loss and gradients. Their new inputs join the draft's."""
    lines = needed_lines(lines, loss)
    layers = Layers(draft, library, how, may_trace)
    spared = _without_text(draft, lines) if how.spares_encoders else set()
    liveness, rewriter = (
        Liveness(draft, lines, loss, layers, spared),
        _Rewriter(draft, library, how),
    )
    for at, line in enumerate(lines):
        rewriter.add(line, liveness.demands.get(at))
    rewriter.values.make_whole(loss)
    obstacles, undivided = (
        tuple((why, paths[-1], len(paths)) for why, paths in reasons.items())
        for reasons in (liveness.obstacles, liveness.undivided)
    )
    products = tuple(rewriter.products.items())
    skipped = Skipped(tuple(rewriter.layers), products, obstacles, undivided)
    return rewriter.values.lines, skipped


def is_wide(inputs: int, outputs: int) -> bool:
    return outputs > _WIDE * inputs


def head_chunks(rows: int, chunk_rows: int) -> int:
    return next((chunks for chunks in _CHUNKS if rows >= chunks * chunk_rows), 1)


def _draws(line: Line) -> bool:
    is_off = name_of(line) == "dropout" and not all(line.args[1:])
    return is_random(line.op, line.args, line.kwargs) and not is_off


def _without_text(draft: Draft, lines: Sequence[Line]) -> set[Ref]:
    def is_text(ref: Ref) -> bool:
        if not draft.provenance(ref).carries:
            return False
        return not draft.meta(ref).is_floating_point() and draft.meta(ref).dtype != torch.uint8

    values: set[Ref] = set()
    for line in lines:
        if all(x in values if x.kind == "value" else not is_text(x) for x in refs_in(line[1:3])):
            values.update(Ref("value", key) for key in line.results)
    return values


class _Rewriter:
    def __init__(self, draft: Draft, library: Library, how: Packing) -> None:
        self.values, self._templates = Values(draft, how.ranks), library.templates
        self.layers: list[tuple[int, ...]] = []
        self.products: Counter[str] = Counter()
        self._draft, self._how, self._chunks = draft, how, 0

    def add(self, line: Line, demand: Demand | PackedCall | None) -> None:
        if isinstance(demand, PackedCall):
            return self._layer(line, demand)
        kind = demand and demand.rule.kind
        handlers = {"move": self._move, "loss": self._loss, "product": self._product}
        if demand and kind != "dense" and handlers.get(str(kind), self._compute)(line, demand):
            return None
        values, operands = self.values, refs_in(line[1:3])
        for ref in operands:
            values.make_whole(ref)
        self._add_whole(line)
        if any(map(values.is_partial, operands)) and not (demand and demand.live.all()):
            values.holes.update(Ref("value", key) for key in line.results)

    def _add_whole(self, line: Line) -> None:
        """Under CP, a backward that is not autograd's own must see the true gradient."""
        values, ranks = self.values, self._how.ranks
        template = self._templates.get(line.op) if ranks > 1 else None
        if template is None or not (template.has_custom_backward or template.opaque_calls):
            return values.lines.append(line)
        results = [Ref("value", key) for key in line.results]
        inner = [values.new() if self._trains(ref) else ref for ref in results]
        values.lines.append(line._replace(results=tuple(ref.key for ref in inner)))
        for made, result in zip(inner, results, strict=True):
            if made != result:
                values.call(WITH_MEAN_GRADIENT, made, ranks, result=result)

    def _layer(self, line: Line, call: PackedCall) -> None:
        values, (refs, fixed, sizes) = self.values, line.args
        read, given = call.template.joint(call.template.trains).inputs, []
        for place, ref in enumerate(refs):
            if place in call.proof.inputs:
                ref = values.take(ref, *call.input_rows(place, self._draft.meta(ref).shape))
            elif call.extras and place not in read and not self._trains(ref):
                ref = call.extras[0]  # the mask is not to be sent or uploaded
            else:
                values.make_whole(ref)
            given.append(ref)
        results = [values.new() for _ in line.results]
        keys, args = tuple(ref.key for ref in results), (given, fixed, call.sizes, call.extras)
        values.lines.append(Line(call.template.digest, args, {}, keys, line.context))
        self.layers.append(tuple(sizes))
        for key, result, shape in zip(line.results, results, call.shapes, strict=True):
            packed = Packed((result,), shape, call.results, len(call.needed))
            values.define(Ref("value", key), packed)

    def _trains(self, ref: Ref) -> bool:
        return ref.kind != "input" and trains(self._draft.tensor(ref))

    def _move(self, line: Line, demand: Demand) -> bool:
        """Renumbers the rows of a packed operand, which stay where they are."""
        result, base = Ref("value", line.results[0]), line.args[0]
        packed = self.values.packed.get(base)
        if packed is None or self._trains(result) != self._trains(base):
            return False
        if demand.rule.reads[0].rows is None:
            self.values.define(result, packed)
            return True
        width = self._draft.meta(base).numel() // packed.length
        rule = rule_of(self._draft, line, max(self._draft.meta(result).numel() // width, 1))
        if rule is None or rule.kind != "move" or rule.reads[0].length != packed.length:
            return False
        rows = rule.reads[0].rows
        assert rows is not None
        places = positions(rows, packed.length)
        if np.count_nonzero(places != FILLER) < len(rows):  # it repeats rows
            return False
        moved = packed._replace(ids=through(packed.ids, places), length=rule.length)
        self.values.define(result, moved)
        return True

    def _compute(self, line: Line, demand: Demand) -> bool:
        """Runs on the rows of a packed operand. Otherwise it gathers only to stay out of holes."""
        values, rule = self.values, demand.rule
        partial = [read.ref for read in rule.reads if values.is_partial(read.ref)]
        first = values.packed.get(partial[0]) if partial else None
        if first and is_divided(first.ids) and _draws(line):
            first = None  # the ranks share their seeds here, so they would draw the same mask
        if first and (own := rule_of(self._draft, line, first.length)) and own.kind == rule.kind:
            reads = [read for read in own.reads if values.is_partial(read.ref)]
            if (
                own.length == first.length
                and reads
                and all(self._has(read, first) for read in reads)
            ):
                self._run(line, own, first.ids, len(first.chunks), first.first_chunk)
                return True
        if not partial or demand.live.all():
            return False
        self._run(line, rule, filled([np.flatnonzero(demand.live)], self._how.multiple), 1, 0)
        return True

    def _has(self, read: Read, like: Packed) -> bool:
        packed = self.values.packed.get(read.ref)
        is_direct = packed is not None and read.rows is None and packed.length == like.length
        return is_direct and np.array_equal(packed.ids, like.ids)  # type: ignore[union-attr]

    def _product(self, line: Line, demand: Demand) -> bool:
        draft, rule, ids = self._draft, demand.rule, np.flatnonzero(demand.live)
        inputs, outputs = (
            rule.reads[0].features[-1],
            draft.meta(Ref("value", line.results[0])).shape[-1],
        )
        is_head = demand.is_reduced and is_wide(inputs, outputs)
        dealt = self._dealt(ids, rule)
        chunks = head_chunks(max(map(len, dealt)), self._how.chunk_rows) if is_head else 1
        if chunks == len(dealt) == 1 and len(ids) == rule.length:
            return self._compute(line, demand)
        passes = 1 + line.context.has_gradient * sum(map(self._trains, line.args[:2]))
        self.products[line.context.module] += (
            2 * passes * inputs * outputs * (rule.length - len(ids))
        )
        ids = filled(dealt, chunks if chunks > 1 else self._how.multiple)
        self._run(line, rule, ids, chunks, -1 - self._chunks)
        self._chunks += chunks
        return True

    def _dealt(self, ids: Array, rule: Rule) -> list[Array]:
        """Deals a product's rows to the CP ranks: each to the one that has it, or else evenly."""
        ranks, packed = self._how.ranks, self.values.packed.get(rule.reads[0].ref)
        if packed is not None and is_divided(packed.ids):
            places = positions(packed.ids, packed.length)[ids * packed.length // rule.length]
            owners = places // packed.ids.shape[1] % ranks
            return [ids[owners == rank] for rank in range(ranks)]
        is_worthwhile = rule.reads[0].ref.kind == "value" and len(ids) >= _LEAST_DEALT * ranks
        return np.array_split(ids, ranks if is_worthwhile else 1)

    def _run(self, line: Line, rule: Rule, ids: Array, chunks: int, first_chunk: int) -> None:
        values, result = self.values, Ref("value", line.results[0])
        taken = {
            ref: values.take_chunks(ref, through(ids, rows), count, features, chunks)
            for ref, count, rows, features in rule.reads
        }
        made = self._in_chunks(line, rule, taken, chunks, first_chunk)
        # No shape is equal to this one, so the first reader reshapes it.
        values.define(result, Packed(made, [0], ids, rule.length, first_chunk))

    def _in_chunks(
        self, line: Line, rule: Rule, taken: dict[Ref, list[Ref]], chunks: int, first_chunk: int
    ) -> tuple[Ref, ...]:
        for ref in set(refs_in([rule.args, line.kwargs])) - taken.keys():
            self.values.make_whole(ref)
        results = tuple(self.values.new() for _ in range(chunks))
        for at, result in enumerate(results):
            args = map_refs(list(rule.args), lambda x, at=at: taken[x][at] if x in taken else x)  # type: ignore[misc]
            context = line.context._replace(checkpoint=first_chunk - at)
            context = context if chunks > 1 else line.context
            self.values.lines.append(Line(line.op, args, line.kwargs, (result.key,), context))
        return results

    def _loss(self, line: Line, demand: Demand) -> bool:
        values, rule, result = self.values, demand.rule, Ref("value", line.results[0])
        (logits, count, counted, features), labels = rule.reads[0], rule.args[1]
        packed = values.packed.get(logits)
        if not values.is_partial(logits):
            return False
        assert counted is not None
        if packed is None or packed.length != count:
            ids = np.flatnonzero(never_empty(demand.live & (counted != FILLER)))
            packed = Packed((logits,), (), filled([ids], self._how.multiple), count)
        ids, chunks = packed.ids, len(packed.chunks)
        given = self._draft.meta(labels).numpy().ravel()
        own = np.split(np.where(ids == FILLER, rule.args[_IGNORED], given[ids]), chunks, -1)
        taken = {
            logits: values.take_chunks(logits, ids, count, features, chunks),
            labels: [values.input(chunk, labels) for chunk in own],
        }
        losses = self._in_chunks(line, rule, taken, chunks, packed.first_chunk)
        if rule.args[_REDUCTION] == SUM:
            sums = values.call(aten.stack.default, list(losses))
            sums = values.of_all_ranks(sums, [-1]) if is_divided(ids) else sums
            values.call(aten.sum.default, sums, result=result)
            return True
        # A row that was not computed takes the zero after the last one that was.
        joined = values.call(aten.cat.default, list(losses)) if chunks > 1 else losses[0]
        joined = values.of_all_ranks(joined, [-1]) if is_divided(ids) else joined
        joined = values.call(aten.constant_pad_nd.default, joined, [0, 1])
        index = values.input(positions(ids, count) % (ids.size + 1))
        spread, sizes = (
            values.call(aten.index_select.default, joined, 0, index),
            self._draft.meta(result).shape,
        )
        values.call(aten.reshape.default, spread, list(sizes), result=result)
        values.holes.update(() if demand.live.all() else [result])
        return True
