"""One run of the model's `forward` with no weights."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from optimus_fx.capture import deferred, opaque
from optimus_fx.capture.arguments import Arguments, Unread
from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.decisions import LOOP, Decisions, Library, NeedsTracing, Restart, kind_of
from optimus_fx.capture.deferred import Deferred, NeedsValues, Recorder
from optimus_fx.capture.dry_run import Unit
from optimus_fx.capture.gathers import fold_gathers
from optimus_fx.capture.host_mode import HostMode
from optimus_fx.capture.hugging_face import (
    collect,
    collects_from_inside,
    is_empty_cache,
    with_collected,
)
from optimus_fx.capture.interception import Listener, Stub, apply_function, listening
from optimus_fx.capture.layer_calls import LayerCalls
from optimus_fx.capture.loss.draft import Draft
from optimus_fx.capture.nested import NestedEncoders
from optimus_fx.capture.objective import Objective
from optimus_fx.capture.outputs import join_loss, join_named
from optimus_fx.capture.probing import probe
from optimus_fx.capture.record import Line, Outputs, map_refs
from optimus_fx.capture.weights import ModelTensors
from optimus_fx.errors import CaptureError
from optimus_fx.torch_private import (
    DisableTorchFunction,
    autograd_bookkeeping,
    has_backward_hooks,
    tree_leaves,
)

Tensor = torch.Tensor
_MAX_LINES = 400  # of one module, without its children; more suggest a long loop
_MAX_LENGTHS = 2  # distinct line counts; more suggest a loop that depends on the data


@dataclass(frozen=True)
class StepContext:
    """What all the runs of a step share. `paths` and `stubs` are keyed by a module's id."""

    objective: Objective
    device: torch.device
    tensors: ModelTensors
    paths: Mapping[int, str]
    stubs: dict[int, Stub]
    holders: frozenset[str]  # the modules that have layers inside
    library: Library
    backward: bool
    predicted: tuple[str, ...]  # the outputs that stand in place of the loss, if any


@dataclass
class Frame:
    """A running module or custom function. `lines` counts what it recorded itself."""

    unit: Any
    path: str
    lines: int = 0

    @property
    def kind(self) -> object:
        return kind_of(self.unit, self.path)


