"""Runs steps on live ranks: agrees on what to run, compiles it if new, and calls the graph."""

import time
import weakref
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from optimus_fx.batch import Microbatch
from optimus_fx.capture.cache import Found, TraceCache
from optimus_fx.capture.trace import Trace
from optimus_fx.compiler import CompiledStep
from optimus_fx.cost.hardware import Links, assumed
from optimus_fx.cost.model import Correction, CostModel, Timings
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.segment import Segment
from optimus_fx.plan import Plan, is_reproducible
from optimus_fx.planner.layouts import empty_layout
from optimus_fx.report.measured import Measured
from optimus_fx.runtime.execution import Executor, Prepared
from optimus_fx.runtime.features import FeatureCache, Lookup
from optimus_fx.runtime.lowerings import Lowerings, Variant, rounded_up
from optimus_fx.runtime.placing import Placer
from optimus_fx.runtime.programs import Programs, StepKey
from optimus_fx.runtime.ranks.agreement import Report, check_reports
from optimus_fx.runtime.ranks.rehearsal import Rehearsal
from optimus_fx.runtime.ranks.relay import Relay
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.learning import Learner, Sample
from optimus_fx.runtime.timing.probes import LinkProbe
from optimus_fx.runtime.timing.profiling import gather_measurements
from optimus_fx.runtime.timing.stopwatch import Stopwatch, Totals, summed, totals_of
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.schedule.dispatch import collector_paused
from optimus_fx.schedule.search import retime
from optimus_fx.torch_private import is_profiler_running, tree_map_only


