"""Schedules each new mix of microbatches, and keeps the result.

With varied data nearly every step is new. So after the first few, one is compiled in a *hurry*: it
takes the last search's choice with its own shares, and a tape in place of a graph.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optimus_fx.capture.cache import TraceCache
from optimus_fx.compiler import CompiledStep
from optimus_fx.cost.hardware import capacity
from optimus_fx.cost.model import CostModel
from optimus_fx.lengths import NotGeneral
from optimus_fx.passes.interleave import channel
from optimus_fx.plan import Plan
from optimus_fx.planner.ranking import request_of
from optimus_fx.runtime.agreement import check_graphs
from optimus_fx.runtime.lowerings import Lowerings, Variant
from optimus_fx.runtime.world import World
from optimus_fx.schedule.dispatch import collector_paused
from optimus_fx.schedule.filling import Choice
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import retime, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.workload import work_of

StepKey = tuple[tuple[Variant, ...], bool]  # the microbatches, and whether it has a backward

MAX_PROGRAMS = 32
_UNHURRIED = 8  # the first so many, and any that has run so often
_MORE_RECOMPUTE = {"none": "selective", "selective": "full"}


@dataclass
class _Kept:
    step: CompiledStep
    module: Callable[..., Any]
    is_hurried: bool
    runs: int = 0


class Programs:
    def __init__(
        self, plan: Plan, world: World, lowerings: Lowerings, costs: CostModel, traces: TraceCache
    ) -> None:
        self.plan, self.ranking = plan, ""
        self._may_recompute = plan.recompute == "auto"
        self._world, self._lowerings, self._costs, self._traces = world, lowerings, costs, traces
        self._kept: OrderedDict[StepKey, _Kept] = OrderedDict()
        self._searched: dict[bool, Choice] = {}  # with and without a backward
        self._count = 0

    def has(self, key: StepKey) -> bool:
        kept = self._kept.get(key)
        return kept is not None and not (kept.is_hurried and kept.runs >= _UNHURRIED)

    def use(self, key: StepKey) -> tuple[CompiledStep, Callable[..., Any]]:
        self._kept.move_to_end(key)
        if len(self._kept) > MAX_PROGRAMS:
            self._kept.popitem(last=False)
        self._kept[key].runs += 1
        return self._kept[key].step, self._kept[key].module

    def clear(self) -> None:
        self._kept.clear()
        self._searched.clear()
        self._count = 0

    def compile(self, key: StepKey, replica: tuple[int, ...], synced: Collection[int]) -> bool:
        """Collective. A replica's first rank schedules; each rank verifies, and writes its own
        graph. False if some rank had to give up a trace, so that the step must be traced again."""
        world, lowerings, variants = self._world, self._lowerings, key[0]
        if not self._lower(variants):
            return False
        is_new = not all(world.exchange(self.has(key), replica))
        is_hurried = self._count >= _UNHURRIED and key not in self._kept
        request = request_of(self.plan, capacity(world.device))
        may_recompute_more = self._may_recompute and lowerings.layout.recompute in _MORE_RECOMPUTE
        scheduled: list[Timeline] = []

        def schedule_replica() -> tuple[list[int], int]:
            if is_new and world.rank == replica[0]:
                operations = lowerings.operations(variants)
                work = work_of(operations, lowerings.layout, self._costs, synced, key[1])
                like = self._searched.get(key[1]) if is_hurried else None
                scheduled.append(schedule(work, request, 0.0 if like else 1.0, like))
                self._searched[key[1]] = like or scheduled[0].choice
                if not may_recompute_more:
                    check_memory(scheduled[0], self.plan.memory_limit)
            excess = sum(timeline.excess(request.memory_limit) for timeline in scheduled)
            return [lowerings.lowered(variant).fingerprint for variant in variants], excess

        fingerprints, excesses = zip(*world.agree(schedule_replica), strict=True)
        check_graphs(fingerprints, len(replica))
        if may_recompute_more and any(excesses):  # this step is larger than the one planned for
            recompute = _MORE_RECOMPUTE[lowerings.layout.recompute]
            lowerings.layout = replace(lowerings.layout, recompute=recompute)
            lowerings.clear()
            self.clear()
            return self.compile(key, replica, synced)

        def write() -> None:
            if is_new:
                self._keep(key, scheduled[0] if scheduled else retime(*chosen[0]), is_hurried)

        with collector_paused():
            chosen = world.exchange([(one.work, one.choice) for one in scheduled], replica)[0]
            world.agree(write)
        if is_new:
            sends = (task for task in self._kept[key].step.program.tasks if task.kind == "send")
            world.connect((replica[t.ranks[0]], replica[t.ranks[1]], channel(t)) for t in sends)
        return True

    def _keep(self, key: StepKey, timeline: Timeline, is_hurried: bool) -> None:
        lowerings, rank = self._lowerings, self._world.rank
        analyses = [lowerings.analysis(variant.trace) for variant in key[0]]
        segments = [lowerings.lowered(variant).segments for variant in key[0]]
        context = self.plan, lowerings.layout, self._costs, self._world.device
        notes = self.ranking, self._traces.history
        step = CompiledStep(*context, analyses, segments, timeline, *notes)
        module = step.tape(rank) if is_hurried else step.graph_module(rank)
        self._kept[key] = _Kept(step, module, is_hurried)
        self._count += 1

    def _lower(self, variants: Sequence[Variant]) -> bool:
        """Collective. A kept kernel can change what the next one is given, so trials repeat."""

        def lower_all() -> bool:
            for variant in variants:
                try:
                    self._lowerings.lowered(variant)
                except NotGeneral as reason:
                    self._traces.reject(variant.trace, str(reason))
                    return False
            return True

        while all(self._world.agree(lower_all)):
            choices = self._lowerings.choices
            if choices is None or not choices.settle(self._world.agree):
                return True
            self._lowerings.clear()
        return False
