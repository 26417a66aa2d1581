"""Rewrites the loss's last lines, so that its average over microbatches is one batch's loss.

Wherever the loss is linear in a sum over samples, that sum is multiplied by the number of
microbatches, and each count on the way becomes the whole step's. Any other term stays as it is.
"""

from typing import Any, NamedTuple

import torch

from optimus_fx.capture.loss.counts import Counts
from optimus_fx.capture.loss.doubling import SampleAnalysis
from optimus_fx.capture.loss.draft import DIVISIONS, LAYER, PRODUCTS, SCALINGS, Draft, name_of
from optimus_fx.capture.record import Line, Pooling, Ref, Use, map_refs, refs_in
from optimus_fx.ir.graphs import aten
from optimus_fx.torch_private import named_arguments

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss function's reductions
_SUMS = PRODUCTS | {"sum", "nansum"}
_NORMS = {"norm", "linalg_vector_norm", "linalg_norm", "dist"}
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
_BILINEAR = SCALINGS | PRODUCTS - {"einsum", "tensordot"}
_LINEAR = _JOINS | {
    *("add", "sub", "subtract", "rsub", "neg", "lerp", "sum", "nansum", "mean", "cumsum", "trace"),
    *("where", "masked_fill", "nan_to_num", "clone", "to", "_to_copy", "type_as", "contiguous"),
    *("index", "index_select", "gather", "flip", "repeat"),
}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_UNCLEAR = (
    "The loss is built in a way that cannot be pooled over microbatches: {}. Divide one sum by one "
    "number such as mask.sum(), or pass one microbatch to one replica."
)
_LEARNT_COUNT = (
    "The loss divides a sum by a count that depends on weights or random numbers, which cannot be "
    "pooled over microbatches. Choose the labels in the collator."
)
_HIDDEN_MEAN = (
    "The loss takes a mean inside an autograd.Function, a layer or an opaque module, so its count "
    "cannot be pooled over microbatches. Have that return the sum, and divide by the count outside."
)


class _Term(NamedTuple):
    """A rewritten value, and the kinds of terms that it adds up."""

    value: Any
    is_pooled: bool = False
    has_bare_sum: bool = False  # a sum that no count divides
    has_others: bool = False  # terms that follow the batch, but are not sums over samples


def is_plain(draft: Draft) -> bool:
    """Whether the loss is one mean cross-entropy of a linear head, which needs no doubled pass."""

    def behind_casts(ref: Any) -> Line | None:
        while (line := draft.maker(ref)) and name_of(line) in ("to", "reshape"):
            ref = line.args[0]
        return line

    division = behind_casts(draft.loss)
    if not division or name_of(division) != "div":
        return False
    total = behind_casts(division.args[0])
    losses = behind_casts(total.args[0]) if total and name_of(total) == "sum" else None
    if not losses or name_of(losses) != "cross_entropy_loss":
        return False
    lines = list(filter(None, map(draft.maker, draft.ancestors(losses.args[0], draft.is_head))))
    heads = [name_of(line) for line in lines if draft.is_head(line)]
    is_counted = draft.provenance(division.args[1]).role == "count"
    return is_counted and heads == ["linear"] and draft.meta(losses.args[1]).numel() > 1


