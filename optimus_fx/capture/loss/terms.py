"""Rewrites the loss's last lines, so that its average over microbatches is one batch's loss.

Wherever the loss is linear in a sum over samples, that sum is multiplied by the number of
microbatches, and each count on the way becomes the whole step's. Any other term stays as it is.
"""

from collections import Counter
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.loss.doubling import Facts
from optimus_fx.capture.loss.draft import (
    ARITHMETIC,
    DIVISIONS,
    HEADS,
    LAYER,
    PRODUCTS,
    SCALINGS,
    Draft,
    mapped,
    name_of,
)
from optimus_fx.capture.record import Count, Line, Name, Pooling, Ref, Use, refs_in
from optimus_fx.graphs import aten
from optimus_fx.torch_private import named_arguments

_MEAN, _SUM = 1, 2  # ATen's numbers for a loss function's reductions
_SUMS = PRODUCTS | {"sum", "nansum"}
_LINEAR = {
    *("add", "sub", "rsub", "neg", "sum", "mean", "cat", "stack", "where", "nan_to_num", "clone"),
    *("to", "_to_copy", "type_as", "reshape", "flatten", "squeeze", "unsqueeze", "expand"),
    *("contiguous", "alias", "detach", "select", "slice", "masked_fill", "transpose", "permute"),
}
_COMPARISONS = {"gt", "ge", "lt", "le", "eq", "ne"}
_ENTROPIES = {"cross_entropy_loss", "nll_loss_nd", "log_softmax", "logsumexp"}
_REMEDY = "Divide a sum by a tensor such as mask.sum(), or pass one microbatch to one replica."
_UNCLEAR = f"The loss is built in a way that cannot be pooled over microbatches: {{}}. {_REMEDY}"
_LEARNT_COUNT = (
    "The loss divides a sum by a number that is no count of the batch, as it depends on weights or "
    "random numbers, and so cannot be pooled over microbatches. Choose the labels in the collator."
)
_HIDDEN_MEAN = (
    "The loss takes a mean inside an autograd.Function, a layer or an opaque module, so its count "
    "cannot be pooled over microbatches. Have that return the sum, and divide by the count outside."
)


class _Part(NamedTuple):
    """A value as rewritten, and what kinds of terms it adds up."""

    item: Any
    is_pooled: bool = False
    has_bare_sum: bool = False  # one that nothing divides
    has_others: bool = False  # that follow the batch, but are no sums over its samples


