"""Names the gaps in each rank's LLM work, and finds what fills them."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from optimus_fx.schedule.program import Program, Task

KINDS = ("DP all-gather", "PP warm-up", "PP wait", "TP", "PP cool-down", "DP reduce-scatter")


@dataclass(frozen=True)
class Bubble:
    """A time in which a rank's LLM work waits for other LLM work, or for its communication.

    Waiting for an encoder is no bubble: that is encoder time which the schedule failed to hide.
    """

    kind: str
    start: float
    end: float


def is_filler(task: Task) -> bool:
    """Encoder kernels and the LLM's weight gradients are what can run in a bubble."""
    return task.is_compute and (not task.is_llm or task.phase == "W")


def find_bubbles(program: Program, rank: int) -> list[Bubble]:
    """In order of time, and disjoint."""
    bubbles: list[Bubble] = []
    for kind, start, end in _waits(program, rank):
        start = max(start, bubbles[-1].end if bubbles else 0.0)
        if end > start:
            bubbles.append(Bubble(kind, start, end))
    return bubbles


def fillings(
    program: Program, rank: int, bubbles: list[Bubble]
) -> Iterator[tuple[Task, Bubble, float]]:
    """Each filler and bubble that overlap, and for how many seconds."""
    ends = [bubble.end for bubble in bubbles]
    for _, task in program.actions[rank]:
        start, end = program.times[task]
        index = bisect.bisect_right(ends, start)
        while is_filler(task) and index < len(bubbles) and bubbles[index].start < end:
            bubble = bubbles[index]
            yield task, bubble, min(end, bubble.end) - max(start, bubble.start)
            index += 1


def _waits(program: Program, rank: int) -> Iterator[tuple[str, float, float]]:
    times = program.times
    chain = [task for task in program.tasks if task.is_compute and not is_filler(task)]
    own = sorted((task for task in chain if task.ranks[0] == rank), key=times.__getitem__)
    if not own:
        return
    syncs = [task for task in program.syncs if task.is_llm and rank in task.ranks]
    first, last = times[own[0]][0], times[own[-1]][1]
    for task in syncs:
        if task.kind == "all-gather":
            yield "DP all-gather", 0.0, min(times[task][1], first)
    upstream = [times[task] for task in chain if task.stage < own[0].stage]
    yield "PP warm-up", min((start for start, _ in upstream), default=first), first
    for previous, task in itertools.pairwise(own):
        for need in sorted(task.needs, key=lambda need: times[need][1]):
            if need.is_llm and not need.is_compute:
                kind = {"all-reduce": "TP", "send": "PP wait"}.get(need.kind, "DP all-gather")
                yield kind, times[previous][1], times[need][1]
    finish = max((end for _, end in upstream), default=last)
    reductions = [times[task] for task in syncs if task.kind == "reduce-scatter"]
    yield "PP cool-down", last, min([finish, *(start for start, _ in reductions)])
    for start, end in reductions:
        yield "DP reduce-scatter", max(start, last), end
    yield "PP cool-down", last, finish