class ForwardRun(Listener):
    """Runs `forward` once, and sends each call of a layer or opaque module to `LayerCalls`."""

    def __init__(
        self, context: StepContext, decisions: Decisions, microbatch: Microbatch, may_trace: bool
    ) -> None:
        super().__init__()
        self.failed_in: list[Frame] = []  # the innermost comes last
        self.has_dropped_cache = False
        self.context, self.decisions = context, decisions
        self.microbatch, self.may_trace = microbatch, may_trace
        self._stack: list[Frame] = []
        self._failure: BaseException | None = None
        self._counted = 0  # how many lines are credited to a frame so far
        self._cache_users: dict[int, tuple[object, set[str]]] = {}
        self._fields: dict[str, Any] = {}
        self._encoders = NestedEncoders()
        self._recorder = Recorder(context.device)
        self.mode = HostMode(
            self._recorder, context.tensors, self._where, self._hook, decisions.computes_tables
        )
        self.calls = LayerCalls(
            self._recorder,
            self.mode,
            context.tensors,
            context.paths,
            context.library,
            decisions,
            may_trace,
        )

    def draft(self) -> Draft:
        context, mode, recorder = self.context, self.mode, self._recorder
        arguments = mode.arguments(self.microbatch)
        self._fields = {
            name: field
            for name, field in arguments.items()
            if not any(isinstance(leaf, Tensor | bool | None) for leaf in tree_leaves(field))
        }
        deferred.current.recorder = recorder
        try:
            with autograd_bookkeeping(False), torch.set_grad_enabled(context.backward):
                with listening(self), mode:
                    joined, outputs = self._joined(arguments)
                    loss = mode.stand_in(joined).ref
                lines = fold_gathers(recorder, context.tensors.stand_ins)
        finally:
            deferred.current.recorder = None
            mode.restore_batch()
        return Draft(recorder, context.tensors, lines, loss, outputs, self.microbatch.numbers)

    def _joined(self, arguments: dict[str, Any]) -> tuple[Tensor, Outputs]:
        objective, names = self.context.objective, self.context.predicted
        if names:
            return join_named(objective.outputs_of(arguments), names, self.mode.stand_in)
        return join_loss(objective.compute(arguments), objective.has_loss, self.mode.with_counts)

    def _where(self) -> tuple[str, int]:
        return self._stack[-1].path if self._stack else "", self.checkpoint

    @contextlib.contextmanager
    def _running(self, frame: Frame) -> Iterator[None]:
        self._count_lines()
        self._stack.append(frame)
        try:
            yield
            self._count_lines()
        except Exception as error:
            if error is not self._failure:
                self._failure, self.failed_in = error, list(self._stack)
            raise
        finally:
            self._stack.pop()

    def _count_lines(self) -> None:
        count = len(self._recorder.lines)
        if self._stack:
            self._stack[-1].lines += max(count - self._counted, 0)
        self._counted = count

    def on_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        context = self.context
        path = context.paths.get(id(module))
        frame = Frame(module, self._where()[0] if path is None else path)
        with self._running(frame):
            if not has_backward_hooks(module):
                result = self._encoders.call(module, args, kwargs)
            elif (stub := context.stubs.get(id(module))) is None or stub.handle is None:
                raise CaptureError("it has a backward hook")
            else:
                result = self._opaque(stub, frame, args, kwargs, through_hooks=True)
        if frame.lines > 1 and path and path not in context.holders:
            self._watch_length(frame)
        return result

    def _watch_length(self, frame: Frame) -> None:
        """Makes a module opaque if it seems to loop, as each length would need a new trace."""
        lengths = self.context.library.lengths[
            frame.path, frame.unit.training, self.calls.signature
        ]
        if frame.lines in lengths or frame.kind in self.decisions.never_opaque:
            return
        if not self.may_trace:
            raise NeedsTracing
        lengths.add(frame.lines)
        is_loop = frame.lines > _MAX_LINES or len(lengths) > _MAX_LENGTHS
        if is_loop and frame.kind not in self.decisions.opaque:
            self.decisions.opaque[frame.kind] = LOOP
            self.decisions.inlined.clear()  # the loop may be why a layer had no template
            self.context.library.pinned.clear()
            raise Restart

    def on_forward(self, module: nn.Module, forward: Stub, args: Any, kwargs: Any) -> Any:
        frame = Frame(module, self.context.paths[id(module)])
        if forward.handle is not None:
            with self._running(frame):
                return self._opaque(forward, frame, args, kwargs)
        args, kwargs = self._without_caches(frame, args, kwargs)
        if self.decisions.is_inlined(frame.kind, frame.path):
            return forward.forward(*args, **kwargs)
        collects = collects_from_inside()

        def run(_: object, args: Any, kwargs: Any) -> Any:
            if collects:
                return with_collected(forward.forward, args, kwargs)
            return forward.forward(*args, **kwargs)

        unit = Unit(forward, frame.path, frame.kind, run, run, is_layer=True)
        result, _ = self.calls.call(unit, args, self._with_unread(kwargs))
        self._counted = len(self._recorder.lines)  # a dry run's lines are not the layer's own
        return collect(*result) if collects else result

    def _with_unread(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Hides the batch's non-tensor fields from a layer, as they differ in each microbatch."""
        names = (self._fields.keys() & kwargs.keys()) - self.decisions.read_fields
        return kwargs | {name: Unread(name) for name in names if kwargs[name] is self._fields[name]}

    def _without_caches(self, frame: Frame, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Drops an empty key-value cache, which has no effect unless a layer meets it again."""
        if self.decisions.keeps_caches:
            return args, kwargs

        def screen(arg: Any) -> Any:
            if id(arg) not in self._cache_users:
                if type(arg) is Unread or isinstance(arg, Tensor) or not is_empty_cache(arg):
                    return arg
                self._cache_users[id(arg)] = arg, set()
            users = self._cache_users[id(arg)][1]
            if frame.path in users:
                self.decisions.keeps_caches = True
                raise Restart
            users.add(frame.path)
            self.has_dropped_cache = True
            return None

        return tuple(map(screen, args)), {name: screen(arg) for name, arg in kwargs.items()}

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        with DisableTorchFunction():
            is_deferred = any(map(self.mode.is_deferred, tensors))
        if not is_deferred:
            return apply_function(function, *args, **kwargs)
        with self._running(frame := Frame(function, self._where()[0])):
            if function in self.decisions.opaque:
                return self._opaque(function, frame, args, kwargs)
            unit = Unit(
                function,
                frame.path,
                function,
                lambda *_: None,
                lambda trace, args, kwargs: trace.on_function(function, args, kwargs),
                is_layer=False,
            )
            return self.calls.call(unit, args, kwargs)[0]

    def _opaque(
        self, root: Any, frame: Frame, args: Any, kwargs: Any, through_hooks: bool = False
    ) -> Any:
        module = root.module if isinstance(root, Stub) else None
        args, screened = self._without_caches(frame, args, self._with_unread(kwargs))
        replaced = frozenset(name for name in kwargs if screened[name] is not kwargs[name])

        def dry_run(given: Arguments, *_: Any) -> None:
            weights = list(map(self.mode.stand_in, opaque.parameters_of(module)))
            call = opaque.OpaqueCall(
                self.decisions.opaque[frame.kind],
                None if module else root,
                through_hooks,
                given.structure,
                replaced,
                len(weights),
                opaque.differentiated([*given.tensors, *weights]),
                self._recorder.context.autocast,
            )
            with self.mode.paused():
                call = probe(call, root, frame.path, given, weights, self.context.device)
            self.calls.opaque_calls[root].append(call)

        unit = Unit(
            root,
            frame.path,
            frame.kind,
            dry_run,
            lambda trace, args, kwargs: trace.on_opaque(root, args, kwargs),
            is_layer=False,
            through_hooks=through_hooks,
        )
        result, template = self.calls.call(unit, args, screened)
        self.calls.opaque_calls[root].append(template.opaque_calls[0])
        return result

    def _hook(self, tensor: Deferred, hook: Any) -> Any:
        """Redirects all the tensor's readers, past ones too, to a copy that calls the hook."""
        lines = self._recorder.lines
        if tensor.ref.kind != "value" or tensor.memory.is_written:
            raise NeedsValues
        old, hooked = tensor.ref, _Hooked.apply(tensor, hook)
        start = next(at for at, line in enumerate(lines) if old.key in line.results) + 1

        def redirect(line: Line) -> Line:
            args, kwargs = map_refs(line[1:3], lambda ref: hooked.ref if ref == old else ref)
            return line._replace(args=args, kwargs=kwargs)

        *later, hook_line = lines[start:]
        lines[start:] = [hook_line, *map(redirect, later)]
        tensor.ref = hooked.ref
        return torch.utils.hooks.RemovableHandle(collections.OrderedDict())


class _Hooked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, hook: Any) -> Tensor:
        context.hook = hook
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        changed = context.hook(gradient)
        return gradient if changed is None else changed, None
