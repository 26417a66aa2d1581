"""Runs the model's own `forward` for each microbatch with no weights, and gives its record.

What follows from the batch alone is computed for real. When a module cannot be recorded, the
smallest one around the failure becomes opaque, and the pass begins again.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from cachetools import FIFOCache
from torch import nn

from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.decisions import Decisions, Library, NeedsTracing, Restart, kind_of
from optimus_fx.capture.forward_run import ForwardRun, StepContext
from optimus_fx.capture.hugging_face import standard_kernels
from optimus_fx.capture.interception import Stub, intercepting
from optimus_fx.capture.loss.doubling import SampleAnalysis, compare
from optimus_fx.capture.loss.draft import Draft
from optimus_fx.capture.loss.terms import Terms, is_plain
from optimus_fx.capture.modules import outline
from optimus_fx.capture.objective import Objective
from optimus_fx.capture.outputs import BadOutput
from optimus_fx.capture.packing.rewrite import pack
from optimus_fx.capture.packing.rows import Packing
from optimus_fx.capture.packing.tokenwise import regroups_tokens
from optimus_fx.capture.precision import computing_in, weight_of
from optimus_fx.capture.probing import NotSeparable, RaisedInEager
from optimus_fx.capture.record import Record, Ref, Skipped, make_record
from optimus_fx.capture.recovery import failure_message, work_around
from optimus_fx.capture.state import SavedAttributes
from optimus_fx.capture.weights import ModelTensors
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import Weight, is_within, prefixes
from optimus_fx.torch_private import MODULE_MEMBERS

# Takes a microbatch, a seed for what `forward` draws on the host, and whether it may trace.
Recording = Callable[[Microbatch, int, bool], Record | None]
_MAX_STRUCTURES = 256
_MAX_RESTARTS = 4
_OTHER_STATE = "draws from `random` or `numpy.random`, changes a global, or reads unset memory"


class HostPass:
    """Records one model's microbatches, and keeps its templates and decisions between steps."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype | None,
        packing: Packing | None,
    ) -> None:
        """Without `packing`, records keep all rows, so their sizes follow from the batch's."""
        self.packing = packing
        model = model if isinstance(model, Objective) else Objective(model)
        self.outline = outline(model)
        paths, blocks = dict(model.named_modules()), self.outline.blocks
        self.inside_layers = {path for path in paths if not blocks.isdisjoint(prefixes(path)[:-1])}
        self.library = Library()
        self.weights: dict[str, Weight] = {}  # as of the latest step
        # Whether `forward` counts its calls. If so, each rank runs every pass and undoes nothing.
        self.is_stateful = False
        self._model, self._device, self._dtype = model, device, dtype
        self._parameters = dict(model.named_parameters())
        self._kinds: object = None
        self._decisions = Decisions()
        self._stubs: dict[int, Stub] = {}
        # The structures that came out alike twice, and the analysis of each `Draft.path_key`.
        # These are not LRU: a replica's ranks read different entries, but must evict alike.
        self._verified: FIFOCache[object, None] = FIFOCache(_MAX_STRUCTURES)
        self._analyses: FIFOCache[object, SampleAnalysis | None] = FIFOCache(_MAX_STRUCTURES)
        self._set_by_forward: set[str] = set()

    @contextlib.contextmanager
    def recording(
        self, backward: bool, is_dry: bool = False, predicted: tuple[str, ...] = ()
    ) -> Iterator[Recording]:
        """Yields a function that records a microbatch, or returns None if it must trace but may
        not. With `is_dry`, the model's counters stay unchanged. With `predicted`, a record gives
        those outputs of the model in place of the loss."""
        modules = dict(self._model.named_modules())
        tensors = self._tensors(modules)
        paths = {id(module): path for path, module in modules.items()}
        holders = frozenset(outer for path in self.outline.blocks for outer in prefixes(path)[:-1])
        backward &= any(weight.trains for weight in self.weights.values())
        shared = self._model, self._device, tensors, paths, self._stubs, holders, self.library
        context = StepContext(*shared, backward, predicted)
        with (
            intercepting(),
            torch.inference_mode(False),
            computing_in(self._dtype, self._device),
            _without_autocast_cache(),
            standard_kernels(modules.values()),
        ):
            step = _Step(self, context, modules, is_dry)
            try:
                yield step.record
            finally:
                step.remove_stubs()

    def _tensors(self, modules: dict[str, nn.Module]) -> ModelTensors:
        parameters, buffers = (_members(modules, kind) for kind in MODULE_MEMBERS[:2])
        for name in sorted(parameters.keys() ^ self._parameters.keys()) or parameters:
            if parameters.get(name) is not self._parameters.get(name):
                raise CaptureError(
                    f"The parameter {name} was added, removed or replaced after compile. "
                    "Finish building the model first."
                )
        kinds = (
            [(param.dtype, param.shape, param.requires_grad) for param in parameters.values()],
            [(name, buffer.dtype, buffer.shape) for name, buffer in buffers.items()],
        )
        if kinds != self._kinds:
            self._kinds = kinds
            self.weights = {
                name: weight_of(param, self._dtype) for name, param in parameters.items()
            }
            self.library.bindings.clear()
        return ModelTensors(parameters, self.weights, buffers, self._device)

    @property
    def inlined(self) -> list[str]:
        """The reason for each kind of layer that has no template."""
        return [
            f"{path}{' and the layers like it' * bool(others)}: {reason}"
            for (path, reason), *others in self._decisions.inlined.values()
        ]

    @property
    def buffers(self) -> list[tuple[str, torch.dtype, torch.Size]]:
        """Each buffer's name, type and shape in the latest step."""
        return self._kinds[1]  # type: ignore[index]


