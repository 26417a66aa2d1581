"""A host pass's lines as a graph that can be walked from the loss, before they become a record."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from optimus_fx.capture.deferred import Deferred, Recorder, trains
from optimus_fx.capture.record import (
    Line,
    Outputs,
    Provenance,
    Ref,
    map_refs,
    needed_lines,
    refs_in,
)
from optimus_fx.capture.weights import ModelTensors
from optimus_fx.ir.graphs import aten
from optimus_fx.torch_private import OpOverload, is_mutating

Tensor = torch.Tensor
LAYER = "a template"
PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "inner", "linalg_vecdot", "einsum", "tensordot"}
_HEADS = {LAYER, "linear", "addmm", "embedding", "conv1d", "conv2d", "conv3d"}
DIVISIONS = {"div", "divide", "true_divide"}
SCALINGS = DIVISIONS | {"mul", "multiply"}
_OUT_OF_PLACE = {
    getattr(aten, f"{name}_").Tensor: getattr(aten, name).Tensor
    for name in ("add", "sub", "mul", "div")
}


def name_of(line: Line) -> str:
    return line.op.overloadpacket.__name__ if isinstance(line.op, OpOverload) else LAYER


class Draft:
    """The lines that the result `loss` needs. `numbers` are the batch's plain Python numbers."""

    def __init__(
        self,
        recorder: Recorder,
        model: ModelTensors,
        lines: list[Line],
        loss: Ref,
        outputs: Outputs,
        numbers: Mapping[str, float],
    ) -> None:
        self.recorder, self.model, self.outputs, self.numbers = recorder, model, outputs, numbers
        self.lines, self.loss = needed_lines(lines, loss), loss
        if any(line.op in _OUT_OF_PLACE for line in self.lines):
            self._rewrite_in_place_arithmetic()
        # Each value's line and result index. An input has its first use, indexed from -1 down.
        self.places: dict[Ref, tuple[int, int]] = {}
        self._writes: dict[object, list[Line]] = defaultdict(list)  # by the memory that they change
        for at, line in enumerate(self.lines):
            for place, key in enumerate(line.results):
                self.places[Ref("value", key)] = at, place
            for place, ref in enumerate(refs_in(line[1:3])):
                if ref.kind == "input":
                    self.places.setdefault(ref, (at, -1 - place))
            if is_mutating(line.op):
                for ref in refs_in([line.args[0], line.kwargs.get("out")]):
                    self._writes[self.tensor(ref).memory].append(line)
                    self.tensor(ref).memory.is_written = True

    def _rewrite_in_place_arithmetic(self) -> None:
        """Turns `loss += term` into `loss = loss + term`, where no view would notice."""
        given, self.lines = self.lines, []
        last_uses = {ref: at for at, line in enumerate(given) for ref in refs_in(line[1:3])}
        last_uses[self.loss] = len(given)
        renamed: dict[Ref, Ref] = {}
        aliases: dict[object, list[Ref]] = defaultdict(list)
        for at, original in enumerate(given):
            args, kwargs = map_refs(original[1:3], lambda ref: renamed.get(ref, ref))
            self.lines.append(original._replace(args=args, kwargs=kwargs))
            for ref in (Ref("value", key) for key in original.results if key is not None):
                aliases[self.tensor(ref).memory].append(ref)
            if original.op not in _OUT_OF_PLACE:
                continue
            target = self.tensor(original.args[0])
            others = (ref for ref in aliases[target.memory] if ref != target.ref)
            is_seen = any(last_uses.get(ref, 0) > at for ref in others)
            if not is_seen and (original.context.has_gradient or not trains(target)):
                renamed[target.ref] = self._out_of_place(self.lines.pop(), target)
        self.loss = renamed.get(self.loss, self.loss)

    def _out_of_place(self, line: Line, target: Deferred) -> Ref:
        def add(line: Line) -> Ref:
            ref = self.recorder.result(target.meta, trains(target), target.memory).ref
            self.lines.append(line._replace(results=(ref.key,)))
            return ref

        target.memory.is_written, other = False, line.args[1]
        result = add(line._replace(op=_OUT_OF_PLACE[line.op]))
        if type(other) is Ref and self.meta(other).dtype != target.meta.dtype:
            return add(line._replace(op=aten.to.dtype, args=[result, target.meta.dtype], kwargs={}))
        return result

    @property
    def path_key(self) -> object:
        """A key shared by passes that take the same path. Only sizes of 0 and 1 change that."""
        shapes = (tensor.shape for tensor, _ in self.recorder.inputs)
        return (
            tuple([(line.op, line.context.module) for line in self.lines]),
            frozenset(provenance.fields for _, provenance in self.recorder.inputs),
            any(0 in shape for shape in shapes),
            self.recorder.has_zero_count,
        )

    def tensor(self, ref: Ref) -> Deferred:
        return self.recorder.values[ref.key] if ref.kind == "value" else self.model.stand_ins[ref]

    def meta(self, ref: Ref) -> Tensor:
        return self.recorder.inputs[ref.key][0] if ref.kind == "input" else self.tensor(ref).meta

    def provenance(self, ref: Any) -> Provenance:
        is_input = type(ref) is Ref and ref.kind == "input"
        return self.recorder.inputs[ref.key][1] if is_input else Provenance()

    def maker(self, ref: Any) -> Line | None:
        return self.lines[self.places[ref][0]] if type(ref) is Ref and ref.kind == "value" else None

    def is_head(self, line: Line) -> bool:
        """Whether the loss's code begins after this line. A scalar product counts as a sum."""
        name = name_of(line)
        return name in _HEADS or (
            name in PRODUCTS and self.meta(Ref("value", line.results[0])).dim() > 0
        )

    def sources(self, ref: Ref) -> list[Ref]:
        """Returns what `ref`'s line reads, and all that is written into `ref` later."""
        if (line := self.maker(ref)) is None:
            return []
        lines = line, *self._writes.get(self.tensor(ref).memory, ())
        return [arg for line in lines for arg in refs_in(line[1:3]) if arg != ref]

    def ancestors(self, ref: Ref, stop: Callable[[Line], bool] = lambda _: False) -> Iterator[Ref]:
        """Yields `ref` and all that it depends on, without passing a line that `stop` accepts."""
        seen, pending = {ref}, [ref]
        while pending:
            yield (current := pending.pop())
            if (line := self.maker(current)) is not None and not stop(line):
                new = [source for source in self.sources(current) if source not in seen]
                seen.update(new)
                pending += new

    def is_from_batch(self, ref: Ref) -> bool:
        """Whether `ref` is an input that follows the samples, and not a guard like `any()`."""
        provenance = self.provenance(ref)
        if not provenance.fields or provenance.role == "given":
            return False
        return (self.meta(ref).dtype, self.meta(ref).dim()) != (torch.bool, 0)

    @property
    def has_branched(self) -> bool:
        """Whether the loss's own code asks about the batch's values, as in `if mask.any()`."""
        heads = (line for line in self.lines if name_of(line) in _HEADS)
        return self.recorder.last_branch > max((x.results[0] or 0 for x in heads), default=-1)

    def follows_batch(self, ref: Ref) -> bool:
        return any(self.provenance(ancestor).fields for ancestor in self.ancestors(ref))

    def is_known_on_host(self, ref: Ref) -> bool:
        """Whether the host can compute `ref`, since it needs no weight and no random draw."""
        for ancestor in self.ancestors(ref):
            line = self.maker(ancestor)
            if ancestor.kind == "parameter" or (line and name_of(line) == LAYER):
                return False
            if line and torch.Tag.nondeterministic_seeded in line.op.tags:
                return False
            if line and self.tensor(ancestor).memory.is_written:
                return False
        return True

    def on_host(self, ref: Ref) -> Tensor:
        if ref.kind == "input":
            return self.meta(ref)
        if ref.kind != "value":
            return self.model.on_host(self.model.buffers[ref.key])
        at, place = self.places[ref]
        args, kwargs = map_refs(self.lines[at][1:3], self.on_host)
        cpu = torch.device("cpu")
        args = [cpu if isinstance(arg, torch.device) else arg for arg in args]
        kwargs.update({"device": cpu} if "device" in kwargs else {})
        result = self.lines[at].op(*args, **kwargs)
        return result if isinstance(result, Tensor) else result[place]