class Engine:
    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        self.model, self.world = model, world
        self.store = ParameterStore(model, world, plan.dtype)
        self.features = FeatureCache(plan.encoder_cache) if plan.encoder_cache else None
        hardware = assumed(world.device.type, world.size, 1, 1)
        self.costs = CostModel(hardware, None if is_reproducible() else world.device)
        self.learner = Learner(world)
        self.steps_run = 0
        self.measured: Measured | None = None
        self._executor, self._probe = Executor(model, self.store, world), LinkProbe(world)
        self._traces = TraceCache(model, world.device, plan.dtype)
        self._lowerings = Lowerings(plan, empty_layout(plan, world.size), self.costs, world.device)
        self._analyse = self._lowerings.analysis
        self._programs = Programs(plan, world, self._lowerings, self.costs, self._traces)
        self.placer = Placer(
            world, self.store, self.costs, self._traces, self._lowerings, self._programs
        )
        self._rehearsed: weakref.WeakKeyDictionary[Segment, set[int | None]] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def layout(self) -> Layout:
        return self._lowerings.layout

    def state(self) -> dict[str, tuple[str | None, torch.Tensor]]:
        """The tensors of the model's state dict, each with its name if it is a parameter."""
        names = {id(parameter): name for name, parameter in self.store.parameters.items()}
        items = self.model.state_dict(keep_vars=True).items()
        return {key: (names.get(id(item)), item) for key, item in items if torch.is_tensor(item)}

    def use_timings(self, timings: Timings) -> None:
        """Each program is scheduled again when it is next used."""
        self.costs.timings, self.placer.knows_links = timings, True
        self._lowerings.clear_costs()
        self._programs.clear()
        self.learner.forget()

    def prepare(
        self, cut: Callable[[], list[Microbatch]], backward: bool, profile: bool = False
    ) -> Prepared:
        """Collective. `cut()` returns the microbatches; what it raises is raised on all ranks."""
        microbatches: list[Microbatch] = []
        found: list[Found] = []
        lookups: list[Lookup] = []
        variants: list[Variant] = []
        ready: list[float] = []

        def report() -> Report:
            microbatches.extend(cut())
            self.store.relink()
            found.extend(self._traces.find(microbatches, backward))
            for microbatch, (trace, _, length) in zip(microbatches, found, strict=True):
                lookups.append(self._look_up(trace, microbatch))
                variants.append(Variant(trace, lookups[-1].hits, rounded_up(length)))
            own = self._report(microbatches, found, (tuple(variants), backward), profile)
            ready.append(time.perf_counter())
            return own

        reports = self.world.agree(report)
        waited = time.perf_counter() - ready[0]
        if self.features and any(report.has_stale_features for report in reports):
            self.features.clear()
            return self.prepare(lambda: microbatches, backward, profile)
        if self.placer.plan.llm is None:
            self.placer.choose_llm(microbatches, reports)
        check_reports(reports, self.layout.llm.size)
        key = tuple(variants), backward
        is_new = self.placer.update_synced() or not all(report.is_compiled for report in reports)
        if is_new:
            self.placer.extend([one.trace for one in found])
            self._note_frozen_weights()  # so that cutting the weights into pieces is no change
            with collector_paused():
                compiled = self._programs.compile(key, self.placer.replica, self.store.synced)
        else:
            compiled = self._programs.find(key)
        if compiled is None:
            return self.prepare(lambda: microbatches, backward, profile)
        prepared = Prepared(
            *compiled,
            microbatches=microbatches,
            lengths=[one.length for one in found],
            lookups=lookups,
            reports=reports[:: len(self.placer.replica)],
            backward=backward,
            is_profiled=any(report.is_profiled for report in reports),
            waited=0.0 if is_new else waited,
        )
        if is_new and self.world.device.type == "cuda" and self.world.size > 1:
            self.world.agree(lambda: self._rehearse_new_kernels(prepared))
        return prepared

    def _look_up(self, trace: Trace, microbatch: Microbatch) -> Lookup:
        if self.features is None:
            return Lookup()
        return self.features.look_up(self._analyse(trace).frozen, microbatch)

    def run(self, prepared: Prepared) -> torch.Tensor:
        """Collective. Returns the loss of all replicas' microbatches."""
        world, reports, relay = self.world, prepared.reports, Relay(self.world, prepared.step)
        learns = prepared.backward and self.learner.is_due(self.steps_run)
        is_timed = learns or prepared.is_profiled or is_profiler_running()
        stopwatch = Stopwatch(world.device) if is_timed else None
        results = relay.run(
            lambda: self._executor.run(prepared, relay, self.steps_run, stopwatch),
            lambda: self._executor.drain(prepared, relay),
        )
        self._cache_features(prepared.lookups, results.kept)
        total = sum(results.losses, torch.zeros((), dtype=torch.float64, device=world.device))
        mean = world.sum(total) / sum(len(report.labels) for report in reports)
        if stopwatch and prepared.is_profiled:
            self.measured = gather_measurements(world, prepared, stopwatch.times(), self._probe)
        if stopwatch and learns:
            self._learn(prepared.step, stopwatch.times())
        if prepared.backward:
            names = list(self.store.parameters)
            reached = {name for i, name in enumerate(names) if any(r.gradients[i] for r in reports)}
            self.store.add_gradients(results.gradients, reached)
            self.steps_run, self.placer.has_trained = self.steps_run + 1, True
        return mean.to(reports[0].loss_dtype)

    def _learn(self, step: CompiledStep, times: Sequence[float]) -> None:
        sample = Sample(totals_of(step, self.world.rank, times), times[-1] - times[0])
        if lesson := self.learner.learn(self.steps_run, sample, step, self.placer.replica):
            self.use_timings(replace(self.costs.timings.corrected(lesson[0]), links=lesson[1]))

    def _cache_features(self, lookups: list[Lookup], kept: list[dict[str, torch.Tensor]]) -> None:
        """Collective, in a replica."""
        if self.features is None:
            return
        if any(lookup.hits != set(lookup.keys) for lookup in lookups):
            own = tree_map_only(torch.Tensor, torch.Tensor.cpu, kept)
            of_ranks = self.world.exchange(own, self.placer.replica)
            kept = [dict(ChainMap(*of_microbatch)) for of_microbatch in zip(*of_ranks, strict=True)]
        self.features.update(lookups, kept)

    def rehearse(self, prepared: Prepared, stopwatch: Stopwatch | None = None) -> None:
        """Run the graph once with no communication, and keep nothing."""
        self._executor.run(prepared, Rehearsal(self.world.device), self.steps_run, stopwatch)

    def _rehearse_new_kernels(self, prepared: Prepared) -> None:
        """A kernel's first load can block behind a receive that is waiting."""
        step, is_needed = prepared.step, False
        for verb, task in step.actions(self.world.rank):
            if verb == "run" and task.microbatch is not None:
                length = rounded_up(prepared.lengths[task.microbatch])
                lengths = self._rehearsed.setdefault(step.segment(task), set())
                is_needed |= length not in lengths
                lengths.add(length)
        if is_needed:
            self.rehearse(prepared)

    def calibrate(self, prepared: Prepared) -> None:
        """Collective. Times a rehearsal, whose kernels are whole and meet no communication."""
        world, timeline = self.world, prepared.step.timeline
        links = Links(*(replace(link, slowdown=0.0) for link in vars(timeline.work.links).values()))
        whole = retime(replace(timeline.work, links=links), replace(timeline.choice, slices=False))
        step = replace(prepared.step, timeline=whole)

        def measure() -> Totals:
            stopwatch = Stopwatch(world.device)
            self.rehearse(replace(prepared, step=step), stopwatch)
            return totals_of(step, world.rank, stopwatch.times())

        world.exchange(None, world.everyone)  # all start together, as in a step
        totals = world.agree(measure)
        correction = Correction.of(summed(totals[rank] for rank in self.placer.replica))
        self.use_timings(self.costs.timings.corrected(correction))

    def _report(
        self, microbatches: list[Microbatch], found: list[Found], key: StepKey, profile: bool
    ) -> Report:
        parameters, traces = self.store.parameters, [one.trace for one in found]
        reached = frozenset().union(*(trace.gradients for trace in traces))
        may_share_batch = len(self.placer.replica) > 1 or self.placer.plan.llm is None
        return Report(
            trainable=bytes(parameter.requires_grad for parameter in parameters.values()),
            training=bytes(module.training for module in self.model.modules()),
            checksums=[m.checksums() for m in microbatches] if may_share_batch else [],
            labels=[one.labels for one in found],
            single_only=next(filter(None, (trace.single_only for trace in traces)), None),
            gradients=bytes(name in reached for name in parameters),
            loss_dtype=traces[0].loss_dtype,
            seed=torch.initial_seed(),
            is_compiled=self._programs.find(key) is not None,
            has_stale_features=self._note_frozen_weights(),
            is_profiled=profile,
        )

    def _note_frozen_weights(self) -> bool:
        """Returns whether cached features are stale."""
        if self.features is None:
            return False
        frozen = [item for item in self.store.parameters.values() if not item.requires_grad]
        return self.features.note_weights([*frozen, *self.model.buffers()], self.store.assignments)
