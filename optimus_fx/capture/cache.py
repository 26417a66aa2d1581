"""Finds the trace that is right for a microbatch, or makes one."""

import functools
import logging
import time
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import nn

from optimus_fx.batch import Microbatch
from optimus_fx.capture.host import LookUp
from optimus_fx.capture.keys import Key, fits_shapes, why_new
from optimus_fx.capture.loss import LabelCounts
from optimus_fx.capture.modules import Outline, outline
from optimus_fx.capture.precision import computing_in, weight_of
from optimus_fx.capture.state import changed_attributes, python_state, restoring_attributes
from optimus_fx.capture.symbolic import capture_any_length
from optimus_fx.capture.trace import Trace, capture
from optimus_fx.capture.varying import VaryingLengths
from optimus_fx.errors import CaptureError
from optimus_fx.graphs import Source, Weight
from optimus_fx.lengths import LENGTH, NotGeneral
from optimus_fx.plan import is_reproducible

logger = logging.getLogger("optimus_fx")
MAX_TRACES = 64


class Found(NamedTuple):
    trace: Trace
    labels: LabelCounts
    length: int | None  # if the trace is for any length


class Tracing(NamedTuple):
    """One entry of the history."""

    number: int
    seconds: float
    cause: str
    serves: str


class TraceCache:
    """A trace serves a microbatch if the model's state and the signature are the same, or differ
    only in a length that the trace leaves open, and its guards hold."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype | None,
        any_length: bool = True,
    ) -> None:
        self.history: deque[Tracing] = deque(maxlen=MAX_TRACES)
        self._model = model
        self._device, self._dtype = device, dtype
        self._parameters = dict(model.named_parameters())
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._outline = outline(model)
        self._set_by_forward: set[str] = set()
        self._traces: dict[Trace, Key] = {}  # the least recently used comes first
        self._varying = VaryingLengths()
        self._any_length = any_length

    def find(self, microbatches: list[Microbatch], backward: bool) -> list[Found]:
        self._refuse_new_parameters()
        with computing_in(self._dtype, self._device):
            return self._find(microbatches, backward)

    def _find(self, microbatches: list[Microbatch], backward: bool) -> list[Found]:
        found = []
        state = self._state(backward)
        for microbatch in microbatches:
            key = Key(state, microbatch.signature())
            hit = self._look_up(microbatch, key)
            if hit is None:
                hit = self._trace(microbatch, key, backward)
                state = self._state(backward)
            else:
                self._varying.note_use(hit.trace)
            self._traces.pop(hit.trace, None)
            self._traces[hit.trace] = Key(state, key.signature)
            found.append(hit)
        while len(self._traces) > max(MAX_TRACES, len(microbatches)):
            del self._traces[next(iter(self._traces))]
        return found

    def reject(self, trace: Trace, reason: str) -> None:
        """Drops a trace for any length that turned out not to lower as one."""
        assert trace.any_length is not None
        if key := self._traces.pop(trace, None):
            self._varying.note_failure(key.signature, trace.any_length.dimensions, reason)

    def _look_up(self, microbatch: Microbatch, key: Key) -> Found | None:
        for trace, known in reversed(self._traces.items()):
            fits = fits_shapes(trace, known, microbatch, key) and known.state == key.state
            if fits and (hit := self._guarded(trace, microbatch)):
                return hit
        return None

    def _guarded(self, trace: Trace, microbatch: Microbatch) -> Found | None:
        """None if a guard fails."""
        look_up = self._inputs(trace, microbatch)
        if any(getattr(look_up(item), "is_meta", False) for item in trace.host.sources):
            return Found(trace, {}, look_up(LENGTH))  # only `explain` takes these; it runs nothing
        labels = trace.host.run(look_up)
        return None if labels is None else Found(trace, labels, look_up(LENGTH))

    def _inputs(self, trace: Trace, microbatch: Microbatch) -> LookUp:
        def look_up(item: Source) -> Any:
            if item == LENGTH:
                return trace.any_length and microbatch.length(trace.any_length.dimensions)
            if item.kind == "buffer":
                return self._model.get_buffer(item.name)
            return (trace.constants if item.kind == "constant" else microbatch.leaves)[item.name]

        return look_up

    def _trace(self, microbatch: Microbatch, key: Key, backward: bool) -> Found:
        inputs = functools.partial(self._inputs, microbatch=microbatch)
        cause, start = why_new(self._traces, microbatch, key, inputs), time.perf_counter()
        logger.info("Tracing, since %s.", cause)
        hit = self._capture_any_length(microbatch, key, backward)
        hit = hit or self._guarded(self._capture(microbatch, backward), microbatch)
        if hit is None:
            raise CaptureError(
                "A value that the model reads from its batch came out differently the "
                "second time. Check forward for uninitialised memory (torch.empty) and NaN."
            )
        serves = "any length" if hit.length else self._varying.obstacle(key.signature)
        number = self.history[-1].number + 1 if self.history else 1
        self.history.append(Tracing(number, time.perf_counter() - start, cause, serves))
        return hit

    def _capture_any_length(self, microbatch: Microbatch, key: Key, backward: bool) -> Found | None:
        signatures = [known.signature for known in self._traces.values()]
        dimensions = self._varying.worth_trying(microbatch, signatures)
        if dimensions is None or not self._any_length or is_reproducible():
            return None
        inputs = self._capture_arguments(microbatch, backward)
        try:
            with restoring_attributes(self._model):
                before = python_state(self._model)
                trace = capture_any_length(*inputs, dimensions)
                if changed_attributes(before, python_state(self._model)):
                    raise NotGeneral("forward sets attributes of the model")
            if (hit := self._guarded(trace, microbatch)) is None:
                raise NotGeneral("its guards do not follow the length")
        except Exception as error:  # if the fault is the model's, an ordinary trace reports it
            self._varying.note_failure(key.signature, dimensions, str(error).partition("\n")[0])
            return None
        self._varying.note_success(trace)
        return hit

    def _capture(self, microbatch: Microbatch, backward: bool) -> Trace:
        inputs = self._capture_arguments(microbatch, backward)
        with restoring_attributes(self._model):
            before = python_state(self._model)
            trace = capture(*inputs)
            after = python_state(self._model)
            if names := changed_attributes(before, after) - self._set_by_forward:
                again = capture(*inputs)
                has_settled = not changed_attributes(after, python_state(self._model))
                _check_state_is_harmless(sorted(names), trace, again, has_settled)
                self._set_by_forward |= names
        return trace

    def _capture_arguments(
        self, microbatch: Microbatch, backward: bool
    ) -> tuple[nn.Module, dict[str, Weight], Outline, Microbatch, torch.device, bool]:
        weights = {
            name: weight_of(parameter, self._shapes[name], self._dtype)
            for name, parameter in self._parameters.items()
        }
        return self._model, weights, self._outline, microbatch, self._device, backward

    def _state(self, backward: bool) -> dict[str, object]:
        """By the names that a change is reported under."""
        kind = self._device.type
        state: dict[str, object] = {
            "step or evaluate": backward,
            "the autocast setting": torch.is_autocast_enabled(kind)
            and torch.get_autocast_dtype(kind),
            "a parameter's requires_grad": [
                item.requires_grad for item in self._parameters.values()
            ],
            "a parameter's type": [item.dtype for item in self._parameters.values()],
            "a buffer's shape": [(item.shape, item.dtype) for item in self._model.buffers()],
        }
        return state | python_state(self._model)

    def _refuse_new_parameters(self) -> None:
        now = dict(self._model.named_parameters())
        for name in sorted(now.keys() | self._parameters.keys()):
            if now.get(name) is not self._parameters.get(name):
                raise CaptureError(
                    f"The parameter {name} was added, removed or replaced after compile. "
                    "Finish building the model first."
                )


def _check_state_is_harmless(names: list[str], first: Trace, again: Trace, settled: bool) -> None:
    """A forward pass may fill a cache, or set what it never reads. `again` is the next pass."""
    if again.reads_cache and settled:
        return
    if again.reads_cache or str(again.graph) != str(first.graph):
        raise CaptureError(
            f"The model's forward changes {', '.join(names)} and computes with it, so no "
            "one graph is right. Set it from the training loop, or pass it in the batch."
        )
    logger.warning("forward sets %s, which a compiled step leaves unchanged.", ", ".join(names))