class _Step:
    """The host passes of one step, for which the model's layers have stubs."""

    def __init__(
        self, host: HostPass, context: StepContext, modules: dict[str, nn.Module], is_dry: bool
    ) -> None:
        self._host, self._context, self._modules = host, context, modules
        self._is_dry = is_dry
        self._filled_caches: set[str] = set()
        self._stubbed: list[Stub] = []
        self._attributes = self._place_stubs()

    def _place_stubs(self) -> SavedAttributes:
        """Puts a `Stub` on each layer and opaque module. Returns the attributes to restore."""
        self.remove_stubs()
        host, stubs = self._host, {}
        opaque = host._decisions.opaque
        for path, module in self._modules.items():
            is_opaque = bool(opaque) and bool(path) and kind_of(module, path) in opaque
            if is_opaque or path in host.outline.blocks:
                stub = host._stubs.get(id(module))
                if (
                    stub is None
                    or stub.original is not vars(module).get("forward")
                    or is_opaque == (stub.handle is None)
                ):
                    stub = Stub(module)
                    stub.handle = torch.empty(0) if is_opaque else None
                if stub.handle is not None:
                    self._context.tensors.refs[id(stub.handle)] = Ref("module", path)
                stubs[id(module)] = vars(module)["forward"] = stub
        if stubs != host._stubs:
            host.library.bindings.clear()
        host._stubs.clear()
        host._stubs.update(stubs)
        self._stubbed = list(stubs.values())
        # A template's modules run no code, and whatever they read is checked.
        is_all_traced = not opaque and not host._decisions.inlined
        self._watched = {
            path: module
            for path, module in self._modules.items()
            if not is_all_traced or path not in host.inside_layers
        }
        return SavedAttributes(self._watched)

    def remove_stubs(self) -> None:
        for stub in self._stubbed:
            vars(stub.module).pop("forward")
            vars(stub.module).update({} if stub.original is None else {"forward": stub.original})
        self._stubbed = []

    def _restore(self) -> None:
        is_exact, self._filled_caches = self._attributes.restore(self._filled_caches), set()
        if not is_exact:
            self._attributes = SavedAttributes(self._watched)

    def record(self, microbatch: Microbatch, seed: int, may_trace: bool) -> Record | None:
        host = self._host
        if may_trace:
            before = host._decisions.copy()
            try:
                return self._record_and_verify(microbatch, seed)
            except Exception:
                self._restore()
                host._decisions = before  # bad input must not leave modules opaque
                self._attributes = self._place_stubs()
                raise
        try:
            run = ForwardRun(self._context, host._decisions.copy(), microbatch, may_trace=False)
            record = self._run(run, seed)
            if record.structure not in host._verified:
                return None
            return record if host._set_by_forward >= self._attributes.changes().keys() else None
        except (Exception, Restart, NeedsTracing):  # the pass that may trace will meet it again
            return None
        finally:
            self._restore()

    def _run(self, run: ForwardRun, seed: int) -> Record:
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        self._context.library.opaque_reads.start()
        try:
            draft = run.draft()
            self._inline_for_cp(draft, run)
            terms = self._terms(draft, run)
        finally:
            torch.set_rng_state(state)
            self._filled_caches.update(run.calls.filled_caches)
        self._context.library.opaque_reads.end()
        batch, recorder = run.microbatch.tensors.items(), draft.recorder
        media = sorted(name for name, x in batch if x.is_floating_point() or x.dtype == torch.uint8)
        lines, skipped = terms.lines, Skipped()
        if how := self._host.packing:
            lines, skipped = pack(draft, lines, terms.loss, self._host.library, how, run.may_trace)
        details = tuple(media), self._context.backward, terms.pooling, skipped, terms.outputs
        record = make_record(lines, recorder.inputs, terms.loss, *details)
        recorder.close()
        return replace(record, seed=seed)

    def _inline_for_cp(self, draft: Draft, run: ForwardRun) -> None:
        """CP cannot divide a layer that regroups tokens, but it can divide its products."""
        how, templates = self._host.packing, self._host.library.templates
        for line in draft.lines if how and how.ranks > 1 else ():
            if line.op in templates and regroups_tokens(templates[line.op]):
                kind = kind_of(self._modules[path := line.context.module], path)
                run.decisions.inline(kind, path, "it regroups tokens, and cp divides its products")
                raise Restart

    def _terms(self, draft: Draft, run: ForwardRun) -> Terms:
        """Pools the loss. A mean cross-entropy needs no doubled pass, unless `step` cut it."""
        known, is_wanted = self._host._analyses, self._context.objective.has_loss
        if (self._context.predicted or is_plain(draft)) and not run.microbatch.is_cut:
            return Terms(draft, None, is_wanted)
        if (outline := draft.path_key) not in known:
            if not run.may_trace:
                raise NeedsTracing
            known[outline] = self._compare_doubled(draft, run.microbatch)
        return Terms(draft, known[outline], is_wanted)

    def _compare_doubled(self, draft: Draft, microbatch: Microbatch) -> SampleAnalysis | None:
        """Runs the microbatch joined to itself, and compares. Returns None if that fails."""
        host, state = self._host, SavedAttributes(self._watched)
        decisions, doubled = host._decisions.copy(), microbatch.doubled()
        for _ in range(_MAX_RESTARTS):
            try:
                other = ForwardRun(self._context, decisions, doubled, True).draft()
            except Restart:
                continue
            except Exception:
                break
            finally:
                state.restore()
            layers = host.inside_layers | host.outline.blocks
            return compare(draft, other, host.library.templates, layers)
        return None

    def _record_and_verify(self, microbatch: Microbatch, seed: int) -> Record:
        """Records, twice if anything is new. `forward` may set state if both records agree."""
        host, record = self._host, self._record_with_retries(microbatch, seed)
        changes = self._attributes.changes()
        if record.structure not in host._verified or changes.keys() - host._set_by_forward:
            self._check_changes(changes)
            after = SavedAttributes(self._watched)
            again = self._record_with_retries(microbatch, seed, after)
            counters = [name for name, new in after.changes().items() if type(new) in (int, float)]
            after.restore()
            if not record.equals(again):
                names = ", ".join(sorted(changes))
                cause = f"changes {names} and computes with it" if changes else _OTHER_STATE
                raise CaptureError(
                    f"The model's forward {cause}, so no one graph is right. Set it from the "
                    "training loop, or pass it in the batch."
                )
            host.is_stateful |= bool(counters)
            host._set_by_forward |= changes.keys()
            host._verified.setdefault(record.structure, None)
        if host.is_stateful and not (self._is_dry or microbatch.is_padding):
            self._attributes = SavedAttributes(self._watched)
        self._restore()
        return record

    def _check_changes(self, changes: dict[str, Any]) -> None:
        opaque = [ref.key for ref in self._context.tensors.refs.values() if ref.kind == "module"]
        for name in changes:
            if name in self._context.tensors.buffers:
                raise CaptureError(
                    f"The model's forward assigns a new value to the buffer {name}, which a "
                    "compiled step would lose. Make the update outside forward."
                )
            for path in (path for path in opaque if is_within(name, path)):
                raise CaptureError(
                    f"The model's forward sets {name}, but {path} is opaque and runs later, with "
                    "the attributes that it has then. Pass the value as an argument."
                )

    def _record_with_retries(
        self, microbatch: Microbatch, seed: int, state: SavedAttributes | None = None
    ) -> Record:
        cause: Exception | None = None
        while True:
            run = ForwardRun(self._context, self._host._decisions, microbatch, True)
            try:
                return self._run(run, seed)
            except Restart:
                pass
            except BadOutput as error:
                raise CaptureError(str(error)) from None
            except Exception as error:
                # If making a module opaque failed, report the error that led to trying it.
                if cause is None or not isinstance(error, NotSeparable | RaisedInEager):
                    cause, frames = error, run.failed_in
                if isinstance(error, NotSeparable):
                    cause.add_note(f"It cannot run as an opaque module either: {error}.")
                if not work_around(error, run):
                    message, notes = failure_message(cause, frames), getattr(cause, "__notes__", ())
                    raise CaptureError(" ".join([message, *notes[:1]])) from cause
            (state or self._attributes).restore()
            if state is None:
                self._attributes = self._place_stubs()


def _members(modules: dict[str, nn.Module], kind: str) -> dict[str, Any]:
    """Does the work of `named_parameters` or `named_buffers` without walking the model again."""
    by_id: dict[int, tuple[str, Any]] = {}
    for path, module in modules.items():
        for name, tensor in vars(module)[kind].items():
            if tensor is not None and id(tensor) not in by_id:
                by_id[id(tensor)] = f"{path}.{name}" if path else name, tensor
    return dict(by_id.values())


@contextlib.contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Autocast's cache takes any tensor with no history for a weight, and misses writes to it."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
