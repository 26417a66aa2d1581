"""Schedules each new mix of microbatches, and keeps the result.

With varied data nearly every step is new. So after the first few, one is compiled in a *hurry*: it
takes the last search's choice with its own shares, and a tape in place of a graph.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optimus_fx.capture.cache import TraceCache
from optimus_fx.compiler import CompiledStep
from optimus_fx.cost.hardware import capacity
from optimus_fx.cost.model import CostModel
from optimus_fx.passes.interleave import channel
from optimus_fx.plan import Plan, is_reproducible
from optimus_fx.planner.ranking import request_of
from optimus_fx.runtime.lowerings import Costs, Lowered, Lowerings, NotLowered, Variant
from optimus_fx.runtime.ranks.agreement import check_graphs
from optimus_fx.runtime.ranks.world import World
from optimus_fx.schedule.filling import Choice
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import retime, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work
from optimus_fx.workload import work_of

StepKey = tuple[tuple[Variant, ...], bool]  # the microbatches, and whether it has a backward

MAX_PROGRAMS = 32
_UNHURRIED = 8  # the first so many, and any that has run so often
_MORE_RECOMPUTE = {"none": "selective", "selective": "full"}


Compiled = tuple[CompiledStep, Callable[..., Any]]


@dataclass
class _Known:
    compiled: Compiled | None = None  # not a hurried one, which spares the garbage collector
    hurried_runs: int = 0


class Programs:
    def __init__(
        self, plan: Plan, world: World, lowerings: Lowerings, costs: CostModel, traces: TraceCache
    ) -> None:
        self.plan, self.ranking = plan, ""
        self._may_recompute = plan.recompute == "auto"
        self._world, self._lowerings, self._costs, self._traces = world, lowerings, costs, traces
        self._known: OrderedDict[StepKey, _Known] = OrderedDict()
        self._searched: dict[bool, Choice] = {}  # with and without a backward
        self._searches = 0

    def find(self, key: StepKey) -> Compiled | None:
        if key not in self._known:
            return None
        self._known.move_to_end(key)
        return self._known[key].compiled

    def clear(self) -> None:
        self._known.clear()
        self._searched.clear()
        self._searches = 0

    def compile(
        self, key: StepKey, replica: tuple[int, ...], synced: Collection[int]
    ) -> Compiled | None:
        """Collective. A replica's first rank decides the costs and the schedule; each rank verifies
        it, and writes its own graph. None if a trace was given up, and must be made again."""
        world, lowerings, (variants, backward) = self._world, self._lowerings, key
        if not self._lower(variants):
            return None
        lowered, is_first = lowerings.lowered(variants), world.rank == replica[0]
        is_new, is_hurried = self._share_costs(key, lowered, replica)
        request = request_of(self.plan, capacity(world.device))
        may_recompute_more = self._may_recompute and lowerings.layout.recompute in _MORE_RECOMPUTE

        @functools.cache
        def work() -> Work:
            operations = [x.operations(v.length) for x, v in zip(lowered, variants, strict=True)]
            return work_of(operations, lowerings.layout, self._costs, synced, backward)

        timelines: list[Timeline] = []

        def choose() -> tuple[Choice | None, int]:
            """In a hurry, the other ranks work out what the first will most likely choose."""
            if not is_new or not (is_first or is_hurried):
                return None, 0
            like = self._searched[backward] if is_hurried else None
            timelines.append(schedule(work(), request, 0.0 if is_hurried else 1.0, like))
            if not may_recompute_more:
                check_memory(timelines[0], self.plan.memory_limit)
            return timelines[0].choice, timelines[0].excess(request.memory_limit)

        choices, excesses = zip(*world.agree(choose), strict=True)
        if may_recompute_more and any(excesses):  # this step is larger than the one planned for
            recompute = _MORE_RECOMPUTE[lowerings.layout.recompute]
            lowerings.layout = replace(lowerings.layout, recompute=recompute)
            lowerings.clear()
            self.clear()
            return self.compile(key, replica, synced)
        choice, written = choices[replica[0]], [self.find(key)]

        def write() -> None:
            if is_new:
                timeline = timelines[0] if choices[world.rank] == choice else retime(work(), choice)
                written[0] = self._write(key, lowered, timeline, is_hurried)

        world.agree(write)
        assert written[0] is not None
        if is_new:
            sends = (task for task in written[0][0].program.tasks if task.kind == "send")
            world.connect((replica[t.ranks[0]], replica[t.ranks[1]], channel(t)) for t in sends)
        return written[0]

    def _lower(self, variants: Sequence[Variant]) -> bool:
        """Collective. A kept kernel can change what the next one is given, so trials repeat."""

        def fingerprints() -> list[int] | None:
            try:
                return [own.fingerprint for own in self._lowerings.lowered(variants)]
            except NotLowered as failure:
                self._traces.reject(failure.trace, str(failure))
                return None

        while None not in (of_ranks := self._world.agree(fingerprints)):
            choices = self._lowerings.choices
            if choices is None or not choices.settle(self._world.agree):
                check_graphs(of_ranks, self._lowerings.layout.llm.size)
                return True
            self._lowerings.clear()
        return False

    def _share_costs(
        self, key: StepKey, lowered: Sequence[Lowered], replica: tuple[int, ...]
    ) -> tuple[bool, bool]:
        """Collective. Returns whether the replica must compile the step, and if in a hurry."""
        world, distinct = self._world, list(dict.fromkeys(lowered))
        runs = self._known.get(key, _Known()).hurried_runs
        may_hurry = (
            self._searches >= _UNHURRIED > runs
            and key[1] in self._searched
            and not is_reproducible()
        )
        own = self.find(key) is None, may_hurry, [not one.costs for one in distinct]
        of_ranks = world.exchange(own, world.everyone)
        are_new, may_all_hurry, lacking = zip(*(of_ranks[rank] for rank in replica), strict=True)
        if any(any(flags) for *_, flags in of_ranks):
            missing = [one for one, *flags in zip(distinct, *lacking, strict=True) if any(flags)]
            measured: list[Costs] = []
            is_first = world.rank == replica[0]
            world.agree(lambda: measured.extend(self._lowerings.measure(missing * is_first)))
            for one, costs in zip(missing, world.exchange(measured, replica)[0], strict=True):
                one.set_costs(costs)
        return any(are_new), all(may_all_hurry)

    def _write(
        self, key: StepKey, lowered: Sequence[Lowered], timeline: Timeline, is_hurried: bool
    ) -> Compiled:
        analyses = [self._lowerings.analysis(variant.trace) for variant in key[0]]
        context = self.plan, self._lowerings.layout, self._costs, self._world.device
        notes = self.ranking, self._traces.history
        step = CompiledStep(*context, analyses, [x.segments for x in lowered], timeline, *notes)
        known = self._known.setdefault(key, _Known())
        if len(self._known) > MAX_PROGRAMS:
            self._known.popitem(last=False)
        if is_hurried:
            known.hurried_runs += 1
            return step, step.tape(self._world.rank)
        known.compiled = step, step.graph_module(self._world.rank)
        self._searched[key[1]] = timeline.choice
        self._searches += 1
        return known.compiled