class Terms:
    """The pooled loss and metrics. Without an `analysis`, plain numbers are taken for constants.
    A metric that cannot be pooled is an obstacle if it `is_wanted`, and is otherwise left out."""

    def __init__(self, draft: Draft, analysis: SampleAnalysis | None, is_wanted: bool) -> None:
        self._draft, self._analysis, self._has_analysis = (
            draft,
            analysis or SampleAnalysis(),
            analysis is not None,
        )
        self._counts = counts = Counts(draft, self._analysis)
        self._obstacle: str | None = None
        self._terms: dict[tuple[Ref, bool], _Term] = {}
        self.outputs = draft.outputs
        if draft.outputs.named is not None:
            loss = _Term(draft.loss)  # a prediction is its microbatch's alone
        elif draft.outputs.metrics:
            loss = self._with_metrics(is_wanted)
        else:
            loss = self._scalar(draft.loss)
        may_cut = analysis is not None and analysis.keeps_samples_apart and not draft.has_branched
        may_cut &= not loss.has_others and not self._obstacle
        self.lines, self.loss = [*draft.lines, *counts.lines], loss.value
        self.pooling = Pooling(tuple(counts.inputs), self._obstacle, may_cut)

    def _scalar(self, ref: Ref) -> _Term:
        self._obstacle, self._counts.has_unknown, self._terms = None, False, {}
        term = self._pool(ref, False)
        if self._counts.has_unknown:
            self._refuse("it computes with a number that follows the samples, but is no count")
        return term

    def _with_metrics(self, is_wanted: bool) -> _Term:
        stack = self._draft.maker(self._draft.loss)
        assert stack is not None
        loss, *metrics = stack.args[0]
        terms, obstacle, names, unpooled = [self._scalar(loss)], self._obstacle, [], []
        for name, ref in zip(self.outputs.metrics, metrics, strict=True):
            self._counts.metric = name
            term = self._scalar(ref)
            cause = self._obstacle and self._obstacle.replace("The loss", f"The metric {name!r}")
            if cause and not is_wanted:
                unpooled.append((name, cause))
                continue
            obstacle = obstacle or (cause and f"{cause} Or return sum and count as two metrics.")
            terms.append(term)
            names.append(name)
        self._obstacle = obstacle
        averaged = (name for name, term in zip(names, terms[1:], strict=True) if not term.is_pooled)
        self.outputs = self.outputs._replace(
            metrics=tuple(names), averaged=frozenset(averaged), unpooled=tuple(unpooled)
        )
        joined = self._counts.add(aten.stack.default, [[x.value for x in terms]], self._draft.loss)
        return _Term(joined, has_others=any(term.has_others for term in terms))

    def _refuse(self, cause: str) -> None:
        self._obstacle = _UNCLEAR.format(cause)

    def _is_sampled(self, ref: Any) -> bool:
        draft = self._draft
        if (line := draft.maker(ref)) is None:
            return False
        if (known := self._analysis.is_sampled.get(draft.places[ref])) is not None:
            return known
        if draft.meta(ref).numel() == 1 or not draft.follows_batch(ref):
            return False
        return draft.is_head(line) or any(map(self._is_sampled, draft.sources(ref)))

    def _pool(self, ref: Any, is_divided: bool) -> _Term:
        """Rewrites the value `ref`. `is_divided` means that a count divides it later."""
        draft = self._draft
        if type(ref) is not Ref:
            return _Term(ref)
        if (ref, is_divided) not in self._terms:
            if self._counts.is_poolable(ref) and ref in draft.places:
                term: _Term | None = _Term(self._counts.totalled(ref, ref))
            else:
                term = self._rewritten(ref, is_divided) if draft.maker(ref) else None
            self._terms[ref, is_divided] = term or _Term(ref, has_others=draft.follows_batch(ref))
        return self._terms[ref, is_divided]

    def _rewritten(self, ref: Ref, is_divided: bool) -> _Term | None:
        draft, analysis, place = self._draft, self._analysis, self._draft.places[ref]
        line = draft.lines[place[0]]
        name, takes_samples = name_of(line), any(map(self._is_sampled, refs_in(line.args)))
        if place in analysis.mixed and takes_samples:
            return None
        if place[0] in analysis.loops or self._is_sampled(ref):  # or one sample's loss, not reduced
            return self._weighted(ref, self._counts.totalled(ref, ref), None)
        if place[0] in analysis.partial_loops:
            self._refuse("a loop over the samples adds to other terms")
        if draft.tensor(ref).memory.is_written:
            self._refuse("its terms are written into a tensor in place")
        if name == LAYER:
            return self._hidden(ref, line, is_divided)
        if takes_samples or self._is_squared_norm(line):
            return self._reduced(ref, line)
        if name in _BILINEAR and "rounding_mode" not in line.kwargs:
            return self._scaled(ref, line, is_divided)
        if name not in _LINEAR and not line.op.is_view:
            return None
        terms: list[_Term] = []

        def pool(arg: Ref) -> Any:
            if draft.meta(arg).dtype == torch.bool:  # a guard, such as for having no labels
                return arg
            terms.append(self._pool(arg, is_divided))
            return terms[-1].value

        args = self._counts.arguments(ref, ref, pool)
        flags = [any(term[at] for term in terms) for at in (1, 2, 3)]
        return _Term(self._counts.copy(ref, args), *flags)

    def _hidden(self, ref: Ref, line: Line, is_divided: bool) -> _Term | None:
        """Pools a template's result as a sum over samples, if a count divides it."""
        given = line.args[0]
        if is_divided and any(map(self._is_sampled, given)):
            return self._weighted(ref, ref, None)
        if any(self._draft.provenance(arg).carries for arg in given):
            self._obstacle = _HIDDEN_MEAN
        return None

    def _is_squared_norm(self, line: Line) -> bool:
        is_square = name_of(line) == "square" or (name_of(line) == "pow" and line.args[1] == 2)
        norm = self._draft.maker(line.args[0]) if is_square else None
        return norm is not None and _order(norm) == 2 and self._is_sampled(norm.args[0])

    def _reduced(self, ref: Ref, line: Line) -> _Term | None:
        draft, counts, name = self._draft, self._counts, name_of(line)
        given = named_arguments(line.op, line.args, line.kwargs)
        if name in _SUMS or given.get("reduction") == _SUM or _order(line) == 1:
            count = None
        elif name == "mean":
            count = draft.meta(line.args[0]).numel() // max(draft.meta(ref).numel(), 1)
        elif given.get("reduction") == _MEAN:
            metas = map_refs(given | {"reduction": 0}, lambda arg: draft.meta(arg).to("meta"))
            count = line.op(*metas.values()).numel()
        elif self._is_squared_norm(line):
            return self._weighted(ref, ref, None)
        else:
            if name == "nanmean":
                self._refuse("only the device knows the count of a nanmean")
            return None
        if count == 0:  # the mean of nothing would be NaN
            op, args = _as_sum(line, given)
            return self._weighted(ref, counts.add(op, args, ref), 0)
        args = counts.arguments(ref, ref, lambda arg: counts.totalled(arg, ref))
        return self._weighted(ref, counts.copy(ref, args), count)

    def _weighted(self, ref: Ref, total: Ref, count: int | None) -> _Term:
        """Scales `total`, which replaces `ref`, as a sum or else a mean of `count` elements."""
        use: Use = "sum" if count is None else "mean"
        weight = self._counts.pooled(use, count or 0, ref, self._draft.meta(ref).dtype)
        product = self._counts.add(aten.mul.Tensor, [total, weight], ref)
        return _Term(self._counts.narrowed(product, ref), True, count is None and total == ref)

    def _scaled(self, ref: Ref, line: Line, is_divided: bool) -> _Term | None:
        """Pools a product or quotient of one term and a poolable factor."""
        counts, is_division = self._counts, name_of(line) in DIVISIONS
        place = next(filter(lambda at: counts.is_poolable(line.args[at]), (1, 0)), None)
        if place is None or (is_division and place == 0):
            if is_division and place is None:
                self._check_divisor(*line.args[:2])
            return None
        factor, operand = line.args[place], line.args[1 - place]
        before = len(counts.inputs)
        args = counts.arguments(ref, ref, lambda x: x if x == operand else counts.totalled(x, ref))
        is_count = len(counts.inputs) > before
        is_given = is_division and not is_count and self._is_given(factor)
        term = self._pool(operand, is_divided or is_count or is_given)
        if not term.is_pooled:
            return None
        if is_given and term.has_bare_sum:
            value = self._draft.on_host(factor).item() if type(factor) is Ref else factor
            args[place] = counts.pooled("given", value, ref, self._draft.meta(ref).dtype)
        if is_count and term.has_others:
            self._refuse("one count divides both a sum over samples and another kind of term")
        if is_count and not term.has_bare_sum and self._draft.has_branched:
            self._refuse("a count scales a mean inside a branch, which some microbatches may skip")
        is_bare = term.has_bare_sum and not (is_count or is_given)
        may_hide_count = not self._has_analysis or any(self._draft.recorder.counts_read)
        if is_bare and is_division and type(factor) is not Ref and may_hide_count:
            self._refuse(f"it divides a sum by {factor}, which may or may not be a count")
        args[1 - place] = term.value
        return term._replace(value=counts.copy(ref, args), has_bare_sum=is_bare)

    def _check_divisor(self, term: Ref, divisor: Ref) -> None:
        """Refuses to pool a ratio of two sums if the divisor counts something."""
        draft = self._draft
        lines = filter(None, map(draft.maker, draft.ancestors(divisor, draft.is_head)))
        if draft.is_known_on_host(divisor):
            cause = _UNCLEAR.format("it divides a sum by a tensor that is no single count")
        elif not draft.tensor(divisor).trains and any(name_of(x) in _COMPARISONS for x in lines):
            cause = _LEARNT_COUNT
        else:
            return
        self._obstacle = cause if self._pool(term, False).is_pooled else self._obstacle

    def _is_given(self, factor: Any) -> bool:
        if type(factor) is not Ref:
            return factor in self._draft.numbers.values()
        roles = (self._draft.provenance(ref).role for ref in self._draft.ancestors(factor))
        return "given" in roles and self._draft.is_known_on_host(factor)


def _order(line: Line) -> Any:
    """Returns the order of a norm, or None for any other line."""
    if name_of(line) not in _NORMS:
        return None
    given = named_arguments(line.op, line.args, line.kwargs)
    order = given.get("ord", given.get("p"))
    return 2 if order is None else order


def _as_sum(line: Line, given: dict[str, Any]) -> tuple[Any, list[Any]]:
    if name_of(line) == "mean":
        return aten.sum.dim_IntList, [given["self"], given.get("dim"), given.get("keepdim", False)]
    return line.op, list((given | {"reduction": _SUM}).values())
