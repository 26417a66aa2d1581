"""Owns a model's plan, layout and caches, and takes microbatches all the way to a program.

Its methods that take `Peers` are collective. `explain` makes the same calls with none.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import nn

from optimus_fx.capture.cache import MAX_TRACES, TraceCache
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.capture.record import Record
from optimus_fx.clock import collector_paused, is_reproducible
from optimus_fx.compiler.analysis import Analysis, Sample, analyse
from optimus_fx.compiler.costing import Costing
from optimus_fx.compiler.fingerprints import check_graphs, fingerprint
from optimus_fx.compiler.lowering import Target, lower, multiples, tries_kernels
from optimus_fx.compiler.orders import Key, Order, Orders
from optimus_fx.compiler.planning import choose_llm, empty_layout, plan_layout
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.compiler.workload import work_of
from optimus_fx.cost.hardware import Links, assumed, capacity
from optimus_fx.cost.model import CostModel, Timings
from optimus_fx.partitioner.layout import Layout
from optimus_fx.partitioner.partition import covers
from optimus_fx.passes.calls import Lowered
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.plan import NO_PLAN, Parallel, Plan
from optimus_fx.planner.ranking import request_of
from optimus_fx.schedule.filling import Policy
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import retime, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work

Result = TypeVar("Result")
# Generated code is a little quicker than a list of calls, but takes ten times as long to write.
_USES_FOR_A_GRAPH = 3
_MORE_RECOMPUTE = {"none": "selective", "selective": "full"}


class Peers(Protocol):
    """The ranks that compile together."""

    rank: int
    everyone: tuple[int, ...]

    def agree(self, compute: Callable[[], Result]) -> list[Result]: ...

    def exchange(self, item: Any, ranks: tuple[int, ...]) -> list[Any]: ...


class Alone:
    """The peers of a process that stands for a whole world."""

    rank = 0
    everyone: tuple[int, ...] = (0,)

    def agree(self, compute: Callable[[], Result]) -> list[Result]:
        return [compute()]

    def exchange(self, item: Any, ranks: tuple[int, ...]) -> list[Any]:
        return [item]


class Program(NamedTuple):
    """A step, and this rank's graph of it, or a plain list of the same calls."""

    step: CompiledStep
    module: Callable[..., Any]


