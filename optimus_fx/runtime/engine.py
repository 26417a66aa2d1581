"""Runs steps on live ranks: agrees on what to run, compiles it if new, and calls the graph."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from optimus_fx.batch import Microbatch
from optimus_fx.capture.cache import MAX_TRACES, TraceCache
from optimus_fx.capture.loss import LabelCounts
from optimus_fx.capture.trace import Trace
from optimus_fx.compiler import Analysis, CompiledStep, analyse, lower, tries_kernels
from optimus_fx.cost.hardware import assumed, capacity
from optimus_fx.cost.model import CostModel
from optimus_fx.partitioner.partition import covers
from optimus_fx.passes.interleave import channel
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.plan import NO_PLAN, Plan
from optimus_fx.planner.layouts import choose_llm, empty_layout, plan_layout
from optimus_fx.planner.ranking import request_of
from optimus_fx.runtime.agreement import (
    Report,
    check_graphs,
    check_reports,
    fingerprint,
    loss_scalars,
    replica_sizes,
)
from optimus_fx.runtime.links import measure_links
from optimus_fx.runtime.parameters import ParameterStore
from optimus_fx.runtime.profile import time_segments
from optimus_fx.runtime.rehearsal import Rehearsal
from optimus_fx.runtime.world import World
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import retime, schedule
from optimus_fx.workload import make_work

_MAX_PROGRAMS = 32
_MORE_RECOMPUTE = {"none": "selective", "selective": "full"}


@dataclass(frozen=True)
class Prepared:
    """A step that all ranks have agreed to run."""

    step: CompiledStep
    module: GraphModule
    microbatches: list[Microbatch]
    reports: list[Report]  # one for each replica
    backward: bool


class Engine:
    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        self.model = model
        self.world = world
        self.layout = empty_layout(plan, world.size)
        self.store = ParameterStore(model, world)
        self.steps_run = 0
        self._plan = plan
        self._traces = TraceCache(model, world.device)
        self._costs = CostModel(assumed(world.device.type, world.size, 1, 1), world.device)
        self._synced: frozenset[int] = frozenset()
        self._programs: OrderedDict[object, tuple[CompiledStep, GraphModule]] = OrderedDict()
        self._analyse = functools.lru_cache(MAX_TRACES)(functools.partial(analyse, plan=plan))
        self._choices = KernelChoices(world.device) if tries_kernels(plan, world.device) else None
        self._lower = functools.lru_cache(MAX_TRACES)(
            lambda analysis: lower(analysis, self.layout, plan, world.device, self._choices)
        )
        self._may_recompute = plan.recompute == "auto"
        self._is_promised = False
        self._ranking = ""
        self._form_replicas()

    def promise_replica_size(self) -> int:
        """Once the user has sharded data by it, the planner may not choose another."""
        self._is_promised = True
        return self.layout.llm.size

    def _form_replicas(self) -> None:
        world, size = self.world, self.layout.llm.size
        replicas = [tuple(range(first, first + size)) for first in range(0, world.size, size)]
        self._replica = replicas[world.rank // size]
        world.make_groups("host", replicas)

    def _choose_llm(self, microbatches: list[Microbatch], reports: Sequence[Report]) -> None:
        """Collective. Only ranks that were given the same batch can form a replica."""
        world = self.world
        is_promised = any(world.exchange(self._is_promised, world.everyone))
        sizes = [1] if is_promised else replica_sizes(reports)

        def choose() -> Any:
            if world.rank:
                return None
            # It plans for training, even if the first call is to evaluate.
            trains = any(parameter.requires_grad for parameter in self.store.parameters.values())
            found = self._traces.find(microbatches, backward=trains)
            analyses = [self._analyse(trace) for trace, _ in found]
            prefers_replicas = self._plan is NO_PLAN
            return choose_llm(
                world.size, analyses, self._plan, world.device, sizes, prefers_replicas
            )

        self._plan, self._ranking = world.agree(choose)[0]
        if self._ranking and not world.rank:
            print(self._ranking, file=sys.stderr)
        self.layout = empty_layout(self._plan, world.size)
        self._form_replicas()

    def prepare(self, cut: Callable[[], list[Microbatch]], backward: bool) -> Prepared:
        """Collective. `cut()` returns the microbatches; what it raises is raised on all ranks."""
        microbatches: list[Microbatch] = []
        traces: list[Trace] = []

        def report() -> Report:
            microbatches.extend(cut())
            self.store.relink()
            found = self._traces.find(microbatches, backward)
            traces.extend(trace for trace, _ in found)
            return self._report(microbatches, traces, [counts for _, counts in found], backward)

        reports = self.world.agree(report)
        if self._plan.llm is None:
            self._choose_llm(microbatches, reports)
        check_reports(reports, self.layout.llm.size)
        key = tuple(traces), backward
        is_new = self._update_synced() or not all(report.is_compiled for report in reports)
        if is_new:
            self._extend_layout(traces)
            self._update_synced()
            self._compile(traces, backward)
        self._programs.move_to_end(key)
        if len(self._programs) > _MAX_PROGRAMS:
            self._programs.popitem(last=False)
        of_replicas = reports[:: len(self._replica)]
        prepared = Prepared(*self._programs[key], microbatches, of_replicas, backward)
        if is_new and self.world.device.type == "cuda" and self.world.size > 1:
            self.world.agree(lambda: self.rehearse(prepared))
        return prepared

    def run(self, prepared: Prepared) -> torch.Tensor:
        """Collective. Returns the loss of all replicas' microbatches."""
        world, reports = self.world, prepared.reports
        flats, gradients = self.store.zero_gradients(self._synced if prepared.backward else ())
        losses, reduced = self._call(prepared, world, flats, gradients)
        if prepared.backward:
            names = list(self.store.parameters)
            reached = {name for i, name in enumerate(names) if any(r.gradients[i] for r in reports)}
            self.store.add_gradients(flats | reduced, reached)
            self.steps_run += 1
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=world.device))
        mean = world.sum(total) / sum(len(report.labels) for report in reports)
        return mean.to(reports[0].loss_dtype)

    def _call(self, prepared: Prepared, transport: Any, flats: Any, gradients: Any) -> Any:
        device, reports = self.world.device, prepared.reports
        state = {
            "parameter": self.store.weights,
            "gradient": gradients,
            "buffer": dict(self.model.named_buffers()),
            "bucket": self.store.flats,
            "bucket_gradient": flats,
        }
        scalars = {
            name: torch.full((), number, dtype=torch.float64, device=device)
            for name, number in loss_scalars(reports).items()
        }
        stream = reports[0].seed, self.steps_run, self._replica[0] // len(self._replica)
        inputs = [
            {
                "batch": {
                    k: t.to(device, non_blocking=True) for k, t in microbatch.tensors.items()
                },
                "constant": analysis.trace.constants,
                "scalar": {**scalars, "seed": hash((*stream, index))},
            }
            for index, (microbatch, analysis) in enumerate(
                zip(prepared.microbatches, prepared.step.analyses, strict=True)
            )
        ]
        gpus = [device] if device.type == "cuda" else []
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(gpus),
        ):
            return prepared.module(transport, state, inputs)

    def rehearse(self, prepared: Prepared) -> None:
        """Run the graph once with no communication, and keep nothing."""
        totals = self.store.zero_gradients(self._synced if prepared.backward else ())
        self._call(prepared, Rehearsal(self.world.device), *totals)

    def calibrate(self, prepared: Prepared) -> None:
        """Collective. Profiles a rehearsal. Each program is scheduled again when next used."""
        timeline = prepared.step.timeline
        whole = retime(timeline.work, replace(timeline.choice, slices=False))
        step = replace(prepared.step, timeline=whole)
        module = step.graph_module(self.world.rank)
        rehearse = functools.partial(self.rehearse, replace(prepared, module=module))
        self.world.exchange(None, self.world.everyone)  # all start together, as in a step
        profiles = self.world.agree(lambda: time_segments(step, module, rehearse))
        # Ranks wait for each other, so the slowest one's times are those that count.
        for signature in set().union(*profiles):
            self._costs.profile[signature] = max(own.get(signature, 0.0) for own in profiles)
        self._programs.clear()

    def _report(
        self,
        microbatches: list[Microbatch],
        traces: list[Trace],
        labels: list[LabelCounts],
        backward: bool,
    ) -> Report:
        parameters = self.store.parameters
        reached = frozenset().union(*(trace.gradients for trace in traces))
        may_share_batch = len(self._replica) > 1 or self._plan.llm is None
        return Report(
            backward=backward,
            trainable=bytes(parameter.requires_grad for parameter in parameters.values()),
            training=bytes(module.training for module in self.model.modules()),
            checksums=[m.checksums() for m in microbatches] if may_share_batch else [],
            labels=labels,
            single_only=next(filter(None, (trace.single_only for trace in traces)), None),
            gradients=bytes(name in reached for name in parameters),
            loss_dtype=traces[0].loss_dtype,
            seed=torch.initial_seed(),
            is_compiled=(tuple(traces), backward) in self._programs,
        )

    def _update_synced(self) -> bool:
        """A bucket is synced from the time that any of it trains. Says whether one joined."""
        trainable = {name for name, item in self.store.parameters.items() if item.requires_grad}
        synced = self._synced | self.layout.buckets_with(trainable)
        has_grown, self._synced = synced != self._synced, synced
        if has_grown:
            self._programs.clear()
        return has_grown

    def _extend_layout(self, traces: Sequence[Trace]) -> None:
        """One rank plans for all, as often as some replica uses something that has no place."""
        world = self.world

        def uncovered_size() -> int:
            analyses = [self._analyse(trace) for trace in traces]
            uncovered = (one for one in analyses if not covers(self.layout, one.flow, one.part_of))
            return max((len(one.part_of) for one in uncovered), default=0)

        def plan(planner: int) -> Any:
            if world.rank != planner:
                return None
            analyses = [self._analyse(trace) for trace in traces]
            return plan_layout(self.layout, analyses, self._plan, self._costs, world.device)

        while any(sizes := world.agree(uncovered_size)):
            if not self.layout.parts:
                if self.layout.llm.size > 1:
                    world.make_channels()
                links = measure_links(world, self.layout, self._costs.hardware.links)
                self._costs.hardware = replace(self._costs.hardware, links=links)
            planner = sizes.index(max(sizes))
            self.layout = world.agree(functools.partial(plan, planner))[planner]
            world.make_groups("tensor", self.layout.tensor_groups())
            world.make_groups("data", map(self.layout.holders, self.layout.buckets))
            self.store.adopt(self.layout)

    def _choose_kernels(self, analyses: Sequence[Analysis]) -> None:
        """Collective. A kept kernel can change what the next one is given, so it repeats."""

        def lower_all() -> None:
            for analysis in analyses:
                self._lower(analysis)

        while self._choices is not None:
            self.world.agree(lower_all)
            if not self._choices.settle(self.world.agree):
                return
            self._lower.cache_clear()

    def _compile(self, traces: Sequence[Trace], backward: bool) -> None:
        """A replica's first rank schedules; each rank verifies, and writes its own graph."""
        world, first = self.world, self._replica[0]
        key = tuple(traces), backward
        is_new = not all(world.exchange(key in self._programs, self._replica))
        analyses = [self._analyse(trace) for trace in traces]
        self._choose_kernels(analyses)
        shared: list[Any] = [None]

        request = request_of(self._plan, capacity(world.device))
        may_recompute_more = self._may_recompute and self.layout.recompute in _MORE_RECOMPUTE

        def schedule_replica() -> tuple[list[int], int]:
            segments, excess = [self._lower(analysis) for analysis in analyses], 0
            if is_new and world.rank == first:
                work = make_work(segments, self.layout, self._costs, self._synced, backward)
                timeline = schedule(work, request)
                if not may_recompute_more:
                    check_memory(timeline, self._plan.memory_limit)
                shared[0] = work, timeline.choice
                excess = timeline.excess(request.memory_limit)
            return [fingerprint(own) for own in segments], excess

        def write_graph() -> None:
            if is_new:
                segments = [self._lower(analysis) for analysis in analyses]
                context = self._plan, self.layout, self._costs, world.device
                step = CompiledStep(*context, analyses, segments, retime(*scheduled), self._ranking)
                self._programs[key] = step, step.graph_module(world.rank)

        fingerprints, excesses = zip(*world.agree(schedule_replica), strict=True)
        check_graphs(fingerprints, len(self._replica))
        if may_recompute_more and any(excesses):  # this step is larger than the one planned for
            self.layout = replace(self.layout, recompute=_MORE_RECOMPUTE[self.layout.recompute])
            self._lower.cache_clear()
            self._programs.clear()
            return self._compile(traces, backward)
        scheduled = world.exchange(shared[0], self._replica)[0]
        world.agree(write_graph)
        if is_new:
            sends = (task for task in self._programs[key][0].program.tasks if task.kind == "send")
            world.connect((first + t.ranks[0], first + t.ranks[1], channel(t)) for t in sends)
