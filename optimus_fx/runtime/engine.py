"""Runs steps on live ranks: agrees on what to run, has it compiled if new, and calls the graph."""

import logging
import sys
import time
import weakref
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from optimus_fx.capture.batch import LIST_ADVICE, Microbatch
from optimus_fx.capture.record import Record
from optimus_fx.clock import is_reproducible
from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.compiler.compiler import Compiler
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.hardware import Links
from optimus_fx.cost.model import Correction, Timings
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.interleave import channel
from optimus_fx.passes.segment import Segment
from optimus_fx.plan import Plan
from optimus_fx.runtime.execution import Executor, Prepared, Results
from optimus_fx.runtime.features import FeatureCache, Lookup
from optimus_fx.runtime.ranks.agreement import (
    Report,
    Start,
    begin_step,
    check_reports,
    check_starts,
    replica_counts,
    replica_sizes,
)
from optimus_fx.runtime.ranks.null_transport import NullTransport
from optimus_fx.runtime.ranks.step_transport import StepTransport
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.records import StepRecords
from optimus_fx.runtime.timing import learning
from optimus_fx.runtime.timing.links import measure_links
from optimus_fx.runtime.timing.probes import LinkProbe
from optimus_fx.runtime.timing.profiling import Measured, gather_measurements
from optimus_fx.runtime.timing.stopwatch import Stopwatch, Totals, summed, totals_of
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.schedule.search import retime
from optimus_fx.storage.chunks import Stored
from optimus_fx.torch_private import is_profiler_running, tree_map_only

logger = logging.getLogger("optimus_fx")


@dataclass
class _PendingStep:
    """This rank's state while `Engine.prepare` runs."""

    backward: bool
    profile: bool
    is_dry: bool  # only compiled or timed, so it does not count as a step
    microbatches: list[Microbatch]
    is_idle: bool  # the microbatches are borrowed from another replica
    records: list[Record] = field(default_factory=list)
    traced: list[TracedMicrobatch] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    step: CompiledStep | None = None
    ready: float = 0.0  # when this rank finished its report


