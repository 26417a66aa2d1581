"""Decides how a host pass records a layer's call: as one line, or operator by operator.

A call that no template serves first gets a *dry run*: its code runs on deferred tensors, which is
quick and shows what it reads and does. Only then is it traced.
"""

import functools
import operator
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from optimus_fx.capture.arguments import Arguments, FieldIsRead, TensorKind, without_constants
from optimus_fx.capture.checks import Uncheckable
from optimus_fx.capture.decisions import (
    LOOP,
    Binding,
    Decisions,
    Library,
    NeedsTracing,
    Restart,
    kind_of,
    summary_of,
)
from optimus_fx.capture.deferred import Deferred, Recorder, trains
from optimus_fx.capture.dry_run import DryRun, Unit
from optimus_fx.capture.host_mode import HostMode
from optimus_fx.capture.hugging_face import collected_kinds
from optimus_fx.capture.interception import Stub
from optimus_fx.capture.layer_trace import LayerTrace, LoopsOverSize, NoTemplate
from optimus_fx.capture.opaque import OpaqueCall
from optimus_fx.capture.reads import Snapshot
from optimus_fx.capture.record import Fixed, Line, Ref
from optimus_fx.capture.template import Template, keep_template, known_templates
from optimus_fx.capture.weights import ModelTensors
from optimus_fx.ir.sizes import blank, evaluate
from optimus_fx.torch_private import DisableTorchFunction, tree_unflatten

Tensor = torch.Tensor
_MAX_TRACES, _MAX_PINNED = 8, 2  # for one layer and one kind of arguments
_MAX_BINDINGS = 8