class Compiler:
    """One that `is_live` times kernels on its device. Any other assumes their rates."""

    def __init__(
        self, model: nn.Module, plan: Plan, device: torch.device, world_size: int, is_live: bool
    ) -> None:
        self.given_plan = plan
        self.host = HostPass(model, device, plan.dtype)
        self._plan, self._ranking, self._device, self._is_live = plan, "", device, is_live
        self._layout = empty_layout(plan, world_size)
        self._costs = CostModel(
            self._assumed(), device if is_live and not is_reproducible() else None
        )
        self._choices = KernelChoices(device) if is_live and tries_kernels(plan, device) else None
        self._traces = TraceCache(self.host, device)
        self._costing, self._orders = Costing(self._costs), Orders()
        self._lowered: dict[object, Lowered] = {}  # the least recently used comes first
        self._covered: weakref.WeakSet[Analysis] = weakref.WeakSet()
        self._synced: Collection[int] = frozenset()

    @property
    def plan(self) -> Plan:
        """With its `llm`, once that is chosen."""
        return self._plan

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def timings(self) -> Timings:
        return self._costs.timings

    @property
    def links(self) -> Links:
        return self._costs.hardware.links

    def _assumed(self) -> Any:
        llm = self._layout.llm
        return assumed(self._device.type, self._layout.world_size, llm.pp, llm.tp)

    def use_links(self, links: Links) -> None:
        self._costs.hardware = replace(self._costs.hardware, links=links)

    def use_timings(self, timings: Timings) -> None:
        """Each step is scheduled again when it is next met."""
        self._costs.timings = timings
        self._costing.doubt()
        self._orders.clear()

    def use_layout(self, layout: Layout) -> None:
        """What is lowered stays right if the layout has only grown."""
        old = self._layout
        if self.given_plan.llm is None:
            llm = Parallel(pp=layout.llm.pp, tp=layout.llm.tp)
            self._plan = replace(self._plan, llm=llm, recompute=layout.recompute)
        kept = (layout.parts, old.parts), (layout.parameters, old.parameters)
        has_grown = all(
            new.get(name) == own for new, before in kept for name, own in before.items()
        )
        if not has_grown or (layout.llm, layout.recompute) != (old.llm, old.recompute):
            self._lowered.clear()
            self._covered.clear()
        self._layout = layout
        self._orders.clear()

    def samples(self, records: Sequence[Record]) -> list[Sample]:
        """Traces each record that no trace serves."""
        found = []
        for record, trace in zip(records, self._traces.find(records), strict=True):
            if Analysis not in trace.derived:
                trace.derived[Analysis] = analyse(trace, self.given_plan)
            found.append(Sample(trace.derived[Analysis], record.sizes))
        return found

    def choose_llm(self, samples: Sequence[Sample], sizes: Collection[int], peers: Peers) -> str:
        """The first rank chooses among replicas of these `sizes`. Returns the planner's table."""

        def choose() -> Any:
            context = self._plan, self._device, sizes, self._plan is NO_PLAN
            return None if peers.rank else choose_llm(self._layout.world_size, samples, *context)

        self._plan, self._ranking = peers.agree(choose)[0]
        self._layout = empty_layout(self._plan, self._layout.world_size)
        self._costs.hardware = self._assumed()
        return self._ranking

    def grown_layout(self, samples: Sequence[Sample], peers: Peers) -> Layout | None:
        """With a place for what some replica uses for the first time. None if nothing lacks one.
        One rank plans for all, so noise in its measurements cannot make them disagree."""

        def uncovered_size() -> int:
            analyses = {own.analysis for own in samples if own.analysis not in self._covered}
            self._covered.update(x for x in analyses if covers(self._layout, x.flow, x.part_of))
            return max(
                (len(own.part_of) for own in analyses if own not in self._covered), default=0
            )

        if not any(sizes := peers.agree(uncovered_size)):
            return None
        planner = sizes.index(max(sizes))

        def plan() -> Layout | None:
            context = self._plan, self._costs, self._device
            return plan_layout(self._layout, samples, *context) if peers.rank == planner else None

        with collector_paused():
            return peers.agree(plan)[planner]

    def known_program(
        self,
        samples: Sequence[Sample],
        backward: bool,
        synced: Collection[int],
        is_timed: bool,
        rank: int,
    ) -> Program | None:
        """If an earlier step's order serves. One that `is_timed` needs its own predictions."""
        self._note_synced(synced)
        if not all(own.analysis in self._covered for own in samples):
            return None
        lowered: Any = tuple(self._lowered.get(self._key(own)) for own in samples)
        if None in lowered or not all(map(self._costing.knows, lowered)):
            return None
        key, sizes = (lowered, backward), [own.sizes for own in samples]
        order = self._orders.exact(key, sizes)
        if order is None and not (
            is_timed or is_reproducible() or self._orders.has_seen(key, sizes)
        ):
            loads = list(map(self._costing.load, lowered, sizes))
            limit = request_of(self._plan, capacity(self._device)).memory_limit or 0
            order = self._orders.holding(key, loads, self._layout.llm.size == 1, limit)
        if order is None:
            return None
        self._orders.note(order, sizes)
        if order.step.has_graph(rank) or (order.uses == _USES_FOR_A_GRAPH and order.was_searched):
            order.module = order.step.graph_module(rank)
        work = None if order.sizes == sizes else self._work(lowered, samples, backward)
        return Program(order.step.reused(samples, work), order.module)

    def program(
        self,
        samples: Sequence[Sample],
        backward: bool,
        synced: Collection[int],
        known: Program | None,
        peers: Peers,
    ) -> Program:
        """Lowers, costs, schedules and verifies the step, unless the replica has a `known` one.
        Its first rank decides the costs and the schedule, and each rank writes its own graph."""
        self._note_synced(synced)
        size = min(self._layout.llm.size, len(peers.everyone))
        replica = tuple(range(peers.rank // size * size, (peers.rank // size + 1) * size))
        with collector_paused():
            lowered = self._lower(samples, size, peers)
            key, sizes = (tuple(lowered), backward), [own.sizes for own in samples]
            self._share_costs(lowered, sizes, replica, peers)
            like = None if is_reproducible() else self._orders.choice_to_follow(key, sizes)
            of_ranks = peers.exchange((known is None, like is None), peers.everyone)
            is_new, searches = map(any, zip(*(of_ranks[rank] for rank in replica), strict=True))
            work = self._work(lowered, samples, backward) if is_new else None
            timeline = self._schedule(work, None if searches else like, replica, peers)
            if timeline is _TOO_LARGE:
                recompute = _MORE_RECOMPUTE[self._layout.recompute]
                self.use_layout(replace(self._layout, recompute=recompute))
                return self.program(samples, backward, synced, None, peers)
            written = [known]

            def write() -> None:
                if timeline is not None:
                    written[0] = self._write(key, samples, timeline(), searches, peers.rank)

            peers.agree(write)
        assert written[0] is not None
        return written[0]

    def _note_synced(self, synced: Collection[int]) -> None:
        """They are the buckets that an optimizer may change, and so are gathered and reduced."""
        if synced != self._synced:
            self._synced = synced
            self._orders.clear()

    def _key(self, sample: Sample) -> object:
        return sample.analysis, sample.cached, multiples(sample, self._layout)

    def _lower(self, samples: Sequence[Sample], replica_size: int, peers: Peers) -> list[Lowered]:
        """A kept kernel can change what the next one is given, so trials repeat."""
        found: list[Lowered] = []

        def fingerprints() -> list[int]:
            found.clear()
            target = Target(self._plan, self._device, self._choices)
            for sample, key in zip(samples, map(self._key, samples), strict=True):
                known = self._lowered.pop(key, None)
                found.append(known or lower(sample, self._layout, target))
                self._lowered[key] = found[-1]
            while len(self._lowered) > max(MAX_TRACES, len(samples)):
                del self._lowered[next(iter(self._lowered))]
            return list(map(fingerprint, found))

        of_ranks = peers.agree(fingerprints)
        while self._choices is not None and self._choices.settle(peers.agree):
            self._lowered.clear()
            of_ranks = peers.agree(fingerprints)
        check_graphs(of_ranks, replica_size)
        return found

    def _share_costs(
        self,
        lowered: Sequence[Lowered],
        sizes: Sequence[Any],
        replica: tuple[int, ...],
        peers: Peers,
    ) -> None:
        new = self._costing.meet(zip(lowered, sizes, strict=True))
        if any(peers.exchange(bool(new), peers.everyone)):
            measured: dict[int, float] = {}
            is_first = peers.rank == replica[0]
            peers.agree(lambda: measured.update(self._costing.measure(new if is_first else [])))
            self._costs.learn_segments(peers.exchange(measured, replica)[0])

    def _work(
        self, lowered: Sequence[Lowered], samples: Sequence[Sample], backward: bool
    ) -> Callable[[], Work]:
        """It is worked out only if something asks for it."""
        layout, synced = self._layout, self._synced

        @functools.cache
        def work() -> Work:
            operations = functools.cache(functools.partial(self._costing.operations, layout=layout))
            listed = [
                operations(own, sample.sizes) for own, sample in zip(lowered, samples, strict=True)
            ]
            return work_of(listed, layout, self._costs, synced, backward)

        return work

    def _schedule(
        self,
        work: Callable[[], Work] | None,
        like: Policy | None,
        replica: tuple[int, ...],
        peers: Peers,
    ) -> Any:
        """A function that gives the timeline, if there is `work`. With a choice `like` which to
        make it, the other ranks work out what the first will most likely choose."""
        request = request_of(self._plan, capacity(self._device))
        may_recompute = (
            self.given_plan.recompute == "auto" and self._layout.recompute in _MORE_RECOMPUTE
        )
        timelines: list[Timeline] = []

        def choose() -> tuple[Policy | None, int]:
            if work is None or not (peers.rank == replica[0] or like):
                return None, 0
            timelines.append(schedule(work(), request, 0.0 if like else 1.0, like))
            if not may_recompute:
                check_memory(timelines[0], self._plan.memory_limit)
            return timelines[0].policy, timelines[0].excess(request.memory_limit)

        choices, excesses = zip(*peers.agree(choose), strict=True)
        if may_recompute and any(excesses):  # this step is larger than the one planned for
            return _TOO_LARGE
        if work is None:
            return None
        choice = choices[replica[0]]
        return lambda: timelines[0] if choices[peers.rank] == choice else retime(work(), choice)

    def _write(
        self, key: Key, samples: Sequence[Sample], timeline: Timeline, was_searched: bool, rank: int
    ) -> Program:
        lowered, sizes = key[0], [own.sizes for own in samples]
        signatures = functools.cache(self._costing.signatures)
        context = self._plan, self._layout, self._costs, self._device
        notes = self._ranking, self.host.library.history, self.host.inlined
        step = CompiledStep(
            *context, samples, lowered, list(map(signatures, lowered)), timeline, *notes
        )
        module: Any = None
        if self._is_live:  # `explain` writes a rank's graph only when it is asked for one
            module = step.tape(rank)
        loads = list(map(functools.cache(self._costing.load), lowered, sizes))
        self._orders.note(Order(key, sizes, loads, step, module, was_searched), sizes)
        return Program(step, module)


_TOO_LARGE = object()
