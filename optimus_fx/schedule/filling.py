"""Turns a fill level into rules for the dispatcher: what is fixed in order, and what waits."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from optimus_fx.schedule.pipeline import one_f_one_b
from optimus_fx.schedule.program import Task
from optimus_fx.schedule.tasks import Shares, TaskGraph
from optimus_fx.schedule.work import Work


@dataclass(frozen=True)
class Choice:
    """One point of the search.

    `early` is how many forwards each encoder pipeline finishes before the LLM starts on its ranks.
    A kernel goes into a bubble of known length if it is at most `stretch` times as long.
    """

    fill: str
    shares: Shares
    early: Mapping[tuple[str, int], int]
    stretch: float = 2.0


@dataclass(frozen=True)
class Rules:
    """Each rank runs its `backbone` in order; its other compute tasks fill the gaps, the lowest
    `urgency` first. `after` adds dependencies that carry no data."""

    backbones: list[list[Task]]
    urgency: dict[Task, tuple[float, int]]
    after: Mapping[Task, list[Task]]
    stretch: float


def make_rules(work: Work, graph: TaskGraph, choice: Choice) -> Rules:
    count, stages = len(graph.microbatches), work.llm.pp
    passes = defaultdict(list)
    fillers: list[list[Task]] = [[] for _ in range(work.llm.size)]
    urgency: dict[Task, tuple[float, int]] = {}
    for index, tasks in enumerate(graph.microbatches):
        for task in tasks:
            if not task.is_compute:
                continue
            if task.is_llm and not (task.phase == "W" and choice.fill == "full"):
                passes[task.ranks[0], "F" if task.phase == "F" else "B", index].append(task)
                continue
            fillers[task.ranks[0]].append(task)
            # The forward pass that cannot start without it. None waits for an encoder's backward.
            due = index + stages - 0.5 if task.is_llm else index
            is_due = task.is_llm or task.phase == "F"
            urgency[task] = (due if is_due else count + stages + index), task.index

    backbones = []
    after: dict[Task, list[Task]] = defaultdict(list)
    for rank, own in enumerate(fillers):
        order = one_f_one_b(rank // work.llm.tp, stages, count)
        backbone = [task for phase, index in order for task in passes[rank, phase, index]]
        backbones.append(backbone)
        for task in own if backbone else ():
            assert task.microbatch is not None
            if task.is_llm:
                # No stage keeps more microbatches alive than the first one does in 1F1B.
                for first in passes[rank, "F", task.microbatch + stages][:1]:
                    after[first].append(task)
            elif task.phase != "F":
                after[task] += backbone[-1:] if choice.fill in ("none", "coarse") else []
            elif _is_early(task, choice):
                after[backbone[0]].append(task)
    if choice.fill == "none":
        _forbid_overlap(graph, backbones, fillers, after)
    return Rules(backbones, urgency, dict(after), choice.stretch)


def _is_early(task: Task, choice: Choice) -> bool:
    assert task.microbatch is not None
    if choice.fill in ("none", "coarse"):
        return True
    owners = choice.shares[task.part]
    pipeline = owners[task.microbatch]
    return owners[: task.microbatch].count(pipeline) < choice.early.get((task.part, pipeline), 0)


def _forbid_overlap(
    graph: TaskGraph,
    backbones: list[list[Task]],
    fillers: list[list[Task]],
    after: dict[Task, list[Task]],
) -> None:
    """All features arrive before the LLM starts, and their gradients leave after it ends."""
    for task in graph.tasks:
        rank = task.ranks[0]
        if task.is_compute and not task.is_llm:
            after[task] += [gather for gather in graph.gathers if rank in gather.ranks]
        elif task.kind == "reduce-scatter":
            after[task] += [filler for member in task.ranks for filler in fillers[member]]
        for send in task.needs if task.is_compute else ():
            if send.kind == "send" and task.is_llm and not send.is_llm:
                after[backbones[rank][0]].append(send)
            elif send.kind == "send" and send.is_llm and not task.is_llm:
                after[send] += backbones[send.ranks[0]][-1:]
