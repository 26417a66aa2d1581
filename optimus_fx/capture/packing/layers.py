"""Decides on which rows a layer runs, given the rows of its results that are read."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from optimus_fx.capture.decisions import Library, NeedsTracing
from optimus_fx.capture.loss.draft import Draft
from optimus_fx.capture.packing.rows import Array, as_index, filled, positions, regridded, through
from optimus_fx.capture.packing.templates import Variant, packed_template
from optimus_fx.capture.packing.tokenwise import KeepsTokens, Proof, prove
from optimus_fx.capture.packing.visibility import Visibility, compute_mask, visibility_of
from optimus_fx.capture.ranged import CAUSAL, FULL, Window, cut_windows
from optimus_fx.capture.record import Line, Provenance, Ref, Varying
from optimus_fx.capture.template import Template
from optimus_fx.ir.graphs import named, result, shape
from optimus_fx.ir.sizes import index_of

# Below this share of dead rows, or of rows that are only keys, gathers cost more than they save.
WORTH_PACKING = 1 / 8


@dataclass(eq=False)
class PackedCall:
    """A layer's call on the rows `ids`, which are those `needed`, and gives those of `results`."""

    template: Template
    proof: Proof
    needed: Array
    ids: Array
    results: Array
    sizes: list[int]
    extras: list[Ref]  # the inputs after the layer's own
    shapes: list[list[int]]  # of its results, with -1 for their rows
    _inputs: dict[object, Any] = field(default_factory=dict)

    def input_rows(self, place: int, sizes: Any) -> tuple[Array, int, list[int]]:
        """For an input of these `sizes`, returns the ids that the call takes, the number of rows
        that they are of, and the shape that they are to have."""
        if (place, sizes) not in self._inputs:
            self._inputs[place, sizes] = self._input_rows(place, sizes)
        return self._inputs[place, sizes]

    def _input_rows(self, place: int, sizes: Any) -> tuple[Array, int, list[int]]:
        samples, tokens = self.proof.inputs[place]
        leading = list(sizes[: tokens + 1])
        count, packed = math.prod(leading), [*leading[:-1], -1, *sizes[tokens + 1 :]]
        if samples is not None:
            packed[samples] = 1
        own = leading[-1] * (1 if samples is None else leading[samples])
        if count == own == len(self.needed):
            return self.ids, count, packed
        numbers = np.arange(count).reshape(leading)
        numbers = numbers if samples is None else np.moveaxis(numbers, samples, -2)
        # A table that all samples share has the same rows for each.
        by_row = np.tile(numbers.reshape(-1, own), len(self.needed) // own)
        return np.concatenate([through(self.ids, rows) for rows in by_row]), count, packed


class Layers:
    """Plans the layer calls of one host pass. Most repeat an earlier one's plan."""

    def __init__(self, draft: Draft, library: Library, multiple: int, may_trace: bool) -> None:
        self._draft, self._library = draft, library
        self._multiple, self._may_trace = multiple, may_trace
        self._visibilities: dict[object, Visibility] = {}
        self._plans: dict[object, PackedCall | None] = {}
        self._orders: dict[bytes, Array] = {}

    def plan(self, line: Line, live: Array) -> PackedCall | None:
        """Returns None if packing would not pay, and raises `KeepsTokens` if it is not proven."""
        template, (refs, fixed, sizes) = self._library.templates[line.op], line.args
        proof = prove(template)
        inputs = *refs, *fixed
        if any(place >= len(refs) for place in proof.inputs):
            raise KeepsTokens("it reads tokens that are not among its arguments")
        key = line.op, *sizes, *(inputs[place] for place in proof.mask_inputs), live.tobytes()
        if key not in self._plans:
            self._plans[key] = self._plan(template, proof, line, live)
        return self._plans[key]

    def _plan(self, template: Template, proof: Proof, line: Line, live: Array) -> PackedCall | None:
        sizes = list(line.args[2])
        samples = 1 if proof.samples is None else sizes[index_of(proof.samples)]
        tokens = sizes[index_of(proof.tokens)]
        live = needed = regridded(live, samples * tokens)
        is_worthwhile, seen = False, None
        if proof.attention is not None:
            seen = self._visibility(template, proof, line, samples, tokens)
            needed = seen.needed_for(live)
            is_worthwhile = seen.is_dense or not (seen.is_key | needed).all()
        is_worthwhile |= needed.mean() <= 1 - WORTH_PACKING
        needed = needed if is_worthwhile else np.ones_like(live)
        selects = seen is not None and live.sum() <= (1 - WORTH_PACKING) * needed.sum()
        if selects:
            try:
                return self._call(template, proof, sizes, needed, live, seen)
            except KeepsTokens:
                pass  # it can still skip the rows that nothing sees
        return self._call(template, proof, sizes, needed, None, seen) if is_worthwhile else None

    def _visibility(
        self, template: Template, proof: Proof, line: Line, samples: int, tokens: int
    ) -> Visibility:
        assert proof.attention is not None
        draft, (refs, fixed, sizes) = self._draft, line.args

        def given(place: int) -> torch.Tensor:
            if not draft.is_known_on_host(ref := (*refs, *fixed)[place]):
                raise KeepsTokens("only the device knows its attention's mask")
            return draft.on_host(ref)

        key = line.op, *sizes, *((*refs, *fixed)[place] for place in proof.mask_inputs)
        if key not in self._visibilities:
            mask: Any = proof.mask and compute_mask(
                proof.mask, tuple(sizes), given, template.constants
            )
            is_causal = named(proof.attention)["is_causal"]
            self._visibilities[key] = visibility_of(mask, is_causal, samples, tokens)
        return self._visibilities[key]

    def _call(
        self,
        template: Template,
        proof: Proof,
        sizes: list[int],
        needed: Array,
        selected: Array | None,
        seen: Visibility | None,
    ) -> PackedCall:
        is_key = needed if seen is None else needed & seen.is_key
        # The keys come first, so that a range of them has no other row in it.
        order = np.concatenate([np.flatnonzero(is_key), np.flatnonzero(needed & ~is_key)])
        ids = results = self._shared(filled(order, self._multiple))
        variant, extras, more = Variant(False, False, False), [], []
        if selected is not None:
            order = np.flatnonzero(selected)
            results = filled(order, self._multiple)
        if seen is not None:
            ranks = np.append(0, is_key.cumsum())
            ranges = np.zeros((2, len(results)), np.int64)
            ranges[:, : len(order)] = ranks[seen.first[order]], ranks[seen.end[order]]
            windows = cut_windows(*ranges)
            variant = Variant(True, False, selected is not None)
            variant = variant if variant.selects else _plain(windows, len(order)) or variant
            extras = [np.array(windows or [Window(0, 0, 0, 0, FULL)]).ravel(), ranges]
            if not variant.is_ranged:
                extras = [np.unique([0, *(x.end_query for x in windows), len(ids)])]
            if variant.selects:
                extras.append(as_index(through(results, positions(ids, len(needed)))))
            scores = max(sum(window.scores for window in windows), 2)
            more = [len(extras[0]), len(results) * variant.selects, scores * variant.is_ranged]
        packed = packed_template(template, variant, len(sizes))
        if packed.digest not in self._library.templates:
            if not self._may_trace:
                raise NeedsTracing
            self._library.add(packed)
        own = [size if index in packed.sizes_read else 0 for index, size in enumerate(sizes)]
        own[index_of(proof.tokens)], more = Varying(len(ids)), list(map(Varying, more))
        refs = [
            self._draft.recorder.input(torch.from_numpy(x), Provenance(is_packed=True)).ref
            for x in extras
        ]
        dim = [shape(x).index(proof.tokens) for x in result(template.graph)[0]]
        shapes = [[*x(own + more)] for x in packed.shapes]
        shapes = [[*x[:at], -1, *x[at + 1 :]] for x, at in zip(shapes, dim, strict=True)]
        return PackedCall(packed, proof, needed, ids, results, own + more, refs, shapes)

    def _shared(self, ids: Array) -> Array:
        """Equal ids become one object, by which the gathers of a stack's layers are shared."""
        return self._orders.setdefault(ids.tobytes(), ids)


def _plain(windows: list[Window], rows: int) -> Variant | None:
    """Returns the variant of varlen attention, if every row attends within a window of its own."""
    kinds = {window.kind for window in windows if window.end_key - window.first_key > 1}
    is_square = all(window[:2] == window[2:4] for window in windows)
    is_whole = sum(window.end_query - window.first_query for window in windows) == rows
    is_plain = is_square and is_whole and kinds in ({FULL}, {CAUSAL})
    return Variant(False, kinds == {CAUSAL}, False) if is_plain else None
