"""Owns a model's plan, layout and caches, and takes microbatches all the way to a program.

Methods that take `Peers` are collective. `explain` makes the same calls in a single process.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from cachetools import LRUCache
from torch import nn

from optimus_fx.capture.cache import MAX_TRACES, TraceCache
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.capture.record import Record
from optimus_fx.clock import collector_paused, is_reproducible
from optimus_fx.compiler.analysis import Analysis, TracedMicrobatch, analyse
from optimus_fx.compiler.consensus import Replica
from optimus_fx.compiler.costing import Costing
from optimus_fx.compiler.estimates import estimated_seconds
from optimus_fx.compiler.keeping import leaner, pinned
from optimus_fx.compiler.lockstep import Lockstep, check_replicas
from optimus_fx.compiler.lowering import Target, lowering_key, packing_of, tries_kernels
from optimus_fx.compiler.orders import Key, Order, Orders, StepSizes, is_large
from optimus_fx.compiler.peers import Peers
from optimus_fx.compiler.planning import (
    choose_llm,
    context_degrees,
    empty_layout,
    plain_replicas,
    plan_layout,
)
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.compiler.workload import streamed_weights, work_of
from optimus_fx.cost.hardware import Cluster, Links, cluster_of
from optimus_fx.cost.model import CostModel, Timings
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import covers
from optimus_fx.passes.calls import Lowered
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.plan import DefaultPlan, Plan
from optimus_fx.planner.candidates import parallel_of
from optimus_fx.schedule.search import schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Turn, Work


class Compiler:
    """Traces on `device`. If it `is_live`, it also times kernels there. Given a `cluster`, it
    lowers and plans for those GPUs instead."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        device: torch.device,
        world_size: int,
        is_live: bool = True,
        cluster: Cluster | None = None,
    ) -> None:
        self.given_plan, self._device, self._is_live = plan, device, is_live
        target = torch.device("cuda") if cluster else device
        self.host = HostPass(model, device, plan.dtype, packing_of(plan, target))
        self._target = Target(
            plan,
            target,
            cluster or cluster_of(device, world_size),
            KernelChoices(device) if is_live and tries_kernels(plan, device) else None,
            is_frugal=plan.is_frugal,
        )
        self.layout = empty_layout(plan, self._target.cluster)
        hardware = self._target.cluster.hardware(self.layout.llm)
        self._costs = CostModel(hardware, device if is_live and not is_reproducible() else None)
        self._traces = TraceCache(self.host, device)
        self._costing, self._orders = Costing(self._costs), Orders()
        self._lockstep = Lockstep()
        self._lowered: LRUCache[object, Lowered] = LRUCache(MAX_TRACES)
        self._covered: weakref.WeakSet[Analysis] = weakref.WeakSet()  # by the layout
        self._synced: Collection[int] = frozenset()
        self._ranking = ""

    @property
    def plan(self) -> Plan:
        """The given plan, with the LLM's degrees filled in once they are chosen."""
        return self._target.plan

    @property
    def timings(self) -> Timings:
        return self._costs.timings

    @property
    def links(self) -> Links:
        return self._costs.hardware.links

    def use_links(self, links: Links) -> None:
        self._costs.hardware = replace(self._costs.hardware, links=links)

    def use_memory(self, nbytes: int) -> None:
        """Later steps are scheduled within `nbytes`, unless the plan has a limit of its own."""
        self._target = self._target._replace(cluster=replace(self._target.cluster, memory=nbytes))

    def use_timings(self, timings: Timings) -> None:
        """Replaces the costs, and drops the schedules that were made with the old costs."""
        self._costs.timings = timings
        self._costing.forget_times()
        self._forget_orders()

    def _forget_orders(self) -> None:
        self._orders.clear()
        self._lockstep.expire()

    def use_layout(self, layout: Layout) -> None:
        """Replaces the layout. Lowered graphs are kept if it has only grown."""
        old, self.layout = self.layout, layout
        if self.given_plan.llm is None:
            llm = parallel_of(layout.llm, layout.llm, layout.world_size)
            self._use_plan(replace(self.plan, llm=llm, recompute=layout.recompute))
        pairs = (layout.parts, old.parts), (layout.parameters, old.parameters)
        has_grown = all(before.items() <= after.items() for after, before in pairs)
        if not has_grown or (layout.llm, layout.recompute) != (old.llm, old.recompute):
            self._lowered.clear()
            self._covered.clear()
        self._lockstep.forget_sweeps()
        self._forget_orders()

    def _use_plan(self, plan: Plan) -> None:
        self._target = self._target._replace(plan=plan)
        self._record_for(plan.llm.cp if plan.llm else 1)

    def _record_for(self, cp: int) -> None:
        self.host.packing = self.host.packing and self.host.packing._replace(ranks=cp)

    def trace(self, records: Sequence[Record]) -> list[TracedMicrobatch]:
        """Finds or makes each record's trace, and finds the part of each of its nodes."""
        microbatches = []
        for record, trace in zip(records, self._traces.find(records), strict=True):
            if Analysis not in trace.derived:
                trace.derived[Analysis] = analyse(trace, self.given_plan)
            microbatches.append(
                TracedMicrobatch(trace.derived[Analysis], record.sizes, record.skipped)
            )
        return microbatches

    def seconds(self, traced: TracedMicrobatch) -> float:
        """Estimates a microbatch's time on one rank, by formulas that all ranks share."""
        return estimated_seconds(traced, self._costs.hardware)

    def signatures(self, microbatches: Sequence[TracedMicrobatch]) -> tuple[int, ...]:
        """Returns what each microbatch's exchanges depend on, or nothing if it makes none."""
        if self.layout.llm.ep > 1:
            return tuple(traced.analysis.experts.signature for traced in microbatches)
        return (0,) * len(microbatches) * self.plan.is_lockstep  # all make the same sweeps

    def running_order(self, microbatches: Sequence[TracedMicrobatch]) -> list[int]:
        """Returns their indices. A large step is sorted by kind and cost, so that it is like the
        steps before, and can reuse their order of work. Replicas in lockstep sort too, so
        that microbatches that make the same exchanges, and take about as long, run together."""

        def kind_and_cost(index: int) -> tuple[object, ...]:
            traced = microbatches[index]
            return len(traced.analysis.part_of), sorted(traced.cached), self.seconds(traced)

        indices = list(range(len(microbatches)))
        if signatures := self.signatures(microbatches):
            return sorted(indices, key=lambda index: (signatures[index], kind_and_cost(index)))
        return sorted(indices, key=kind_and_cost) if is_large(microbatches) else indices

    def choose_llm(
        self, record: Callable[[], Sequence[Record]], sizes: Collection[int], peers: Peers
    ) -> str:
        """Has rank 0 set the LLM's degrees, with a replica size in `sizes`. Returns its ranking.
        Every rank records for each `cp`, so that those of a future replica have the same traces."""
        by_cp: dict[int, Sequence[TracedMicrobatch]] = {}

        def trace(cp: int) -> None:
            self._record_for(cp)
            by_cp[cp] = self.trace(record())

        def on_first(compute: Callable[[], Any]) -> Any:
            return peers.agree(lambda: None if peers.rank else compute())[0]

        peers.agree(functools.partial(trace, 1))
        prefers_replicas = isinstance(self.plan, DefaultPlan)
        plan = on_first(lambda: prefers_replicas and plain_replicas(by_cp[1], self._target))
        if not plan:
            for cp in on_first(lambda: context_degrees(by_cp[1], sizes)):
                peers.agree(functools.partial(trace, cp))
            plan, self._ranking = on_first(lambda: choose_llm(by_cp, self._target, sizes))
        self._use_plan(plan)
        self.layout = empty_layout(plan, self._target.cluster)
        self._costs.hardware = self._target.cluster.hardware(self.layout.llm)
        return self._ranking

    def grown_layout(self, microbatches: Sequence[TracedMicrobatch], peers: Peers) -> Layout | None:
        """Returns the layout extended to what any replica uses for the first time, or None if
        nothing is new. One rank plans for all, so timing noise cannot make them disagree."""

        def largest_uncovered() -> int:
            new = {x.analysis for x in microbatches if x.analysis not in self._covered}
            placed = (x for x in new if covers(self.layout, x.flow, x.part_of))
            self._covered.update(
                x for x in placed if not pinned(self.layout, [x.trace]) - self.layout.pinned
            )
            return max((len(x.part_of) for x in new if x not in self._covered), default=0)

        if not any(sizes := peers.agree(largest_uncovered)):
            return None
        planner = sizes.index(max(sizes))

        def plan() -> Layout | None:
            context = self.layout, microbatches, self._target, self._costs
            return plan_layout(*context) if peers.rank == planner else None

        with collector_paused():
            return peers.agree(plan)[planner]

    def known_step(
        self,
        microbatches: Sequence[TracedMicrobatch],
        backward: bool,
        synced: Collection[int],
        is_timed: bool,
    ) -> CompiledStep | None:
        """Returns the step in an earlier step's order, or None. A step that `is_timed` is compared
        with its predictions, so it needs an order made for its exact sizes."""
        self._note_synced(synced)
        if not all(traced.analysis in self._covered for traced in microbatches):
            return None
        lowered: Any = tuple(self._lowered.get(lowering_key(x, self.layout)) for x in microbatches)
        if None in lowered or not all(map(self._costing.knows, lowered)):
            return None
        turns = self._lockstep.known_turns((self.signatures(microbatches), backward))
        if self._follows and turns is None:
            return None
        key, sizes = (lowered, backward), tuple(traced.sizes for traced in microbatches)
        order = self._orders.searched_for(key, sizes)
        needs_exact = is_timed or is_reproducible() or self._orders.has_seen(key, sizes)
        if order is None and not needs_exact:
            summaries = list(map(self._costing.summary, lowered, sizes))
            limit = self._target.request.memory_limit or 0
            llm = self.layout.llm
            has_bubbles = llm.replica_size * llm.ep > 1 or bool(self.layout.streamed)
            order = self._orders.close_enough(key, summaries, has_bubbles, limit)
        if order is None:
            return None
        self._orders.note_seen(key, sizes)
        if order.sizes == sizes:
            is_same = list(order.step.microbatches) == list(microbatches)
            return order.step if is_same else replace(order.step, microbatches=microbatches)
        work = self._lazy_work(key, sizes, turns)
        return replace(order.step, microbatches=microbatches, actual_work=work)

    def compile_step(
        self,
        microbatches: Sequence[TracedMicrobatch],
        backward: bool,
        synced: Collection[int],
        known: CompiledStep | None,
        peers: Peers,
    ) -> CompiledStep:
        """Lowers, costs, schedules and verifies the step, unless it is `known` to the whole
        replica. The replica's first rank decides costs and schedule; each writes its graph."""
        self._note_synced(synced)
        replica = Replica(self.layout, peers)
        sizes = tuple(traced.sizes for traced in microbatches)
        with collector_paused(), self._keeping_layout_on_failure():
            while True:
                lowered = replica.lower(microbatches, self.layout, self._target, self._lowered)
                replica.time_segments(zip(lowered, sizes, strict=True), self._costing)
                key = lowered, backward
                turns, are_new = self._agree_on_exchanges(microbatches, key, sizes, peers)
                known = None if are_new else known
                like = None if is_reproducible() else self._orders.policy_to_follow(key, sizes)
                is_new, searches = replica.any_of(known is None, like is None)
                work = self._lazy_work(key, sizes, turns) if is_new else None
                limit = None if self._leaner(1) else self.plan.memory_limit
                request, like = self._target.request, None if searches else like
                timeline, excess = replica.schedule(work, request, like, limit)
                if (layout := self._leaner(excess)) is None:
                    break
                known = None
                self.use_layout(layout)

            def write() -> None:
                nonlocal known
                if is_new:
                    known = self._write(key, microbatches, timeline(), searches, peers.rank)

            peers.agree(write)
        assert known is not None
        if self._follows:
            check_replicas(known.program, replica.size, peers)
        return known

    @contextlib.contextmanager
    def _keeping_layout_on_failure(self) -> Iterator[None]:
        """A batch that is refused must not leave later steps with a leaner, slower layout."""
        before = self.layout
        try:
            yield
        except Exception:
            if self.layout is not before:
                self.use_layout(before)
            raise

    @property
    def _follows(self) -> bool:
        """Whether this replica must keep to an order of exchanges that others share."""
        return self._is_live and self.plan.is_lockstep and self.layout.replicas > 1

    def _agree_on_exchanges(
        self, microbatches: Sequence[TracedMicrobatch], key: Key, sizes: StepSizes, peers: Peers
    ) -> tuple[tuple[Turn, ...] | None, bool]:
        """Returns the order of the step's exchanges, and whether that or the sweeps are new. A new
        order is that of the best schedule for rank 0's batch."""
        operations = functools.partial(self._costing.operations, layout=self.layout)
        given = dict(zip(key[0], sizes, strict=True)), operations, streamed_weights(self.layout)
        has_grown = bool(self.layout.streamed) and self._lockstep.extend_sweeps(*given, peers)
        if has_grown:
            self._forget_orders()
        if not self._follows:
            return None, has_grown
        if self._lockstep.drop_expired(peers):
            self._orders.clear()
        kind = self.signatures(microbatches), key[1]
        if (known := self._lockstep.known_turns(kind)) is not None:
            return known, False
        turns: tuple[Turn, ...] = ()
        if self.layout.llm.ep > 1 or self.layout.streamed:
            work, request = self._lazy_work(key, sizes, None), self._target.request
            turns = peers.agree(lambda: () if peers.rank else schedule(work(), request).turns)[0]
        self._lockstep.add_turns(kind, turns)
        return turns, True

    def _note_synced(self, synced: Collection[int]) -> None:
        """Sets the buckets that an optimizer may change. A new set drops the cached orders."""
        if synced != self._synced:
            self._synced = synced
            self._forget_orders()

    def _lazy_work(
        self, key: Key, sizes: StepSizes, turns: tuple[Turn, ...] | None
    ) -> Callable[[], Work]:
        """A step that reuses an order needs its `Work` only if a table asks for it."""
        (lowered, backward), layout, synced = key, self.layout, self._synced
        sweeps = self._lockstep.sweeps

        @functools.cache
        def work() -> Work:
            operations = functools.cache(functools.partial(self._costing.operations, layout=layout))
            microbatches = list(map(operations, lowered, sizes))
            made = work_of(microbatches, layout, self.links, synced, backward, sweeps)
            return replace(made, turns=turns)

        return work

    def _leaner(self, excess: int) -> Layout | None:
        may_recompute = self.given_plan.recompute == "auto"
        return leaner(self.layout, excess, may_recompute, self._synced, self.links)

    def _write(
        self,
        key: Key,
        traced: Sequence[TracedMicrobatch],
        timeline: Timeline,
        was_searched: bool,
        rank: int,
    ) -> CompiledStep:
        lowered, sizes = key[0], tuple(microbatch.sizes for microbatch in traced)
        signatures = list(map(functools.cache(self._costing.signatures), lowered))
        context = self.plan, self._target.request, self.layout, self._costs, self._device
        notes = self._ranking, self.host.library.history, self.host.inlined
        step = CompiledStep(*context, self._synced, traced, lowered, signatures, timeline, *notes)
        if self._is_live:  # `explain` writes a rank's graph only when it is asked for one
            step.graph(rank)
        summaries = list(map(functools.cache(self._costing.summary), lowered, sizes))
        self._orders.add(key, Order(step, sizes, summaries), was_searched)
        return step
