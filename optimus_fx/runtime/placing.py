"""Settles a live run's layout: its replicas, and a place for each parameter as it is first used."""

import functools
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from optimus_fx.batch import Microbatch
from optimus_fx.capture.cache import TraceCache
from optimus_fx.capture.trace import Trace
from optimus_fx.cost.model import CostModel
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import covers
from optimus_fx.plan import NO_PLAN, Parallel, Plan, is_reproducible
from optimus_fx.planner.layouts import choose_llm, empty_layout, plan_layout
from optimus_fx.runtime.lowerings import Lowerings
from optimus_fx.runtime.programs import Programs
from optimus_fx.runtime.ranks.agreement import Report, replica_sizes
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.links import measure_links
from optimus_fx.runtime.weights.parameters import ParameterStore
from optimus_fx.storage.chunks import Stored


class Placer:
    def __init__(
        self,
        world: World,
        store: ParameterStore,
        costs: CostModel,
        traces: TraceCache,
        lowerings: Lowerings,
        programs: Programs,
    ) -> None:
        self.given_plan = programs.plan
        self.has_trained, self.knows_links = False, is_reproducible()
        self._world, self._store, self._costs = world, store, costs
        self._traces, self._lowerings, self._programs = traces, lowerings, programs
        self._covered: weakref.WeakSet[Trace] = weakref.WeakSet()
        self._is_promised = False
        self._form_replicas()

    @property
    def plan(self) -> Plan:
        """With its `llm`, once that is chosen."""
        return self._programs.plan

    @property
    def layout(self) -> Layout:
        return self._lowerings.layout

    def can_take(self, layout: Layout) -> bool:
        """After a step, an optimizer may have state in the shapes of this layout's pieces."""
        is_free = not self._is_promised or layout.llm.size == self.layout.llm.size
        return bool(layout.parts) and (layout == self.layout or (is_free and not self.has_trained))

    def take(self, layout: Layout, weights: Mapping[str, Stored]) -> None:
        """Collective. Goes on with an earlier run's layout. `weights` are read again if need be."""
        if layout == self.layout:
            return
        if self.given_plan.llm is None:
            llm = Parallel(pp=layout.llm.pp, tp=layout.llm.tp)
            self._programs.plan = replace(self.plan, llm=llm, recompute=layout.recompute)
        self._store.unplace(weights)
        self._lowerings.clear()
        self._covered.clear()
        self._adopt(layout)
        self._form_replicas()

    def promise_replica_size(self) -> int:
        """Once the user has sharded data by it, the planner may not choose another."""
        self._is_promised = True
        return self.layout.llm.size

    def _form_replicas(self) -> None:
        world, size = self._world, self.layout.llm.size
        replicas = [tuple(range(first, first + size)) for first in range(0, world.size, size)]
        self.replica = replicas[world.rank // size]
        world.make_groups("host", replicas)

    def choose_llm(self, microbatches: list[Microbatch], reports: Sequence[Report]) -> None:
        """Collective. Only ranks that were given the same batch can form a replica."""
        world = self._world
        is_promised = any(world.exchange(self._is_promised, world.everyone))
        sizes = [1] if is_promised else replica_sizes(reports)

        def choose() -> Any:
            if world.rank:
                return None
            # It plans for training, even if the first call is to evaluate.
            trains = any(parameter.requires_grad for parameter in self._store.parameters.values())
            found = self._traces.find(microbatches, backward=trains)
            analyses = [self._lowerings.analysis(one.trace) for one in found]
            prefers_replicas = self.plan is NO_PLAN
            return choose_llm(
                world.size, analyses, self.plan, world.device, sizes, prefers_replicas
            )

        self._programs.plan, self._programs.ranking = world.agree(choose)[0]
        if self._programs.ranking and not world.rank:
            print(self._programs.ranking, file=sys.stderr)
        self._lowerings.layout = empty_layout(self.plan, world.size)
        self._form_replicas()

    def update_synced(self) -> bool:
        """Says whether a bucket has begun to train."""
        before = self._store.synced
        self._store.update_synced(self.layout)
        if self._store.synced != before:
            self._programs.clear()
        return self._store.synced != before

    def extend(self, traces: Sequence[Trace]) -> None:
        """One rank plans for all, as often as some replica uses something that has no place."""
        world = self._world

        def uncovered_size() -> int:
            analyses = [
                self._lowerings.analysis(trace) for trace in traces if trace not in self._covered
            ]
            uncovered = (one for one in analyses if not covers(self.layout, one.flow, one.part_of))
            return max((len(one.part_of) for one in uncovered), default=0)

        def plan(planner: int) -> Any:
            if world.rank != planner:
                return None
            analyses = [self._lowerings.analysis(trace) for trace in traces]
            return plan_layout(self.layout, analyses, self.plan, self._costs, world.device)

        while any(sizes := world.agree(uncovered_size)):
            if not self.knows_links:
                self._make_channels(self.layout)
                links = measure_links(world, self.layout, self._costs.hardware.links)
                self._costs.hardware = replace(self._costs.hardware, links=links)
                self.knows_links = True
            planner = sizes.index(max(sizes))
            self._adopt(world.agree(functools.partial(plan, planner))[planner])
        self._covered.update(traces)

    def _make_channels(self, layout: Layout) -> None:
        if layout.llm.size > 1:
            self._world.make_channels()

    def _adopt(self, layout: Layout) -> None:
        """Collective."""
        self._make_channels(layout)
        self._world.make_groups("tensor", layout.tensor_groups())
        self._world.make_groups("data", map(layout.holders, layout.buckets))
        self._lowerings.layout = layout
        self._programs.clear()
        self._world.agree(lambda: self._store.adopt(layout))