class LayerCalls:
    """Finds or traces a template for each layer call of one host pass."""

    def __init__(
        self,
        recorder: Recorder,
        mode: HostMode,
        model: ModelTensors,
        paths: Mapping[int, str],
        library: Library,
        decisions: Decisions,
        may_trace: bool,
    ) -> None:
        self.opaque_calls: dict[object, list[OpaqueCall]] = defaultdict(list)
        self.filled_caches: list[str] = []  # layers that filled a cache, which must stay
        self.signature: object = None  # of the layer that is running
        self._recorder, self._mode, self._model, self._paths = recorder, mode, model, paths
        self._library, self._decisions, self._may_trace = library, decisions, may_trace

    def call(self, unit: Unit, args: Any, kwargs: Any) -> tuple[Any, Template]:
        """Records the call as one line. Returns its result and its template."""
        with DisableTorchFunction():
            context = self._mode.note_context()
            given = self._arguments(unit, args, kwargs)
            signature = (
                given.structure,
                context.has_gradient,
                context.autocast,
                unit.through_hooks,
                collected_kinds(),
            )
            binding = self._bound(unit, given, signature) or self._bind(unit, given, signature)
            if binding is not None:
                return self._emit(binding, given), binding.template
        if not self._may_trace:
            raise NeedsTracing
        return self._trace(unit, given, signature, args, kwargs)

    def _arguments(self, unit: Unit, args: Any, kwargs: Any) -> Arguments:
        given = Arguments(self._with_masks if unit.is_layer else self._tensor)
        given.structure = given.add((args, kwargs))
        return given

    def _with_masks(self, given: Arguments, tensor: Tensor) -> Any:
        if (
            type(tensor) is Tensor
            and tensor.dtype == torch.bool
            and not self._mode.is_deferred(tensor)
        ):
            form, keys = self._mode.form_of(tensor)
            if form is not None:
                return "mask", form, self._tensor(given, keys), given.add(tensor.shape[2])
        return self._tensor(given, tensor)

    def _tensor(self, given: Arguments, tensor: Tensor) -> TensorKind:
        arg = self._mode.stand_in(tensor)
        self._recorder.check_owner(arg)
        given.originals.append(tensor)
        is_activation = arg.has_weights or (not given.tensors and arg.meta.is_floating_point())
        return given.add_tensor(arg, arg.meta, trains(arg), is_activation)

    def _describe(self, tensor: Tensor) -> tuple[Any, list[int]]:
        """Returns a non-argument tensor's kind and open sizes. The model's tensors have none."""
        with DisableTorchFunction(), self._mode.paused():
            ref = self._model.refs.get(id(tensor))
            if ref is not None and ref.kind == "parameter":
                return self._model.weights[ref.key], []
            if ref is not None:
                return TensorKind(tensor.dtype, tuple(tensor.shape), False, False), []
            extra = Arguments(self._tensor)
            if isinstance(tensor, Deferred):
                return extra.add_tensor(tensor, tensor.meta, trains(tensor), True), extra.sizes
            return extra.add_tensor(tensor, tensor, tensor.requires_grad, False), extra.sizes

    def _bound(self, unit: Unit, given: Arguments, signature: object) -> Binding | None:
        """Returns an earlier binding of the unit that still fits, if there is one."""
        for binding in self._library.bindings.get((id(unit.root), signature), ()):
            is_given = all(map(operator.is_, binding.snapshot.roots, (unit.root, *given.objects)))
            fits = is_given and binding.template.admits(given.sizes + binding.sizes)
            if fits and binding.snapshot.holds():
                return binding
        return None

    def _key(self, unit: Unit, signature: object) -> object:
        root = type(unit.root.module) if isinstance(unit.root, Stub) else unit.root
        # Ranks must pick the same templates, and other models may have left each different ones.
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        return root, signature, self._recorder.device, None if is_alone else self._library.scope

    def _bind(self, unit: Unit, given: Arguments, signature: object) -> Binding | None:
        """Binds the unit to a known template that read equal values, if there is one."""
        for template in known_templates(self._key(unit, signature)):
            try:
                snapshot = Snapshot((unit.root, *given.objects), template.reads, unit.path)
            except Uncheckable:
                continue
            if snapshot.description != template.description:
                continue
            tensors = [snapshot.tensors[place] for place, _ in template.finds]
            described = list(map(self._describe, tensors))
            sizes = [size for _, varying in described for size in varying]
            if [kind for kind, _ in described] != [kind for _, kind in template.finds]:
                continue
            if template.admits(given.sizes + sizes):
                self._adopt(unit, signature, template, 0.0)
                inputs: Any = [self._model.refs.get(id(tensor), tensor) for tensor in tensors]
                inputs = Fixed(inputs) if all(type(ref) is Ref for ref in inputs) else inputs
                bindings = self._library.bindings.setdefault((id(unit.root), signature), [])
                others = [old for old in bindings if old.template is not template]
                bindings[:] = [Binding(template, snapshot, inputs, sizes), *others][:_MAX_BINDINGS]
                return bindings[0]
        return None

    def _adopt(self, unit: Unit, signature: object, template: Template, seconds: float) -> None:
        library = self._library
        if template.digest not in library.templates:
            if not self._may_trace:
                raise NeedsTracing
            library.note(seconds, unit.path or unit.root.__name__, self._cause(unit, signature))
            library.add(template)
            library.kinds.add(unit.kind)
        keep_template(self._key(unit, signature), template)

    def _cause(self, unit: Unit, signature: Any) -> str:
        bindings = self._library.bindings
        if earlier := bindings.get((id(unit.root), signature)):
            if earlier[0].snapshot.holds():
                return "it takes another path at these sizes"
            return f"{earlier[0].snapshot.change()} changed"
        others = [key[1] for key in bindings if key[0] == id(unit.root)]
        if not others and unit.kind not in self._library.kinds:
            return "it is the first of its kind"
        if not others:
            return "it is unlike the layers before, or a weight's requires_grad changed"
        if all(other[1:] != signature[1:] for other in others):
            return "autocast, no_grad or the outputs that are collected changed"
        return "its arguments differ, as in a mask or a size of 1"

    def _ref(self, tensor: Any) -> Ref:
        if type(tensor) is Ref:
            return tensor
        self._recorder.check_owner(deferred := self._mode.stand_in(tensor))
        return deferred.ref

    def _emit(self, binding: Binding, given: Arguments) -> Any:
        """Adds the template's line to the record, and returns the layer's result."""
        template, recorder, sizes = binding.template, self._recorder, given.sizes + binding.sizes
        if template.opaque_calls:
            self._library.opaque_reads.watch(template.opaque_calls)
        fixed, extra = binding.inputs, []
        if type(fixed) is not Fixed:
            fixed, extra = Fixed(), list(map(self._ref, binding.inputs))
        refs = [tensor.ref for tensor in given.tensors] + extra
        results = [
            recorder.result(blank(shape(sizes), output.dtype, output.order), output.trains)
            for shape, output in zip(template.shapes, template.results, strict=True)
        ]
        keys = tuple([output.ref.key for output in results])
        recorder.lines.append(
            Line(template.digest, (refs, fixed, sizes), {}, keys, recorder.context)
        )
        if template.tree.is_leaf() and results:
            return results[0]
        places: Any = {"argument": given.originals, "result": results}
        leaves = [
            places[kind][key] if kind in places else evaluate(key, sizes)
            for kind, key in template.leaves
        ]
        return tree_unflatten(leaves, template.tree)

    def _trace(
        self, unit: Unit, given: Arguments, signature: object, args: Any, kwargs: Any
    ) -> tuple[Any, Template]:
        """Dry-runs and traces the unit. If a layer fails, inlines it and restarts the pass."""
        recorder, start, context = self._recorder, time.perf_counter(), self._recorder.context
        dry_run = DryRun(recorder, unit, given)
        outer = self.opaque_calls, self.signature
        self.opaque_calls = dry_run.opaque_calls
        self.signature = signature if unit.is_layer else self.signature
        try:
            output = dry_run.run(args, kwargs)
        finally:
            self.opaque_calls, self.signature = outer
        try:
            with self._mode.paused():
                if unit.is_layer:
                    dry_run.check_is_pure(output, self._arguments(unit, args, kwargs))
                # If the dry run filled a cache, the layer may now match a known template.
                if not (dry_run.has_set_attributes and self._bind(unit, given, signature)):
                    template = self._template(dry_run, signature)
                    self._adopt(unit, signature, template, time.perf_counter() - start)
        except FieldIsRead:
            raise
        except Exception as error:
            if not unit.is_layer:
                raise
            reason = summary_of(error, "tracing")
            self._decisions.inline(unit.kind, unit.path, reason)
            seconds = time.perf_counter() - start
            self._library.note(seconds, f"{unit.path}, with no template", reason)
            dry_run.undo()
            raise Restart from None
        dry_run.drop_lines()
        self.filled_caches += [unit.path] * dry_run.has_set_attributes
        with DisableTorchFunction():
            binding = self._bind(unit, given, signature)
            assert binding is not None
            recorder.context = context
            return self._emit(binding, given), binding.template

    def _template(self, dry_run: DryRun, signature: object) -> Template:
        unit, library = dry_run.unit, self._library
        key, inside = (id(unit.root), without_constants(signature)), dry_run.modules
        if unit.is_layer and len(library.pinned[key]) >= _MAX_PINNED:
            raise NoTemplate("it needs a size as a plain number")
        if unit.is_layer and library.traced[key] >= _MAX_TRACES:
            raise NoTemplate("what it reads keeps changing")

        def may_be_opaque(path: str) -> bool:
            return (
                path in inside and kind_of(inside[path], path) not in self._decisions.never_opaque
            )

        calls = {root: iter(made) for root, made in dry_run.opaque_calls.items()}
        context = self._paths, unit.path, self._describe, calls, may_be_opaque
        trace = LayerTrace(self._recorder.device, *context)
        try:
            with dry_run.checking_for_effects():
                function = functools.partial(unit.trace, trace)
                template = trace.template(function, dry_run.given, dry_run.reads, unit.root)
        except LoopsOverSize as loop:
            self._decisions.opaque[kind_of(inside[loop.path], loop.path)] = LOOP
            raise Restart from None
        library.traced[key] += 1
        library.pinned[key].add(template.pinned)
        return template
