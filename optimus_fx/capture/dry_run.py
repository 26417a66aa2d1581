"""Runs a layer's code on deferred tensors, which is quick, to see if it can have a template."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.arguments import Arguments
from optimus_fx.capture.deferred import Deferred, Recorder
from optimus_fx.capture.hugging_face import collected_outputs
from optimus_fx.capture.interception import Stub
from optimus_fx.capture.layer_trace import LayerTrace, NoTemplate
from optimus_fx.capture.opaque import OpaqueCall
from optimus_fx.capture.reads import Reads, Snapshot
from optimus_fx.capture.record import Line, Ref, refs_in
from optimus_fx.capture.state import SavedAttributes
from optimus_fx.ir.graphs import aten
from optimus_fx.torch_private import is_mutating, tree_leaves, written_values

# Partitioning and the pooling of the loss must see these in the record, and their indices are
# checked on the host.
_IN_THE_RECORD = {
    aten.embedding.default: "it looks up an embedding",
    aten.cross_entropy_loss.default: "it computes a cross-entropy",
    aten.nll_loss_nd.default: "it computes a cross-entropy",
}


class Unit(NamedTuple):
    """What a template stands for: a layer, a custom function or an opaque module.

    All that it reads is reachable from `root`. `dry_run` runs its code in the host pass, and
    `trace` in a `LayerTrace`. Only a layer can fall back to being recorded operator by operator.
    """

    root: Any
    path: str
    kind: object
    dry_run: Callable[[Arguments, Any, Any], Any]
    trace: Callable[[LayerTrace, Any, Any], Any]
    is_layer: bool
    through_hooks: bool = False


def _written(line: Line) -> list[Ref]:
    return refs_in(written_values(line.op, line.args, line.kwargs))


class DryRun:
    def __init__(self, recorder: Recorder, unit: Unit, given: Arguments) -> None:
        self.unit, self.given, self.reads = unit, given, Reads()
        self.opaque_calls: dict[object, list[OpaqueCall]] = defaultdict(list)
        self.has_set_attributes = False
        self.undo: Callable[[], object] = bool  # restores the attributes that it set
        is_module = isinstance(unit.root, Stub)
        self.modules = dict(unit.root.module.named_modules(prefix=unit.path)) if is_module else {}
        self._recorder, self._collected = recorder, collected_outputs()
        self._first_line, self._first_value = len(recorder.lines), len(recorder.values)

    def run(self, args: Any, kwargs: Any) -> Any:
        attributes = SavedAttributes(self.modules)
        with self.reads.tracking():
            output = self.unit.dry_run(self.given, args, kwargs)
        self.has_set_attributes, self.undo = bool(attributes.changes()), attributes.restore
        return output

    def drop_lines(self) -> None:
        """Removes the dry run's in-place lines. The record drops the rest, as they are unused."""
        lines = self._recorder.lines
        lines[self._first_line :] = [x for x in lines[self._first_line :] if not is_mutating(x.op)]

    def check_is_pure(self, output: Any, after: Arguments) -> None:
        """Raises if the run rules out a template. `after` has the arguments after the run."""
        given = self.given
        for line in self._recorder.lines[self._first_line :]:
            if line.op in _IN_THE_RECORD:
                raise NoTemplate(_IN_THE_RECORD[line.op])
            if is_mutating(line.op) and not all(map(self._is_own, _written(line))):
                raise NoTemplate("it changes one of its arguments in place")
        tensors = (list(map(id, call.tensors)) for call in (given, after))
        if after.structure != given.structure or next(tensors) != next(tensors):
            raise NoTemplate("it changes one of its arguments")
        for tensor in filter(torch.is_tensor, tree_leaves(output)):
            is_given = any(tensor is original for original in given.originals)
            if not is_given and not (type(tensor) is Deferred and self._is_own(tensor.ref)):
                raise NoTemplate("it returns a view of an input, or a tensor that needs no weight")
        if collected_outputs() != self._collected:
            raise NoTemplate("transformers collects outputs from inside it")

    def _is_own(self, ref: Ref) -> bool:
        """Whether the layer itself allocated this tensor's memory."""
        values = self._recorder.values
        return ref.kind == "value" and values[ref.key].memory.first >= self._first_value

    @contextlib.contextmanager
    def checking_for_effects(self) -> Iterator[None]:
        """Wraps the trace, which runs the code again, and raises if that changes any state."""
        before = Snapshot((self.unit.root, *self.given.objects), self.reads, self.unit.path)
        for tensor, name in zip(before.tensors, before.names, strict=True):
            is_result = type(tensor) is Deferred and tensor.ref.kind == "value"
            if is_result and tensor.ref.key >= self._first_value:  # type: ignore[attr-defined]
                raise NoTemplate(f"it keeps a tensor that it computes, in {name}")
        attributes = SavedAttributes(self.modules)
        try:
            yield
            if changes := attributes.changes():
                raise NoTemplate(f"it sets {min(changes)}")
            if not before.holds():
                raise NoTemplate(f"it changes {before.change()}")
        finally:
            attributes.restore()
