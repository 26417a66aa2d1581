"""A compiled step: what each rank of a replica runs, and what the tables report."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from optimus_fx.capture.decisions import Tracing
from optimus_fx.clock import collector_paused
from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.compiler.lowering import uses_inductor
from optimus_fx.cost.model import CostModel
from optimus_fx.ir.program import Action, Program, Task
from optimus_fx.ir.sizes import Sizes
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.calls import Call, Lowered
from optimus_fx.passes.interleave import Context, communications_only, interleave, world_ranks
from optimus_fx.passes.rank_graph import RankGraph
from optimus_fx.plan import Plan
from optimus_fx.schedule.project import project
from optimus_fx.schedule.search import Request, retime
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.verify import verify
from optimus_fx.schedule.work import Work


@dataclass(frozen=True, eq=False)
class CompiledStep:
    """One replica's step. Its `order` may be the timeline of an earlier step."""

    plan: Plan
    request: Request
    layout: Layout
    costs: CostModel
    device: torch.device
    synced: Collection[int]  # the buckets that an optimizer may change
    microbatches: Sequence[TracedMicrobatch]
    lowered: Sequence[Lowered]
    signatures: Sequence[Sequence[int]]  # of each call's segment, under which it is timed
    order: Timeline
    ranking: str = ""  # the planner's table, if it chose the LLM's plan
    history: Sequence[Tracing] = ()
    inlined: Sequence[str] = ()
    actual_work: Callable[[], Work] | None = None  # set if `order` was made for other sizes
    _written: dict[object, Any] = field(default_factory=dict)  # caches what `order` determines

    def rescheduled(self, timeline: Timeline) -> "CompiledStep":
        return replace(self, order=timeline, actual_work=None, _written={})

    @functools.cached_property
    def timeline(self) -> Timeline:
        """The predicted timeline at this step's sizes."""
        return retime(self.actual_work(), self.order.policy) if self.actual_work else self.order

    @functools.cached_property
    def sizes(self) -> list[list[Sizes]]:
        """The sizes of each microbatch, for each binding."""
        pairs = zip(self.lowered, self.microbatches, strict=True)
        return [lowered.bind(traced.sizes) for lowered, traced in pairs]

    def sizes_on(self, rank: int) -> list[list[Sizes]]:
        """Returns `sizes` with this rank's value of `IS_LAST_RANK`."""
        if (tp := self.layout.llm.tp) == 1 or rank % tp < tp - 1:
            return self.sizes
        return [[(*sizes[:-1], 1) for sizes in bindings] for bindings in self.sizes]

    @property
    def program(self) -> Program:
        if Program not in self._written:
            with collector_paused():
                program = project(self.order)
                verify(program)
            self._written[Program] = program
        return self._written[Program]

    def graph(self, rank: int) -> RankGraph:
        if (RankGraph, rank) not in self._written:
            self._written[RankGraph, rank] = interleave(self.program, self._context(rank))
        return self._written[RankGraph, rank]

    def communications(self, rank: int) -> RankGraph:
        return communications_only(self.program, self._context(rank))

    def call(self, task: Task) -> Call:
        assert task.microbatch is not None
        return self.lowered[task.microbatch].calls[task.index]

    def actions(self, rank: int) -> tuple[Action, ...]:
        return self.program.actions[self.layout.position(rank)]

    def starts(self, rank: int) -> list[tuple[Task, tuple[int, ...]]]:
        """The communications that a rank starts, in order, each with its world ranks."""
        if (Task, rank) not in self._written:
            tasks = (task for verb, task in self.actions(rank) if verb == "start")
            self._written[Task, rank] = [(x, world_ranks(x, self.layout, rank)) for x in tasks]
        return self._written[Task, rank]

    def _context(self, rank: int) -> Context:
        inductor = uses_inductor(self.plan, self.device)
        rest = inductor, self.synced, self.plan.is_lockstep
        return Context(self.lowered, self.layout, rank, self.device, *rest)
