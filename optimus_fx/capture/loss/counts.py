"""Adds lines to a draft that compute its values again, with the whole step's counts."""

import math
from collections import Counter
from typing import Any

import torch

from optimus_fx.capture.loss.doubling import SampleAnalysis
from optimus_fx.capture.loss.draft import Draft, name_of
from optimus_fx.capture.record import Count, CountName, Line, Ref, Use, map_refs
from optimus_fx.ir.graphs import aten

ENTROPIES = {"cross_entropy_loss", "nll_loss_nd", "log_softmax", "logsumexp"}


class Counts:
    """The added lines and pooled inputs. A count is named after the loss `term` it belongs to."""

    def __init__(self, draft: Draft, analysis: SampleAnalysis) -> None:
        self.lines: list[Line] = []
        self.inputs: list[Count] = []
        self.has_unknown = False  # a number that follows the samples, but is no count
        self.metric = ""  # that is being pooled, which shares no count with the loss
        self._draft, self._analysis = draft, analysis
        self._ordinals: Counter[object] = Counter()
        self._made: dict[object, Ref] = {}
        self._is_poolable: dict[Ref, bool] = {}

    def _is_count(self, ref: Ref) -> bool:
        """Whether the host knows `ref` as a sum over the whole microbatch, not over one sample."""
        draft, line, place = self._draft, self._draft.maker(ref), self._draft.places.get(ref)
        if place is None or place in self._analysis.local_counts:
            return False
        if line is None:
            return draft.provenance(ref).role == "count" and place not in self._analysis.growths
        is_sum = place[0] in self._analysis.loops or (
            name_of(line) == "sum" and not draft.meta(ref).dim()
        )
        return is_sum and draft.is_known_on_host(ref) and draft.follows_batch(ref)

    def is_poolable(self, arg: Any) -> bool:
        """Whether `arg` follows the batch only through counts, guards and its plain numbers."""
        if type(arg) is not Ref:
            return True
        if arg not in self._is_poolable:
            self._is_poolable[arg] = True  # a write may read the tensor that it changes
            self._is_poolable[arg] = self._is_count(arg) or self._has_poolable_sources(arg)
        return self._is_poolable[arg]

    def _has_poolable_sources(self, ref: Ref) -> bool:
        draft, line = self._draft, self._draft.maker(ref)
        if line is not None and (draft.is_head(line) or draft.tensor(ref).memory.is_written):
            return not draft.follows_batch(ref)
        if line is not None:
            return all(map(self.is_poolable, draft.sources(ref)))
        if ref.kind == "input" and (growth := self._analysis.growths.get(draft.places[ref])):
            return bool(growth.power)
        return not draft.is_from_batch(ref)

    def totalled(self, ref: Ref, term: Ref, made: dict[Ref, Ref] | None = None) -> Ref:
        """Recomputes `ref` from the heads on with the step's counts, if it uses any count."""
        made = {} if made is None else made
        if ref not in made:
            made[ref] = self._totalled(ref, term, made)
        return made[ref]

    def _totalled(self, ref: Ref, term: Ref, made: dict[Ref, Ref]) -> Ref:
        draft, line = self._draft, self._draft.maker(ref)
        if self._is_count(ref):
            return self.pooled("count", draft.on_host(ref).item(), term, draft.meta(ref).dtype)
        if ref.kind == "input":
            return self._grown(ref, draft.places[ref], draft.meta(ref).dtype, term)
        if line is None or draft.is_head(line) or draft.tensor(ref).memory.is_written:
            return ref
        return self.copy(ref, self.arguments(ref, term, lambda x: self.totalled(x, term, made)))

    def arguments(self, ref: Ref, term: Ref, change: Any) -> list[Any]:
        """Returns the arguments of `ref`'s line, with numbers pooled and `change` on tensors."""
        at, dtype = self._draft.places[ref][0], self._draft.meta(ref).dtype
        return [
            self._grown(arg, (at, place), dtype, term)
            if type(arg) in (int, float)
            else map_refs(arg, change)
            for place, arg in enumerate(self._draft.lines[at].args)
        ]

    def _grown(self, arg: Any, place: tuple[int, int], dtype: torch.dtype, term: Ref) -> Any:
        if (growth := self._analysis.growths.get(place)) is None:
            return arg
        op = self._draft.lines[place[0]].op
        if not growth.power or (type(arg) is not Ref and not hasattr(op.overloadpacket, "Tensor")):
            self.has_unknown = True
            return arg
        number = self._draft.meta(arg).item() if type(arg) is Ref else arg
        counts = self._draft.recorder.counts_read
        if growth.is_read and not any(math.isclose(number - growth.offset, n) for n in counts):
            self.has_unknown = True  # such as `max(count, 10)`, once the count is under 10
        if growth.power > 0:
            return self.pooled("count", number - growth.offset, term, dtype, growth.offset)
        return self.pooled("reciprocal", 1 / number, term, dtype)

    def pooled(
        self, use: Use, value: float, term: Ref, dtype: torch.dtype, offset: float = 0.0
    ) -> Ref:
        """Adds an input that the step fills in, once it has all microbatches' counts."""
        key = term, use, value, dtype
        if self._analysis.has_loops and key in self._made:  # each sample's term has the same count
            return self._made[key]
        name = CountName("", use, (), 0) if use == "sum" else self._name(term, use == "given")
        self.inputs.append(Count(name, use, float(value), offset))
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        self._made[key] = self.add(aten.to.dtype, [Ref("pooled", len(self.inputs) - 1), wide], term)
        return self._made[key]

    def _name(self, term: Ref, is_given: bool) -> CountName:
        """Returns a name that identifies the same count on another path through the model."""
        draft = self._draft
        refs = list(draft.ancestors(term, draft.is_head))
        lines = list(filter(None, map(draft.maker, refs)))
        is_entropy = any(name_of(line) in ENTROPIES for line in lines)
        key = (
            min((line.context.module for line in lines if draft.is_head(line)), default=""),
            self.metric + (":given" if is_given else ":entropy" if is_entropy else ":other"),
            tuple(sorted({field for ref in refs for field in draft.provenance(ref).fields})),
        )
        self._ordinals[key] += 1
        return CountName(*key, self._ordinals[key])

    def add(self, op: Any, args: Any, like: Ref, kwargs: Any = None, results: int = 1) -> Ref:
        """Adds a line modelled on the one that makes `like`. Returns the matching result."""
        draft, (at, place) = self._draft, self._draft.places[like]
        made = [draft.recorder.result(draft.meta(like), False).ref for _ in range(results)]
        context = draft.lines[at].context._replace(checkpoint=0)
        self.lines.append(Line(op, args, kwargs or {}, tuple(ref.key for ref in made), context))
        return made[place if results > 1 else 0]

    def copy(self, ref: Ref, args: list[Any]) -> Ref:
        """Repeats `ref`'s line with `args` and returns the result, or `ref` if they are equal."""
        line = self._draft.lines[self._draft.places[ref][0]]
        if args == map_refs(line.args, lambda same: same):
            return ref
        pairs = zip(line.args, args, strict=True)
        takes_tensor = any(type(old) is not Ref and type(new) is Ref for old, new in pairs)
        op = line.op.overloadpacket.Tensor if takes_tensor else line.op
        return self.narrowed(self.add(op, args, ref, line.kwargs, len(line.results)), ref)

    def narrowed(self, ref: Ref, like: Ref) -> Ref:
        """Casts `ref` back to `like`'s type, which a pooled number's 32 bits may have widened."""
        dtype = self._draft.meta(like).dtype
        return self.add(aten.to.dtype, [ref, dtype], like) if dtype.itemsize < 4 else ref