class Engine:
    def __init__(self, model: nn.Module, plan: Plan, world: World) -> None:
        self.model, self.world = model, world
        self.compiler = Compiler(model, plan, world.device, world.size)
        self.store = ParameterStore(model, world, plan.dtype)
        self.features = FeatureCache(plan.encoder_cache) if plan.encoder_cache else None
        self.learner = learning.Learner(world)
        self.steps_run = 0
        self.measured: Measured | None = None
        self._executor, self._probe = Executor(model, self.store, world), LinkProbe(world)
        self._has_trained = self._is_promised = self._has_warned = False
        self._knows_links = is_reproducible()
        self._launched: weakref.WeakKeyDictionary[Segment, set[object]] = (
            weakref.WeakKeyDictionary()
        )
        self._form_replicas()

    @property
    def layout(self) -> Layout:
        return self.compiler.layout

    def state(self) -> dict[str, tuple[str | None, torch.Tensor]]:
        """The tensors of the model's state dict, each with its name if it is a parameter."""
        names = {id(parameter): name for name, parameter in self.store.parameters.items()}
        items = self.model.state_dict(keep_vars=True).items()
        return {key: (names.get(id(item)), item) for key, item in items if torch.is_tensor(item)}

    def use_timings(self, timings: Timings) -> None:
        self.compiler.use_timings(timings)
        self._knows_links = True
        self.learner.forget()

    def promise_replica_size(self) -> int:
        """Fixes and returns the replica size, since the user may shard data by it."""
        self._is_promised = True
        return self.layout.llm.size

    def can_take(self, layout: Layout) -> bool:
        """Whether `take` is safe. After a step, optimizer state may have the old shards' shapes."""
        is_free = not self._is_promised or layout.llm.size == self.layout.llm.size
        return bool(layout.parts) and (layout == self.layout or (is_free and not self._has_trained))

    def take(self, layout: Layout, weights: Mapping[str, Stored]) -> None:
        """Collective. Switches to an earlier run's layout, reading `weights` again if needed."""
        if layout != self.layout:
            self.store.unplace(weights)
            self._adopt(layout)
            self._form_replicas()

    def _form_replicas(self) -> None:
        world, size = self.world, self.layout.llm.size
        replicas = [tuple(range(first, first + size)) for first in range(0, world.size, size)]
        self.replica = replicas[world.rank // size]
        world.make_groups("host", replicas)

    def _adopt(self, layout: Layout) -> None:
        """Collective."""
        if layout.llm.size > 1:
            self.world.make_channels()
        self.world.make_groups("tensor", layout.tensor_groups())
        self.world.make_groups("data", map(layout.holders, layout.buckets))
        self.compiler.use_layout(layout)
        self.world.agree(lambda: self.store.adopt(layout))

    def prepare(
        self,
        cut: Callable[[], list[Microbatch]],
        backward: bool,
        profile: bool = False,
        is_dry: bool = False,
        uncut: Callable[[], list[Microbatch]] | None = None,
    ) -> Prepared:
        """Collective. Compiles a step of the microbatches of `cut()`, whose errors all ranks raise.
        It uses `uncut()` instead if cutting a dict would change the result."""
        world, arrived = self.world, time.perf_counter()
        microbatches, is_idle = begin_step(world, cut, self.store.take_changes())
        waited = time.perf_counter() - arrived  # for a rank whose loader is late
        pending = _PendingStep(backward, profile, is_dry, microbatches, is_idle)
        if self.compiler.plan.llm is None:
            self._choose_llm(pending.microbatches)
        reports = self._record(pending)
        if uncut is not None and any(report.must_not_cut for report in reports):
            self._warn_of_uncut_dict()
            return self.prepare(uncut, backward, profile, is_dry)
        waited += time.perf_counter() - pending.ready
        if self.features and any(report.has_stale_features for report in reports):
            self.features.clear()
            reports = world.agree(lambda: self._report(pending))
        check_reports(reports, self.layout.llm.size)
        of_replicas = reports[:: len(self.replica)]
        pooled = replica_counts(of_replicas, world.rank // len(self.replica))
        is_new = not all(report.is_compiled for report in reports)
        step = self._compile(pending) if is_new else pending.step
        assert step is not None
        self.store.refresh()
        prepared = Prepared(
            step,
            records=pending.records,
            lookups=pending.lookups,
            reports=of_replicas,
            pooled=pooled or [[1.0] * len(pending.records[0].pooling.counts)],
            is_idle=pending.is_idle,
            backward=backward,
            is_profiled=any(report.is_profiled for report in reports),
            waited=0.0 if is_new else waited,
        )
        if is_new and world.device.type == "cuda" and world.size > 1:
            world.agree(lambda: self._dry_run_new_kernels(prepared))
        return prepared

    def _warn_of_uncut_dict(self) -> None:
        if not self._has_warned and not self.world.rank:
            logger.warning(
                "The loss compares samples, or is no sum over them, so cutting the batch would "
                "change it. It runs as one microbatch. %s",
                LIST_ADVICE,
            )
        self._has_warned = True

    def _records(self, microbatches: list[Microbatch], backward: bool, is_dry: bool) -> StepRecords:
        self.store.relink()
        host, step = self.compiler.host, self.steps_run
        return StepRecords(host, microbatches, backward, is_dry, step, self.world, self.replica)

    def _record(self, pending: _PendingStep) -> list[Report]:
        """Collective. Records the microbatches, and returns every rank's report."""
        world, made = self.world, []

        def start() -> Start:
            made.append(self._records(pending.microbatches, pending.backward, pending.is_dry))
            shared = pending.microbatches if len(self.replica) > 1 else []
            return Start([x.checksums() for x in shared], made[0].unknown, torch.initial_seed())

        def report() -> Report:
            if len(self.replica) == 1:
                start()
                pending.records = made[0].gathered()
            return self._report(pending)

        if len(self.replica) > 1:  # a replica of one rank has nothing to share
            starts = world.agree(start)
            check_starts(starts, len(self.replica))
            if any(x.unknown for x in starts):
                unknown = sorted(set().union(*(starts[rank].unknown for rank in self.replica)))
                seeds = [starts[rank].seed for rank in self.replica]
                world.agree(lambda: made[0].trace(unknown, seeds))
            pending.records = made[0].gathered()
        return world.agree(report)

    def _choose_llm(self, microbatches: list[Microbatch]) -> None:
        """Collective. Plans the LLM. Only ranks with the same batch can form a replica."""
        world = self.world
        starts = world.agree(lambda: Start([x.checksums() for x in microbatches]))
        is_promised = any(world.exchange(self._is_promised, world.everyone))
        # Plan for training, even in `evaluate`. Every rank records, so that the ranks of a
        # future replica have the same traces.
        traced: list[TracedMicrobatch] = []
        world.agree(
            lambda: traced.extend(
                self.compiler.trace(self._records(microbatches, True, True).gathered())
            )
        )
        ranking = self.compiler.choose_llm(
            traced, [1] if is_promised else replica_sizes(starts), world
        )
        if ranking and not world.rank:
            print(ranking, file=sys.stderr)
        self._form_replicas()

    def _report(self, pending: _PendingStep) -> Report:
        parameters, traced = self.store.parameters, self.compiler.trace(pending.records)
        pending.lookups = list(map(self._look_up, traced, pending.records))
        pending.traced = [
            s._replace(cached=x.hits) for s, x in zip(traced, pending.lookups, strict=True)
        ]
        self.store.update_synced(self.layout)
        is_timed = pending.profile or (pending.backward and self.learner.is_due(self.steps_run))
        pending.step = self.compiler.known_step(
            pending.traced, pending.backward, self.store.synced, is_timed
        )
        traces = [microbatch.analysis.trace for microbatch in traced]
        reached = frozenset().union(*(trace.certain_gradients for trace in traces))
        poolings = [record.pooling for record in pending.records]
        report = Report(
            trainable=bytes(parameter.requires_grad for parameter in parameters.values()),
            training=bytes(module.training for module in self.model.modules()),
            counts=[] if pending.is_idle else [x.counts for x in poolings],
            single_only=next(filter(None, (x.obstacle for x in poolings)), None),
            must_not_cut=pending.microbatches[0].is_cut and not all(x.may_cut for x in poolings),
            gradients=bytes(name in reached for name in parameters),
            may_reach_more=any(not reached >= trace.gradients for trace in traces),
            loss_dtype=traces[0].loss_dtype,
            seed=torch.initial_seed(),
            is_compiled=pending.step is not None and not self._has_new_kernels(pending.step),
            has_stale_features=self._note_frozen_weights(),
            is_profiled=pending.profile,
        )
        pending.ready = time.perf_counter()
        return report

    def _compile(self, pending: _PendingStep) -> CompiledStep:
        """Collective."""
        world, compiler, traced, known = self.world, self.compiler, pending.traced, pending.step
        if not self._knows_links:
            if self.layout.llm.size > 1:
                world.make_channels()
            compiler.use_links(measure_links(world, self.layout, compiler.links))
            self._knows_links = True
        while (layout := compiler.grown_layout(traced, world)) is not None:
            self._adopt(layout)
            known = None
        self._note_frozen_weights()  # sharding the weights must not make features stale
        step = compiler.compile_step(traced, pending.backward, self.store.synced, known, world)
        if step is not known:
            sends = (task for task in step.program.tasks if task.kind == "send")
            world.connect(
                (self.replica[t.ranks[0]], self.replica[t.ranks[1]], channel(t)) for t in sends
            )
        return step

    def _look_up(self, traced: TracedMicrobatch, record: Record) -> Lookup:
        if self.features is None:
            return Lookup()
        inputs = traced.analysis.trace.inputs(record)
        return self.features.look_up(traced.analysis.frozen, inputs, record.sizes)

    def run(self, prepared: Prepared) -> torch.Tensor:
        """Collective. Returns the loss of all replicas' microbatches."""
        world, reports = self.world, prepared.reports
        transport = StepTransport(world, prepared.step, prepared.is_idle)
        learns = prepared.backward and self.learner.is_due(self.steps_run)
        is_timed = learns or prepared.is_profiled or is_profiler_running()
        stopwatch = Stopwatch(world.device) if is_timed else None
        results = transport.run(
            lambda: self._executor.run(prepared, transport, self.steps_run, stopwatch),
            lambda: self._executor.drain(prepared, transport),
        )
        self._cache_features(prepared.lookups, results.kept)
        losses = [] if prepared.is_idle else results.losses
        total = sum(losses, torch.zeros((), dtype=torch.float64, device=world.device))
        mean = world.sum(total) / prepared.microbatches
        if stopwatch and prepared.is_profiled:
            self.measured = gather_measurements(world, prepared, stopwatch.times(), self._probe)
        if stopwatch and learns:
            self._learn(prepared.step, stopwatch.times())
        if prepared.backward:
            self.store.add_gradients(results.gradients, self._reached(reports, results))
            self.steps_run, self._has_trained = self.steps_run + 1, True
        return mean.to(reports[0].loss_dtype)

    def _reached(self, reports: Sequence[Report], results: Results) -> set[str]:
        """Collective. Names the weights that got a gradient. An opaque module may skip some."""
        items = self.store.parameters.items()
        names = {name for i, (name, _) in enumerate(items) if any(r.gradients[i] for r in reports)}
        if any(report.may_reach_more for report in reports):
            reached = {name for name, parameter in items if id(parameter) in results.reached}
            names.update(*self.world.exchange(reached, self.world.everyone))
        return names

    def _learn(self, step: CompiledStep, times: Sequence[float]) -> None:
        timed = learning.TimedStep(totals_of(step, self.world.rank, times), times[-1] - times[0])
        if lesson := self.learner.learn(self.steps_run, timed, step, self.replica):
            self.use_timings(replace(self.compiler.timings.corrected(lesson[0]), links=lesson[1]))

    def _cache_features(self, lookups: list[Lookup], kept: list[dict[str, torch.Tensor]]) -> None:
        """Collective in a replica. Shares newly computed features, and caches them."""
        if self.features is None:
            return
        if any(lookup.hits != set(lookup.keys) for lookup in lookups):
            on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, kept)
            of_ranks = self.world.exchange(on_cpu, self.replica)
            kept = [dict(ChainMap(*of_microbatch)) for of_microbatch in zip(*of_ranks, strict=True)]
        self.features.update(lookups, kept)

    def dry_run(self, prepared: Prepared, stopwatch: Stopwatch | None = None) -> None:
        """Runs the graph once with no communication, and discards the results."""
        self._executor.run(prepared, NullTransport(self.world.device), self.steps_run, stopwatch)

    def _launches(self, step: CompiledStep) -> list[tuple[set[object], object]]:
        """Returns, for each segment of this rank, the size ranges run so far and this step's."""
        if self.world.device.type != "cuda" or self.world.size == 1:
            return []
        ranges = [[tuple(n.bit_length() for n in sizes) for sizes in bound] for bound in step.sizes]
        runs = (task for verb, task in step.actions(self.world.rank) if verb == "run")
        calls = ((ranges[task.microbatch or 0], step.call(task)) for task in runs)
        return [
            (self._launched.setdefault(call.segment, set()), by_binding[call.scope.binding])
            for by_binding, call in calls
        ]

    def _has_new_kernels(self, step: CompiledStep) -> bool:
        return any(sizes not in known for known, sizes in self._launches(step))

    def _dry_run_new_kernels(self, prepared: Prepared) -> None:
        """A kernel's first load can block behind a receive that is waiting."""
        if self._has_new_kernels(prepared.step):
            self.dry_run(prepared)
        for known, sizes in self._launches(prepared.step):
            known.add(sizes)

    def calibrate(self, prepared: Prepared) -> None:
        """Collective. Times a dry run, whose kernels are whole and meet no communication."""
        world, timeline = self.world, prepared.step.timeline
        links = Links(*(replace(link, slowdown=0.0) for link in vars(timeline.work.links).values()))
        whole = retime(replace(timeline.work, links=links), replace(timeline.policy, slices=False))
        step = prepared.step.rescheduled(whole)

        def measure() -> Totals:
            stopwatch = Stopwatch(world.device)
            self.dry_run(replace(prepared, step=step), stopwatch)
            return totals_of(step, world.rank, stopwatch.times())

        world.exchange(None, world.everyone)  # all start together, as in a step
        totals = world.agree(measure)
        correction = Correction.of(summed(totals[rank] for rank in self.replica))
        self.use_timings(self.compiler.timings.corrected(correction))

    def _note_frozen_weights(self) -> bool:
        """Shows the cache the frozen weights. Returns whether its features are stale."""
        if self.features is None:
            return False
        frozen, others = self.store.frozen()
        return self.features.note_weights([*frozen, *self.model.buffers()], others)