class Terms:
    """Without `facts`, it takes plain numbers for constants, and says if that `is_in_doubt`."""

    def __init__(self, draft: Draft, facts: Facts | None) -> None:
        self.is_in_doubt = False
        self._draft, self._facts = draft, facts or Facts()
        self._added: list[Line] = []
        self._counts: list[Count] = []
        self._ordinals: Counter[object] = Counter()
        self._obstacle: str | None = None
        self._parts: dict[tuple[Ref, bool], _Part] = {}
        self._has_numbers = False
        loss = self._pool(draft.loss, False)
        self.is_in_doubt |= self._has_numbers or loss.has_bare_sum or loss.has_others
        if facts is None and self._has_numbers and loss.has_bare_sum:
            self._refuse("a plain number may be a count, and the microbatch cannot be doubled")
        may_cut = facts is not None and facts.keeps_samples_apart and not loss.has_others
        self.lines, self.loss = [*draft.lines, *self._added], loss.item
        self.pooling = Pooling(tuple(self._counts), self._obstacle, may_cut and not self._obstacle)

    def _refuse(self, cause: str) -> None:
        self._obstacle = _UNCLEAR.format(cause)

    def _is_sampled(self, ref: Any) -> bool:
        draft = self._draft
        if (line := draft.maker(ref)) is None:
            return False
        if (known := self._facts.is_sampled.get(draft.places[ref])) is not None:
            return known
        is_joined = name_of(line) in ("stack", "cat") and not self._is_sampled(line.args[0][0])
        return draft.meta(ref).numel() != 1 and not is_joined and draft.follows_batch(ref)

    def _pool(self, ref: Any, is_divided: bool) -> _Part:
        if self._draft.maker(ref) is None:
            return _Part(ref, has_others=bool(self._draft.provenance(ref).fields))
        if (ref, is_divided) not in self._parts:
            part = self._rewritten(ref, is_divided)
            self._parts[ref, is_divided] = part or _Part(
                ref, has_others=self._draft.follows_batch(ref)
            )
        return self._parts[ref, is_divided]

    def _rewritten(self, ref: Ref, is_divided: bool) -> _Part | None:
        draft, facts, place = self._draft, self._facts, self._draft.places[ref]
        line = draft.lines[place[0]]
        name = name_of(line)
        if place in facts.mixed and any(map(self._is_sampled, refs_in(line.args))):
            return None
        if place[0] in facts.loops:
            return self._weighted(ref, ref, None)
        if name in ("add", "sub") and (place[0], 0) in facts.growths:
            self._refuse("a loop over the samples adds to other terms")
        if draft.tensor(ref).memory.is_written and not self._is_sampled(ref):
            self._refuse("its terms are written into a tensor in place")
        if name == LAYER:
            return self._hidden(ref, line, is_divided)
        if self._is_sampled(ref):  # a single sample's loss, which no operator has reduced
            return self._weighted(ref, ref, None)
        if any(map(self._is_sampled, refs_in(line.args))):
            return self._reduced(ref, line)
        if name in SCALINGS and "rounding_mode" not in line.kwargs:
            return self._scaled(ref, line, is_divided)
        if name not in _LINEAR:
            return None
        parts: list[_Part] = []

        def pool(item: Ref) -> Any:
            if not draft.meta(item).is_floating_point():  # a guard, as against having no labels
                return item
            parts.append(self._pool(item, is_divided))
            return parts[-1].item

        args = mapped(line.args, pool)
        flags = [any(part[at] for part in parts) for at in (1, 2, 3)]
        return _Part(self._copy(line, ref, args) if flags[0] else ref, *flags)

    def _hidden(self, ref: Ref, line: Line, is_divided: bool) -> _Part | None:
        """What a template makes of labels is taken for a sum, if a count divides it."""
        draft, given = self._draft, line.args[0]
        if is_divided and any(map(self._is_sampled, given)):
            return self._weighted(ref, ref, None)
        if any(draft.provenance(own).carries for own in given):
            self._obstacle = _HIDDEN_MEAN
        return None

    def _reduced(self, ref: Ref, line: Line) -> _Part | None:
        draft, name = self._draft, name_of(line)
        given = named_arguments(line.op, line.args, line.kwargs)
        is_sum = name in _SUMS or given.get("reduction") == _SUM
        is_sum |= name in ("norm", "linalg_vector_norm") and given.get("ord", given.get("p")) == 1
        if not is_sum and name != "mean" and given.get("reduction") != _MEAN:
            return None
        count, before = None, len(self._counts)
        totalled = {own: self._totalled(own, ref, {}) for own in refs_in(line.args)}
        if name == "mean":
            count = draft.meta(line.args[0]).numel() // max(draft.meta(ref).numel(), 1)
        elif not is_sum:
            metas = mapped(given, lambda own: draft.meta(own).to("meta"))
            count = _each(line, metas).numel()
        line = _as_sum(line, given) if count == 0 else line
        self.is_in_doubt |= count is not None
        args = mapped(line.args, totalled.__getitem__)
        is_new = count == 0 or len(self._counts) > before
        part = self._weighted(self._copy(line, ref, args) if is_new else ref, ref, count)
        return part._replace(has_bare_sum=is_sum and not is_new)

    def _weighted(self, total: Ref, like: Ref, count: int | None) -> _Part:
        """With a `count`, the total is a mean of so many."""
        use: Use = "sum" if count is None else "mean"
        weight = self._pooled(use, count or 0, like, self._draft.meta(like).dtype)
        line = self._draft.lines[self._draft.places[like][0]]._replace(
            op=aten.mul.Tensor, kwargs={}
        )
        return _Part(
            self._copy(line._replace(results=(0,)), like, [total, weight]), True, not count
        )

    def _scaled(self, ref: Ref, line: Line, is_divided: bool) -> _Part | None:
        draft, at, is_division = self._draft, self._draft.places[ref][0], name_of(line) in DIVISIONS
        for place in (1,) if is_division else (1, 0):
            factor, term = line.args[place], line.args[1 - place]
            if draft.maker(term) is None or not self._is_poolable(factor):
                continue
            is_count = (at, place) in self._facts.growths or self._has_counts(factor)
            is_given = is_division and not is_count and self._is_given(factor)
            part = self._pool(term, is_divided or is_count or is_given)
            if not part.is_pooled:
                continue
            before, pooled = len(self._counts), self._argument(at, place, ref, {})
            is_count = len(self._counts) > before
            if is_given and part.has_bare_sum:
                value = factor if type(factor) is not Ref else draft.on_host(factor).item()
                pooled = self._pooled("given", value, ref, draft.meta(ref).dtype)
            if is_count and part.has_others:
                self._refuse("one count divides both a sum over samples and another kind of term")
            args = [pooled, part.item] if place == 0 else [part.item, pooled]
            is_bare = part.has_bare_sum and not (is_count or is_given)
            return part._replace(item=self._copy(line, ref, args), has_bare_sum=is_bare)
        is_stuck = is_division and self._is_learnt_count(line.args[1])
        if is_stuck and self._pool(line.args[0], False).is_pooled:
            self._obstacle = _LEARNT_COUNT
        return None

    def _is_learnt_count(self, divisor: Any) -> bool:
        """Whether it follows the batch in a way that cannot be pooled, and counts something."""
        if self._is_poolable(divisor):
            return False
        ancestors = self._draft.ancestors(divisor, lambda line: name_of(line) in HEADS)
        lines = filter(None, map(self._draft.maker, ancestors))
        if divisor.kind == "input" or not self._draft.meta(divisor).is_floating_point():
            return True
        return (
            any(name_of(line) in _COMPARISONS for line in lines)
            and not self._draft.tensor(divisor).trains
        )

    def _has_counts(self, factor: Any) -> bool:
        return type(factor) is Ref and any(map(self._is_raw_count, self._draft.ancestors(factor)))

    def _is_given(self, factor: Any) -> bool:
        if type(factor) is not Ref:
            return factor in self._draft.numbers.values()
        roles = (self._draft.provenance(own).role for own in self._draft.ancestors(factor))
        return "given" in roles and self._draft.is_known_on_host(factor)

    def _is_raw_count(self, ref: Ref) -> bool:
        draft, line = self._draft, self._draft.maker(ref)
        if line is None:
            return draft.provenance(ref).role == "count"
        is_sum = name_of(line) == "sum" and not draft.meta(ref).dim()
        return is_sum and draft.is_known_on_host(ref) and draft.follows_batch(ref)

    def _is_poolable(self, factor: Any) -> bool:
        """Whether it follows the batch only through counts, guards and the batch's own numbers."""
        draft = self._draft
        if type(factor) is not Ref or self._is_raw_count(factor):
            return True
        if (line := draft.maker(factor)) is not None:
            if name_of(line) in HEADS:
                return not draft.follows_batch(factor)
            return all(map(self._is_poolable, refs_in(line[1:3])))
        own, meta = draft.provenance(factor), draft.meta(factor)
        return not own.fields or own.role == "given" or (meta.dtype, meta.dim()) == (torch.bool, 0)

    def _totalled(self, ref: Ref, term: Ref, made: dict[Ref, Ref]) -> Ref:
        """Computed with the step's counts, as far back as the heads."""
        draft, line = self._draft, self._draft.maker(ref)
        if ref in made:
            return made[ref]
        made[ref] = ref
        if ref.kind in ("value", "input") and self._is_raw_count(ref):
            made[ref] = self._pooled(
                "count", draft.on_host(ref).item(), term, draft.meta(ref).dtype
            )
        elif line and name_of(line) not in HEADS and not draft.tensor(ref).memory.is_written:
            at = draft.places[ref][0]
            args = [self._argument(at, place, term, made) for place in range(len(line.args))]
            if args != list(line.args):
                made[ref] = self._copy(line, ref, args)
        return made[ref]

    def _argument(self, at: int, place: int, term: Ref, made: dict[Ref, Ref]) -> Any:
        draft, line = self._draft, self._draft.lines[at]
        item, growth = line.args[place], self._facts.growths.get((at, place))
        if name_of(line) in ARITHMETIC:
            is_input = type(item) is Ref and item.kind == "input"
            is_made_on_host = is_input and draft.meta(item).is_floating_point()
            is_made_on_host |= is_input and not draft.meta(item).dim()
            is_plain = is_made_on_host and draft.provenance(item).role != "count"
            self._has_numbers |= type(item) in (int, float) or is_plain
        if growth is None:
            return mapped(item, lambda own: self._totalled(own, term, made))
        if not growth.power or line.op is not getattr(line.op.overloadpacket, "Tensor", None):
            self._refuse("it computes with a number that follows the samples, but is no count")
            return item
        number = draft.meta(item).item() if type(item) is Ref else item
        dtype = draft.meta(Ref("value", line.results[0])).dtype
        if growth.power > 0:
            return self._pooled("count", number - growth.offset, term, dtype, growth.offset)
        return self._pooled("reciprocal", 1 / number, term, dtype)

    def _pooled(
        self, use: Use, value: float, term: Ref, dtype: torch.dtype, offset: float = 0.0
    ) -> Ref:
        """A number that the step gives the graph, once it has all microbatches' counts."""
        name = Name("", use, (), 0) if use == "sum" else self._name(term, use == "given")
        self._counts.append(Count(name, use, float(value), offset))
        given = Ref("pooled", len(self._counts) - 1)
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        return self._add(aten.to.dtype, [given, wide], term)

    def _name(self, term: Ref, is_given: bool) -> Name:
        """By which the same count is known on another path through the model."""
        draft = self._draft
        refs = list(draft.ancestors(term, lambda line: name_of(line) in HEADS))
        lines = list(filter(None, map(draft.maker, refs)))
        heads = [line for line in lines if name_of(line) in HEADS]
        self.is_in_doubt |= any(name_of(line) != "linear" for line in heads)
        is_entropy = any(name_of(line) in _ENTROPIES for line in lines)
        key = (
            min((line.context.module for line in heads), default=""),
            "given" if is_given else "entropy" if is_entropy else "other",
            tuple(sorted({field for own in refs for field in draft.provenance(own).fields})),
        )
        self._ordinals[key] += 1
        return Name(*key, self._ordinals[key])

    def _add(self, op: Any, args: Any, like: Ref) -> Ref:
        line = self._draft.lines[self._draft.places[like][0]]
        own = self._draft.recorder.result(self._draft.meta(like), False).ref
        self._added.append(Line(op, args, {}, (own.key,), line.context._replace(checkpoint=0)))
        return own

    def _copy(self, line: Line, like: Ref, args: Any) -> Ref:
        """The line again with other `args`. Its result keeps the type that `like` has."""
        draft, meta = self._draft, self._draft.meta(like)
        results = [draft.recorder.result(meta, False).ref for _ in line.results]
        keys, context = tuple(own.key for own in results), line.context._replace(checkpoint=0)
        self._added.append(line._replace(args=args, results=keys, context=context))
        own = results[draft.places[like][1] if len(results) > 1 else 0]
        return self._add(aten.to.dtype, [own, meta.dtype], like) if meta.itemsize < 4 else own


def _each(line: Line, given: dict[str, Any]) -> torch.Tensor:
    """A loss function's result with no reduction. CTC has no meta kernel."""
    if name_of(line) == "ctc_loss":
        return given["log_probs"][0, ..., 0]
    return line.op(*(given | {"reduction": 0}).values())


def _as_sum(line: Line, given: dict[str, Any]) -> Line:
    """For a mean of nothing, which would be NaN."""
    if name_of(line) == "mean":
        args = [given["self"], given.get("dim"), given.get("keepdim", False)]
        return line._replace(op=aten.sum.dim_IntList, args=args, kwargs={})
    return line._replace(args=list((given | {"reduction": _SUM}).values()), kwargs={})
