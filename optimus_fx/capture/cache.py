"""Finds the trace that is right for a microbatch, or makes one."""

import logging
from collections.abc import Hashable

import torch
from torch import nn

from optimus_fx.batch import Microbatch
from optimus_fx.capture.host import LabelCounts
from optimus_fx.capture.modules import Attribute, outline, python_state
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
        self._set_by_forward: set[Attribute] = set()
        self._traces: dict[Trace, Hashable] = {}  # the least recently used comes first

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

    def _look_up(self, microbatch: Microbatch, key: Hashable) -> tuple[Trace, LabelCounts] | None:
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
        trace = capture(*inputs)
        # A private attribute that appears once is a library's note that it has set itself up.
        state = {
            (path, name)
            for (path, name), former in trace.reassigned.items()
            if not (name.startswith("_") and former is None)
        }
        if state - self._set_by_forward:
            names = sorted(f"{path}.{name}".lstrip(".") for path, name in state)
            if str(capture(*inputs).graph) != str(trace.graph):
                raise CaptureError(
                    f"The model's forward changes {', '.join(names)} and computes with it, so no "
                    "one graph is right. Set it from the training loop, or pass it in the batch."
                )
            logger.warning("forward sets %s, which now happens only when it is traced.", names)
            self._set_by_forward |= state
        return trace

    def _state(self, backward: bool) -> Hashable:
        kind = self._device.type
        return (
            backward,
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            tuple((item.requires_grad, item.dtype) for item in self._parameters.values()),
            tuple((item.shape, item.dtype) for item in self._model.buffers()),
            python_state(self._model, self._set_by_forward),
        )

    def _refuse_new_parameters(self) -> None:
        now = dict(self._model.named_parameters())
        for name in sorted(now.keys() | self._parameters.keys()):
            if now.get(name) is not self._parameters.get(name):
                raise CaptureError(
                    f"The parameter {name} was added, removed or replaced after compile. "
                    "Finish building the model first."
                )
