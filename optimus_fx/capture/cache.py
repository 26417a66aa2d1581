"""Finds the trace that serves a record, or makes one that serves all like records seen so far."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from optimus_fx.capture.host_pass import HostPass
from optimus_fx.capture.record import Record, Structure
from optimus_fx.capture.replay import trace_record
from optimus_fx.capture.trace import Trace, TraceSpec
from optimus_fx.clock import collector_paused
from optimus_fx.errors import CaptureError
from optimus_fx.ir.sizes import Size, is_symbolic, symbol

MAX_TRACES = 64


class _Entry(NamedTuple):
    structure: Structure
    state: object  # the model's weights and buffers
    spec: TraceSpec
    packed: frozenset[int]  # the places of the sizes that were open from the start


class TraceCache:
    """Keeps recent traces. A size stays fixed until it is seen to change: TP must know widths."""

    def __init__(self, host: HostPass, device: torch.device) -> None:
        self._host, self._device = host, device
        self._traces: dict[Trace, _Entry] = {}  # least recently used first; `find` scans in order

    def find(self, records: Sequence[Record]) -> list[Trace]:
        state = self._host.weights, self._host.buffers
        traces = []
        for record in records:
            key = record.structure, state
            alike = [trace for trace, entry in reversed(self._traces.items()) if entry[:2] == key]
            trace = next((trace for trace in alike if trace.admits(record)), None)
            if trace is None:
                others = [other for other in records if other.structure == record.structure]
                trace = self._trace(record, others, alike, state)
            self._traces[trace] = self._traces.pop(trace)
            traces.append(trace)
        while len(self._traces) > max(MAX_TRACES, len(set(traces))):
            del self._traces[next(iter(self._traces))]
        return traces

    def _trace(
        self, record: Record, others: list[Record], alike: list[Trace], state: object
    ) -> Trace:
        host, start = self._host, time.perf_counter()
        earlier = [self._traces[other].spec for other in alike]
        spec = _generalise(others, earlier or self._guess(record))
        digests = {line.op for line in record.structure.lines if "::" not in line.op}
        if not digests <= host.library.templates.keys():
            raise CaptureError(
                "Two ranks of a replica traced different graphs from the same batch. Build the "
                "same model on every rank, with layers that do not depend on the rank. If one "
                "loops over a set, sort it, or give all ranks the same PYTHONHASHSEED."
            )
        with collector_paused():
            trace = trace_record(record, spec, host, self._device)
        seconds = time.perf_counter() - start
        host.library.note(seconds, "the record", self._cause(record, spec, earlier, state))
        self._traces[trace] = _Entry(record.structure, state, spec, record.varying)
        return trace

    def _guess(self, record: Record) -> list[TraceSpec]:
        """Guesses a new structure's spec: once sizes have varied, any not known as fixed will."""
        varied = [
            entry.spec.sizes
            for entry in self._traces.values()
            if any(
                is_symbolic(x) and at not in entry.packed for at, x in enumerate(entry.spec.sizes)
            )
        ]
        if not varied:
            return []
        fixed = {size for pattern in varied for size in pattern if not is_symbolic(size)}
        fixed.update(size for weight in self._host.weights.values() for size in weight.shape)
        sizes = tuple(
            size if size in fixed else symbol(record.sizes.index(size)) for size in record.sizes
        )
        return [TraceSpec(sizes, record.numbers)]

    def _cause(
        self, record: Record, spec: TraceSpec, earlier: list[TraceSpec], state: object
    ) -> str:
        if earlier:
            if spec in earlier:
                return "an operator takes another path at these sizes or numbers"
            return "a size or a number has changed for the first time"
        kept = list(self._traces.values())
        if not kept:
            return "it is the first"
        if all(entry.state != state for entry in kept):
            return "a weight's type or requires_grad, or a buffer's shape, changed"
        lines = record.structure.lines

        def shared(entry: _Entry) -> int:
            pairs = enumerate(zip(lines, entry.structure.lines, strict=False))
            return next((at for at, (new, old) in pairs if new != old), len(lines) - 1)

        module = lines[max(map(shared, kept))].context.module if lines else ""
        return f"{module or 'forward'} makes other calls"


def _generalise(records: Sequence[Record], earlier: Sequence[TraceSpec]) -> TraceSpec:
    """Returns a spec that covers all examples. Sizes that were always equal share a symbol."""
    firsts: dict[object, int] = {}
    seen: list[Any] = [*records, *earlier]
    sizes: list[Size] = []
    for index, column in enumerate(zip(*(example.sizes for example in seen), strict=True)):
        # A packed length has no relation to the batch's sizes, even where it equals one.
        is_packed = index in records[0].varying
        is_fixed = len(set(column)) == 1 and not is_packed
        sizes.append(
            column[0] if is_fixed else symbol(firsts.setdefault((column, is_packed), index))
        )
    columns = zip(*(example.numbers for example in seen), strict=True)
    numbers = [column[0] if len(set(map(repr, column))) == 1 else None for column in columns]
    return TraceSpec(tuple(sizes), tuple(numbers))
