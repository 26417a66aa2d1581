"""Runs steps on live ranks: agrees on what to run, has it compiled if new, and calls the graph."""

import functools
import itertools
import logging
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from optimus_fx.capture.batch import LIST_ADVICE, Microbatch
from optimus_fx.capture.objective import Objective
from optimus_fx.clock import is_reproducible
from optimus_fx.compiler.compiler import Compiler
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.cost.hardware import Links
from optimus_fx.cost.model import Correction, Timings
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.interleave import channel
from optimus_fx.plan import Plan
from optimus_fx.runtime.execution import Executor, Prepared, Results
from optimus_fx.runtime.features import FeatureCache, Lookup
from optimus_fx.runtime.memory import foreign_bytes, usable_memory
from optimus_fx.runtime.preparation import Context, Preparation
from optimus_fx.runtime.ranks.agreement import (
    Agreement,
    Start,
    begin_step,
    replica_sizes,
)
from optimus_fx.runtime.ranks.null_transport import NullTransport
from optimus_fx.runtime.ranks.step_transport import StepTransport
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.records import Mode
from optimus_fx.runtime.timing import learning
from optimus_fx.runtime.timing.links import measure_links
from optimus_fx.runtime.timing.probes import LinkProbe
from optimus_fx.runtime.timing.profiling import Measured, gather_measurements
from optimus_fx.runtime.timing.stopwatch import Stopwatch, Totals, summed, totals_of
from optimus_fx.runtime.warm_up import LaunchedKernels
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.schedule.search import retime
from optimus_fx.storage.chunks import Stored
from optimus_fx.torch_private import is_profiler_running, tree_map_only

logger = logging.getLogger("optimus_fx")

Cut = Callable[[], list[Microbatch]]
_UNCUT = (
    "The loss or another output compares samples, or is no sum over them, so cutting the batch "
    f"would change it. It runs as one microbatch. {LIST_ADVICE}"
)


