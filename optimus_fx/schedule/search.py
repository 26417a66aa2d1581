"""Chooses the encoders' microbatch shares, and how much of their work moves into the bubbles.

Each fill level starts from the best schedule of the level below, so it is never predicted slower.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from optimus_fx.schedule.dispatch import dispatch
from optimus_fx.schedule.filling import Choice, make_rules
from optimus_fx.schedule.program import Program
from optimus_fx.schedule.tasks import Shares, TaskBuilder
from optimus_fx.schedule.work import LLM, Work

FILLS = ("none", "coarse", "fine", "full")

# A level's search simulates at most this many tasks, and less for a step that is over quickly.
_MAX_TASKS = 150_000
_TASKS_PER_STEP_SECOND = 100_000

# Kernels run slower than predicted beside communication, and a rank with no slack passes that on.
# So of two nearly equal schedules, the one whose busiest rank has less work wins.
_SLACK_WEIGHT = 0.15


class _Score(NamedTuple):
    """The least wins. `squared_ends` breaks ties when several pipelines are critical at once."""

    cost: float
    squared_ends: float
    seconds: float


def schedule(work: Work, fill: str, effort: float = 1.0) -> Program:
    search = _Search(work)
    best = Choice("none", search.even_shares(), {})
    for level in FILLS[1 : FILLS.index(fill) + 1]:
        best = search.improve(best, level, effort)
    return search.program(best)


class _Search:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._builder = TaskBuilder(work)
        self._count = len(work.microbatches)
        self._pipelines = {
            name: grid.pipelines(work.llm) for name, grid in work.grids.items() if name != LLM
        }
        self._scores: dict[str, _Score] = {}
        self._simulated_tasks = 0

    def program(self, choice: Choice) -> Program:
        graph = self._builder.build(choice.shares)
        return dispatch(graph, make_rules(self._work, graph, choice))

    def even_shares(self) -> Shares:
        return {
            name: tuple(index % pipelines for index in range(self._count))
            for name, pipelines in self._pipelines.items()
        }

    def improve(self, below: Choice, fill: str, effort: float) -> Choice:
        """Hill climbing, within a budget that does not depend on the clock."""
        starts = [replace(below, fill=fill)]
        if fill != "coarse":
            starts += [Choice(fill, shares, {}) for shares in (below.shares, self.even_shares())]
        if fill == "fine":
            starts[0] = replace(starts[0], early=dict.fromkeys(self._all_pipelines(), self._count))
        best = min(starts, key=self._score)
        budget = effort * min(_MAX_TASKS, _TASKS_PER_STEP_SECOND * self._score(best).seconds)
        limit = self._simulated_tasks + budget
        improved = True
        while improved:
            improved = False
            for neighbour in self._neighbours(best):
                if self._simulated_tasks >= limit:
                    break
                if self._score(neighbour) < self._score(best):
                    best, improved = neighbour, True
                    break
        return best if self._score(best).seconds <= self._score(below).seconds else below

    def _score(self, choice: Choice) -> _Score:
        key = repr(choice)
        if key not in self._scores:
            program = self.program(choice)
            self._simulated_tasks += len(program.tasks)
            runs = [[task for verb, task in own if verb == "run"] for own in program.actions]
            ends = [program.times[own[-1]][1] for own in runs if own]
            busiest = max(sum(task.seconds for task in own) for own in runs)
            self._scores[key] = _Score(
                cost=round(program.seconds + _SLACK_WEIGHT * busiest, 12),
                squared_ends=sum(end * end for end in ends),
                seconds=round(program.seconds, 12),
            )
        return self._scores[key]

    def _all_pipelines(self) -> list[tuple[str, int]]:
        return [(name, index) for name, count in self._pipelines.items() for index in range(count)]

    def _neighbours(self, choice: Choice) -> Iterator[Choice]:
        for name, shares in self._other_shares(choice.shares):
            yield replace(choice, shares={**choice.shares, name: shares})
        if choice.fill == "coarse":
            return
        for stretch in (1.0, 2.0, 8.0):
            yield replace(choice, stretch=stretch)
        for name, pipeline in self._all_pipelines():
            share = choice.shares[name].count(pipeline)
            early = min(choice.early.get((name, pipeline), 0), share)
            for count in (early - 1, early + 1):
                if 0 <= count <= share:
                    yield replace(choice, early={**choice.early, (name, pipeline): count})

    def _other_shares(self, shares: Shares) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Move one microbatch to another pipeline, then swap two neighbours.

        Later pipelines are tried first: they sit on later stages, whose bubbles are longer.
        """
        for name, owners in shares.items():
            for pipeline in reversed(range(self._pipelines[name])):
                for index in reversed(range(self._count)):
                    if owners[index] != pipeline:
                        yield name, (*owners[:index], pipeline, *owners[index + 1 :])
        for name, owners in shares.items():
            for index in range(self._count - 1):
                first, second = owners[index : index + 2]
                if first != second:
                    yield name, (*owners[:index], second, first, *owners[index + 2 :])
