"""Calls a step's graph on this rank's weights and microbatches."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from optimus_fx.capture.host_copies import only_reading
from optimus_fx.capture.opaque import REACHED
from optimus_fx.capture.record import Record
from optimus_fx.capture.trace import LOSS_SCALE, pooled_count
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.experts import IS_PADDING, LOADS
from optimus_fx.passes.features import KEPT
from optimus_fx.passes.segment import SEED, SIZES
from optimus_fx.runtime.features import Lookup
from optimus_fx.runtime.heap import Heap
from optimus_fx.runtime.ranks.agreement import Agreement
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.stopwatch import Stopwatch
from optimus_fx.runtime.uploads import Uploader
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.torch_private import autograd_bookkeeping

Tensor = torch.Tensor
_REDUCING = 1.5  # gloo receives as many bytes as it sends, and sums them into a new piece


@dataclass(frozen=True)
class Prepared:
    """A step that all ranks have agreed to run."""

    step: CompiledStep
    records: list[Record]
    lookups: list[Lookup]
    places: list[tuple[int, int]]  # each microbatch's replica and index, from before any move
    agreed: Agreement
    is_padding: list[bool]
    backward: bool
    waited: float  # seconds, for the last rank to bring its batch


class Results(NamedTuple):
    outputs: dict[int, Tensor]  # of the microbatches that end on this rank
    gradients: dict[int, Tensor]  # this rank's piece of each bucket
    kept: list[dict[str, Tensor]]  # the features that each microbatch computed
    reached: set[int]  # the ids of the parameters that opaque modules gave a gradient
    loads: dict[str, list[Any]]  # of the experts


class Executor:
    def __init__(self, model: nn.Module, store: ParameterStore, world: World) -> None:
        self._model, self._store, self._world = model, store, world
        self._uploader, self._heap = Uploader(world.device), Heap()

    def run(
        self, prepared: Prepared, transport: Any, steps_run: int, stopwatch: Stopwatch | None
    ) -> Results:
        store = self._store
        store.publish_masters()
        if self._world.device.type == "cpu":
            self._heap.keep(_bytes_of_a_step(prepared.step.order))
        layout = prepared.step.layout
        flats, gradients = store.zero_gradients(layout.streamed) if prepared.backward else ({}, {})
        discarded = _Discarded(gradients, layout)
        totals = [discarded if is_padding else gradients for is_padding in prepared.is_padding]
        state: dict[str, Any] = {
            "parameter": store.weights,
            "gradient": totals[0],  # in lockstep, each microbatch has its own
            "buffer": dict(self._model.named_buffers()),
            "module": _Modules(self._model),
            "bucket": store.flats,
            "bucket_gradient": flats,
            "new_total": store.zero_total,
        }
        results = Results({}, flats, [{} for _ in prepared.records], set(), defaultdict(list))
        inputs = transport, state, list(self._inputs(prepared, steps_run, totals, results))
        with self._isolated(), only_reading(state["buffer"].values()):
            graph = prepared.step.graph(self._world.rank)
            if stopwatch:
                stopwatch.mark()
            outputs, reduced = graph(*inputs, around=stopwatch)
        return results._replace(outputs=outputs, gradients=flats | reduced)

    def drain(self, prepared: Prepared, transport: Any) -> None:
        """Runs only the step's communications, so that no rank waits for a failed one."""
        store, streamed = self._store, prepared.step.layout.streamed
        state = {"bucket": store.flats, "new_total": store.zero_total}
        state["bucket_gradient"] = _Zeros(store, streamed)
        inputs = [{SIZES.kind: {SIZES.name: x}} for x in prepared.step.sizes_on(self._world.rank)]
        prepared.step.communications(self._world.rank)(transport, state, inputs)

    def _inputs(
        self, prepared: Prepared, steps_run: int, totals: list[Any], results: Results
    ) -> Iterator[dict[str, Any]]:
        device, agreed = self._world.device, prepared.agreed
        read = prepared.step.graph(self._world.rank).batch_inputs
        sizes = prepared.step.sizes_on(self._world.rank)
        cp_rank = prepared.step.layout.cp_rank(self._world.rank)

        @functools.cache
        def scalar(number: float) -> Tensor:
            return torch.full((), number, dtype=torch.float64, device=device)

        for index, record in enumerate(prepared.records):
            trace = prepared.step.microbatches[index].analysis.trace
            tensors = {**trace.inputs(record, cp_rank), **prepared.lookups[index].features}
            counts, is_padding = agreed.pooled[index], prepared.is_padding[index]
            yield {
                "batch": self._uploader.start({name: tensors[name] for name in read[index]}),
                "constant": trace.constants,
                "gradient": totals[index],
                "scalar": {
                    **{pooled_count(at).name: scalar(count) for at, count in enumerate(counts)},
                    LOSS_SCALE.name: scalar(1 / agreed.microbatches),
                    SIZES.name: sizes[index],
                    KEPT.name: results.kept[index],
                    REACHED.name: set() if is_padding else results.reached,
                    LOADS.name: results.loads,
                    IS_PADDING.name: is_padding,
                    SEED.name: hash((agreed.seed, steps_run, *prepared.places[index])),
                },
            }

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        device = self._world.device
        gpus = [device] if device.type == "cuda" else []
        with (
            torch.no_grad(),
            autograd_bookkeeping(False),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(gpus),
        ):
            yield


def _bytes_of_a_step(timeline: Timeline) -> int:
    """The most that a step on a CPU allocates at a time."""
    peak = timeline.fullest.at_peak.items()
    activations, gradients, gathered = (
        sum(size for name, size in peak if name.endswith(kind))
        for kind in ("activations", "gradients", ("kept weights", "gathered layers"))
    )
    reducing = int(_REDUCING * gradients * bool(timeline.work.reductions))
    return gradients + max(activations + gathered, reducing)


class _Modules:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __getitem__(self, path: str) -> nn.Module:
        return self._model.get_submodule(path)


class _Discarded:
    """A padding microbatch's totals. Only divided experts keep theirs, from others' tokens."""

    def __init__(self, totals: dict[str, Tensor], layout: Layout) -> None:
        self._totals, self._layout = totals, layout

    def __getitem__(self, name: str) -> Tensor:
        is_kept = self._layout.parameters[name].ep > 1
        return self._totals[name] if is_kept else torch.zeros_like(self._totals[name])


class _Zeros:
    """Allocates zero gradients one at a time, since the step may have run out of memory."""

    def __init__(self, store: ParameterStore, streamed: Collection[int]) -> None:
        self._store, self._streamed = store, streamed

    def __getitem__(self, bucket: int) -> Tensor:
        return self._store.zero_total(bucket, bucket not in self._streamed)
