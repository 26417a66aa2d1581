"""Runs steps on live ranks: agrees on what to run, compiles it if new, and calls the graph."""

import functools
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from optimus_fx.batch import Microbatch
from optimus_fx.capture.cache import Found, TraceCache
from optimus_fx.capture.trace import Trace
from optimus_fx.compiler import CompiledStep
from optimus_fx.cost.hardware import assumed
from optimus_fx.cost.model import CostModel
from optimus_fx.lengths import LENGTH
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import covers
from optimus_fx.passes.features import KEPT
from optimus_fx.passes.segment import Segment
from optimus_fx.plan import NO_PLAN, Plan
from optimus_fx.planner.layouts import choose_llm, empty_layout, plan_layout
from optimus_fx.runtime.agreement import Report, check_reports, loss_scalars, replica_sizes
from optimus_fx.runtime.features import FeatureCache, Lookup
from optimus_fx.runtime.links import measure_links
from optimus_fx.runtime.lowerings import Lowerings, Variant, rounded_up
from optimus_fx.runtime.parameters import ParameterStore
from optimus_fx.runtime.profile import time_segments
from optimus_fx.runtime.programs import Programs, StepKey
from optimus_fx.runtime.rehearsal import Rehearsal
from optimus_fx.runtime.world import World
from optimus_fx.schedule.dispatch import collector_paused
from optimus_fx.schedule.search import retime
from optimus_fx.torch_private import tree_map_only


@dataclass(frozen=True)
class Prepared:
    """A step that all ranks have agreed to run."""

    step: CompiledStep
    module: Callable[..., Any]
    microbatches: list[Microbatch]
    lengths: list[int | None]  # of those whose trace is for any length
    lookups: list[Lookup]
    reports: list[Report]  # one for each replica
    backward: bool


