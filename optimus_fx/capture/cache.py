"""Finds the trace that is right for a microbatch, or makes one."""

import logging

import torch
from torch import nn

from optimus_fx.batch import Microbatch
from optimus_fx.capture.loss import LabelCounts
from optimus_fx.capture.modules import outline
from optimus_fx.capture.state import changed_attributes, python_state, restoring_attributes
from optimus_fx.capture.trace import Trace, capture
from optimus_fx.errors import CaptureError
from optimus_fx.graphs import Source

logger = logging.getLogger("optimus_fx")
MAX_TRACES = 64


class TraceCache:
    """A trace serves a microbatch if the signature is the same and its guards hold."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._parameters = dict(model.named_parameters())
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._outline = outline(model)
        self._set_by_forward: set[str] = set()
        self._traces: dict[Trace, object] = {}  # the least recently used comes first

    def find(
        self, microbatches: list[Microbatch], backward: bool
    ) -> list[tuple[Trace, LabelCounts]]:
        """Each microbatch's trace and label counts."""
        self._refuse_new_parameters()
        found = []
        state = self._state(backward)
        for microbatch in microbatches:
            hit = self._look_up(microbatch, (state, microbatch.signature()))
            if hit is None:
                trace = self._capture(microbatch, backward)
                labels = self._labels(trace, microbatch)
                if labels is None:
                    raise CaptureError(
                        "A value that the model reads from its batch came out differently the "
                        "second time. Check forward for uninitialised memory (torch.empty) and NaN."
                    )
                hit = trace, labels
                state = self._state(backward)
            self._traces.pop(hit[0], None)
            self._traces[hit[0]] = (state, microbatch.signature())
            found.append(hit)
        while len(self._traces) > max(MAX_TRACES, len(microbatches)):
            del self._traces[next(iter(self._traces))]
        return found

    def _look_up(self, microbatch: Microbatch, key: object) -> tuple[Trace, LabelCounts] | None:
        for trace, known in reversed(self._traces.items()):
            if known == key and (labels := self._labels(trace, microbatch)) is not None:
                return trace, labels
        return None

    def _labels(self, trace: Trace, microbatch: Microbatch) -> LabelCounts | None:
        """The microbatch's label counts, or None if a guard fails."""

        def look_up(item: Source) -> torch.Tensor:
            if item.kind == "buffer":
                return self._model.get_buffer(item.name)
            return (trace.constants if item.kind == "constant" else microbatch.leaves)[item.name]

        if any(look_up(item).is_meta for item in trace.host.sources):
            return {}  # only `explain` takes meta tensors, and it runs nothing
        return trace.host.run(look_up)

    def _capture(self, microbatch: Microbatch, backward: bool) -> Trace:
        logger.info("Tracing %s", {name: tuple(t.shape) for name, t in microbatch.tensors.items()})
        inputs = (self._model, self._shapes, self._outline, microbatch, self._device, backward)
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

    def _state(self, backward: bool) -> object:
        kind = self._device.type
        return (
            backward,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            tuple((item.requires_grad, item.dtype) for item in self._parameters.values()),
            tuple((item.shape, item.dtype) for item in self._model.buffers()),
            python_state(self._model),
        )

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