class Engine:
    def __init__(self, objective: Objective, plan: Plan, world: World) -> None:
        self.objective, self.model, self.world = objective, objective.model, world
        self.compiler = Compiler(objective, plan, world.device, world.size)
        self.store = ParameterStore(objective, world, plan.dtype)
        self.features = FeatureCache(plan.encoder_cache) if plan.encoder_cache else None
        self.learner = learning.Learner(world)
        self.steps_run = 0
        self.measured: Measured | None = None
        self.loads: dict[str, list[Any]] = {}  # of this rank's experts, in the latest step
        self._executor, self._probe = Executor(objective, self.store, world), LinkProbe(world)
        self._has_trained = self._is_promised = False
        self._warnings: set[str] = set()
        self._knows_links = is_reproducible()
        self._launched = LaunchedKernels(world)
        self._foreign_bytes = foreign_bytes(objective, world.device)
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
        return self.layout.llm.replica_size

    def can_take(self, layout: Layout) -> bool:
        """Whether `take` is safe. After a step, optimizer state may have the old shards' shapes."""
        is_free = not self._is_promised or layout.replicas == self.layout.replicas
        # A checkpoint cannot fill again the weights that only the loss function uses.
        is_free &= len(self.objective.roots) == 1 or not self.layout.parts
        return bool(layout.parts) and (layout == self.layout or (is_free and not self._has_trained))

    def take(self, layout: Layout, weights: Mapping[str, Stored]) -> None:
        """Collective. Switches to an earlier run's layout, reading `weights` again if needed."""
        if layout != self.layout:
            self.store.unplace(weights)
            self._adopt(layout)
            self._form_replicas()

    def _form_replicas(self) -> None:
        world, size = self.world, self.layout.llm.replica_size
        replicas = [tuple(range(first, first + size)) for first in range(0, world.size, size)]
        self.replica = replicas[world.rank // size]
        world.make_groups("host", replicas if size < world.size else [])

    def _adopt(self, layout: Layout) -> None:
        """Collective. Connects the layout's groups, and shards the parameters that it places."""
        world = self.world
        if layout.llm.replica_size > 1:
            world.make_channels()
        world.connect_groups("tensor", layout.tensor_groups())
        world.connect_groups("data", layout.data_groups())
        world.connect_groups("expert", sorted(set(map(layout.expert_group, world.everyone))))
        self.compiler.use_layout(layout)
        world.agree(lambda: self.store.adopt(layout))
        self._note_free_memory()

    def _note_free_memory(self) -> None:
        """Collective. Later plans fit what contexts, NCCL and other tensors have left of a GPU."""
        world = self.world
        if world.device.type == "cuda" and not is_reproducible():
            free = world.agree(lambda: usable_memory(world.device, self._foreign_bytes))
            self.compiler.use_memory(min(free))

    def _context(self) -> Context:
        state = self.compiler, self.store, self.features, self._launched, self.steps_run
        return Context(self.objective, self.world, self.replica, *state)

    def prepare(self, cut: Cut, mode: Mode, uncut: Cut | None = None) -> Prepared:
        """Collective. Compiles a step of the microbatches of `cut()`, whose errors all ranks raise.
        It uses `uncut()` instead if cutting a dict would change the result."""
        world, polled = self.world, self.world.polled_seconds
        if self.compiler.plan.llm is None:
            self._choose_llm(begin_step(world, cut, {}), mode.predicted)
        is_timed = mode.profile or (mode.backward and self.learner.is_due(self.steps_run))
        pending = Preparation(self._context(), cut, mode._replace(is_timed=is_timed))
        if (agreed := pending.agree()) is None:
            assert uncut is not None
            self._warn(_UNCUT)
            return self.prepare(uncut, mode)
        for cause in agreed.unpooled.values():
            self._warn(f"{cause} It is left out of the metrics.")
        waited = world.polled_seconds - polled if agreed.is_compiled else 0.0
        step = pending.step if agreed.is_compiled else self._compile(pending, mode.backward)
        assert step is not None
        self.store.refresh()
        prepared = pending.prepared(step, agreed, waited)
        if self._launched.matters and not agreed.is_compiled:
            world.agree(lambda: None if self._launched.are_all_in(step) else self.dry_run(prepared))
            self._launched.add(step)
        return prepared

    def _warn(self, message: str) -> None:
        if message not in self._warnings and not self.world.rank:
            logger.warning(message)
        self._warnings.add(message)

    def _choose_llm(self, microbatches: list[Microbatch], predicted: tuple[str, ...]) -> None:
        """Collective. Plans the LLM. Only ranks with the same batch can form a replica."""
        world = self.world
        starts = world.agree(lambda: Start([x.checksums() for x in microbatches]))
        is_promised = any(world.exchange(self._is_promised, world.everyone))
        # Plan for training, even in `evaluate`. Every rank records, so that the ranks of a
        # future replica have the same traces.
        mode = Mode(backward=True, is_dry=True, predicted=predicted)
        record = functools.partial(self._context().record, microbatches, mode)
        self._note_free_memory()
        sizes = [1] if is_promised else replica_sizes(starts)
        ranking = self.compiler.choose_llm(lambda: record().gathered(), sizes, world)
        if ranking and not world.rank:
            print(ranking, file=sys.stderr)
        self._form_replicas()

    def _compile(self, pending: Preparation, backward: bool) -> CompiledStep:
        """Collective."""
        world, compiler, known = self.world, self.compiler, pending.step
        if not self._knows_links:
            if self.layout.llm.replica_size > 1:
                world.make_channels()
            compiler.use_links(measure_links(world, self.layout, compiler.links))
            self._knows_links = True
        if not self.layout.parts:
            self._note_free_memory()
        while (layout := compiler.grown_layout(pending.traced, world)) is not None:
            self._adopt(layout)
            known = None
        self._context().note_frozen_weights()  # sharding the weights must not make features stale
        step = compiler.compile_step(pending.traced, backward, self.store.synced, known, world)
        if step is not known:
            sends = (task for task in step.program.tasks if task.kind == "send")
            rank_at = functools.partial(self.layout.rank_at, beside=world.rank)
            world.connect((rank_at(x.ranks[0]), rank_at(x.ranks[1]), channel(x)) for x in sends)
        return step

    def run(self, prepared: Prepared) -> dict[int, torch.Tensor]:
        """Collective. Returns the results of the microbatches that end on this rank."""
        world, agreed = self.world, prepared.agreed
        transport = StepTransport(world, prepared.step)
        learns = prepared.backward and self.learner.is_due(self.steps_run)
        is_timed = learns or agreed.is_profiled or is_profiler_running()
        stopwatch = Stopwatch(world.device) if is_timed else None
        results = transport.run(
            lambda: self._executor.run(prepared, transport, self.steps_run, stopwatch),
            lambda: self._executor.drain(prepared, transport),
        )
        self._cache_features(prepared.lookups, results.kept)
        if stopwatch and agreed.is_profiled:
            self.measured = gather_measurements(world, prepared, stopwatch.times(), self._probe)
        if stopwatch and learns:
            self._learn(prepared.step, stopwatch.times())
        if prepared.backward:
            self.store.add_gradients(results.gradients, self._reached(agreed, results))
            self.loads = results.loads
            self.steps_run, self._has_trained = self.steps_run + 1, True
        return results.outputs

    def _reached(self, agreed: Agreement, results: Results) -> set[str]:
        """Collective. Names the weights that got a gradient. An opaque module may skip some."""
        items = self.store.parameters.items()
        names = set(itertools.compress(self.store.parameters, agreed.gradients))
        if agreed.may_reach_more:
            reached = [name for name, parameter in items if id(parameter) in results.reached]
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

    def calibrate(self, prepared: Prepared) -> None:
        """Collective. Times a dry run, whose kernels are whole and meet no communication."""
        world, timeline = self.world, prepared.step.timeline
        links = Links(*(x and replace(x, slowdown=0.0) for x in vars(timeline.work.links).values()))
        whole = retime(
            replace(timeline.work, links=links),
            replace(timeline.policy, slices=False, slices_passes=False),
        )
        step = prepared.step.rescheduled(whole)

        def measure() -> Totals:
            stopwatch = Stopwatch(world.device)
            self.dry_run(replace(prepared, step=step), stopwatch)
            return totals_of(step, world.rank, stopwatch.times())

        world.exchange(None, world.everyone)  # all start together, as in a step
        totals = world.agree(measure)
        correction = Correction.of(summed(totals[rank] for rank in self.replica))
        self.use_timings(self.compiler.timings.corrected(correction))