class Engine:
    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        self.model = model
        self.world = world
        self.store = ParameterStore(model, world)
        self.features = FeatureCache(plan.encoder_cache) if plan.encoder_cache else None
        self.steps_run = 0
        self._plan = plan
        self._traces = TraceCache(model, world.device)
        self._costs = CostModel(assumed(world.device.type, world.size, 1, 1), world.device)
        self._synced: frozenset[int] = frozenset()
        self._lowerings = Lowerings(plan, empty_layout(plan, world.size), self._costs, world.device)
        self._analyse = self._lowerings.analysis
        self._programs = Programs(plan, world, self._lowerings, self._costs, self._traces)
        self._covered: weakref.WeakSet[Trace] = weakref.WeakSet()
        self._rehearsed: weakref.WeakKeyDictionary[Segment, set[int | None]] = (
            weakref.WeakKeyDictionary()
        )
        self._is_promised = False
        self._form_replicas()

    @property
    def layout(self) -> Layout:
        return self._lowerings.layout

    @layout.setter
    def layout(self, layout: Layout) -> None:
        self._lowerings.layout = layout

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
            analyses = [self._analyse(one.trace) for one in found]
            prefers_replicas = self._plan is NO_PLAN
            return choose_llm(
                world.size, analyses, self._plan, world.device, sizes, prefers_replicas
            )

        self._plan, ranking = world.agree(choose)[0]
        self._programs.plan, self._programs.ranking = self._plan, ranking
        if ranking and not world.rank:
            print(ranking, file=sys.stderr)
        self.layout = empty_layout(self._plan, world.size)
        self._form_replicas()

    def prepare(self, cut: Callable[[], list[Microbatch]], backward: bool) -> Prepared:
        """Collective. `cut()` returns the microbatches; what it raises is raised on all ranks."""
        microbatches: list[Microbatch] = []
        found: list[Found] = []
        lookups: list[Lookup] = []
        variants: list[Variant] = []

        def report() -> Report:
            microbatches.extend(cut())
            self.store.relink()
            found.extend(self._traces.find(microbatches, backward))
            for microbatch, (trace, _, length) in zip(microbatches, found, strict=True):
                lookups.append(self._look_up(trace, microbatch))
                variants.append(Variant(trace, lookups[-1].hits, rounded_up(length)))
            return self._report(microbatches, found, (tuple(variants), backward))

        reports = self.world.agree(report)
        if self.features and any(report.has_stale_features for report in reports):
            self.features.clear()
            return self.prepare(lambda: microbatches, backward)
        if self._plan.llm is None:
            self._choose_llm(microbatches, reports)
        check_reports(reports, self.layout.llm.size)
        key = tuple(variants), backward
        is_new = self._update_synced() or not all(report.is_compiled for report in reports)
        if is_new:
            self._extend_layout([one.trace for one in found])
            self._update_synced()
            with collector_paused():
                compiled = self._programs.compile(key, self._replica, self._synced)
        else:
            compiled = self._programs.find(key)
        if compiled is None:
            return self.prepare(lambda: microbatches, backward)
        lengths, of_replicas = [one.length for one in found], reports[:: len(self._replica)]
        prepared = Prepared(*compiled, microbatches, lengths, lookups, of_replicas, backward)
        if is_new and self.world.device.type == "cuda" and self.world.size > 1:
            self.world.agree(lambda: self._rehearse_new_kernels(prepared))
        return prepared

    def _look_up(self, trace: Trace, microbatch: Microbatch) -> Lookup:
        if self.features is None:
            return Lookup()
        return self.features.look_up(self._analyse(trace).frozen, microbatch)

    def run(self, prepared: Prepared) -> torch.Tensor:
        """Collective. Returns the loss of all replicas' microbatches."""
        world, reports = self.world, prepared.reports
        flats, gradients = self.store.zero_gradients(self._synced if prepared.backward else ())
        losses, reduced, kept = self._call(prepared, world, flats, gradients)
        self._cache_features(prepared.lookups, kept)
        if prepared.backward:
            names = list(self.store.parameters)
            reached = {name for i, name in enumerate(names) if any(r.gradients[i] for r in reports)}
            self.store.add_gradients(flats | reduced, reached)
            self.steps_run += 1
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=world.device))
        mean = world.sum(total) / sum(len(report.labels) for report in reports)
        return mean.to(reports[0].loss_dtype)

    def _cache_features(self, lookups: list[Lookup], kept: list[dict[str, torch.Tensor]]) -> None:
        """Collective, in a replica."""
        if self.features is None:
            return
        if any(lookup.hits != set(lookup.keys) for lookup in lookups):
            own = tree_map_only(torch.Tensor, torch.Tensor.cpu, kept)
            of_ranks = self.world.exchange(own, self._replica)
            kept = [dict(ChainMap(*of_microbatch)) for of_microbatch in zip(*of_ranks, strict=True)]
        self.features.update(lookups, kept)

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
        kept: list[dict[str, torch.Tensor]] = [{} for _ in prepared.microbatches]
        inputs = []
        for index, microbatch in enumerate(prepared.microbatches):
            tensors = {**microbatch.tensors, **prepared.lookups[index].features}
            own = {LENGTH.name: prepared.lengths[index], KEPT.name: kept[index]}
            inputs.append(
                {
                    "batch": {name: t.to(device, non_blocking=True) for name, t in tensors.items()},
                    "constant": prepared.step.analyses[index].trace.constants,
                    "scalar": {**scalars, **own, "seed": hash((*stream, index))},
                }
            )
        gpus = [device] if device.type == "cuda" else []
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng(gpus),
        ):
            return *prepared.module(transport, state, inputs), kept

    def rehearse(self, prepared: Prepared) -> None:
        """Run the graph once with no communication, and keep nothing."""
        totals = self.store.zero_gradients(self._synced if prepared.backward else ())
        self._call(prepared, Rehearsal(self.world.device), *totals)

    def _rehearse_new_kernels(self, prepared: Prepared) -> None:
        """A kernel's first load can block behind a receive that is waiting."""
        step, is_needed = prepared.step, False
        for verb, task in step.program.actions[self.world.rank - self._replica[0]]:
            if verb == "run" and task.microbatch is not None:
                segment = step.segments[task.microbatch][task.index]
                length = rounded_up(prepared.lengths[task.microbatch])
                lengths = self._rehearsed.setdefault(segment, set())
                is_needed |= length not in lengths
                lengths.add(length)
        if is_needed:
            self.rehearse(prepared)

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
        self._lowerings.clear_costs()
        self._programs.clear()

    def _report(self, microbatches: list[Microbatch], found: list[Found], key: StepKey) -> Report:
        parameters, traces = self.store.parameters, [one.trace for one in found]
        reached = frozenset().union(*(trace.gradients for trace in traces))
        may_share_batch = len(self._replica) > 1 or self._plan.llm is None
        return Report(
            backward=key[1],
            trainable=bytes(parameter.requires_grad for parameter in parameters.values()),
            training=bytes(module.training for module in self.model.modules()),
            checksums=[m.checksums() for m in microbatches] if may_share_batch else [],
            labels=[one.labels for one in found],
            single_only=next(filter(None, (trace.single_only for trace in traces)), None),
            gradients=bytes(name in reached for name in parameters),
            loss_dtype=traces[0].loss_dtype,
            seed=torch.initial_seed(),
            is_compiled=self._programs.find(key) is not None,
            has_stale_features=self._has_stale_features(),
        )

    def _has_stale_features(self) -> bool:
        if self.features is None:
            return False
        frozen = [item for item in self.store.parameters.values() if not item.requires_grad]
        return self.features.is_stale([*frozen, *self.model.buffers()], self.store.assignments)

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
            analyses = [self._analyse(trace) for trace in traces if trace not in self._covered]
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
            self._has_stale_features()  # so that cutting the weights into pieces is no change
        self._covered.update(traces)
