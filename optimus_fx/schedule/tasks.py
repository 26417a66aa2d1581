"""Expands operations into tasks on ranks, with a send wherever a value changes rank."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from optimus_fx.schedule.program import Kind, Task
from optimus_fx.schedule.work import LLM, Input, Operation, Sync, Work

# For each encoder, the pipeline that takes each microbatch.
Shares = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class TaskGraph:
    gathers: list[Task]
    microbatches: list[list[Task]]
    reductions: list[Task]

    @property
    def tasks(self) -> list[Task]:
        own = [task for microbatch in self.microbatches for task in microbatch]
        return [*self.gathers, *own, *self.reductions]


class TaskBuilder:
    """Keeps each microbatch's tasks, since the search tries many shares that differ in one."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._gathers = {sync: _sync_task("all-gather", sync, []) for sync in work.gathers}
        self._built: dict[object, list[Task]] = {}

    def build(self, shares: Shares) -> TaskGraph:
        microbatches = []
        for index in range(len(self._work.microbatches)):
            pipelines = {LLM: 0} | {name: owners[index] for name, owners in shares.items()}
            key = index, *pipelines.values()
            if key not in self._built:
                self._built[key] = self._microbatch(index, pipelines)
            microbatches.append(self._built[key])
        writers = defaultdict(list)
        for operations, tasks in zip(self._work.microbatches, microbatches, strict=True):
            for task in tasks if self._work.reductions else ():
                if task.is_compute and operations[task.index].gradients:
                    writers[task.ranks[0]].append((operations[task.index].gradients, task))
        reductions = [
            _sync_task(
                "reduce-scatter",
                sync,
                [
                    task
                    for rank in sync.ranks
                    for names, task in writers[rank]
                    if names & sync.names
                ],
            )
            for sync in self._work.reductions
        ]
        return TaskGraph(list(self._gathers.values()), microbatches, reductions)

    def _microbatch(self, microbatch: int, pipelines: Mapping[str, int]) -> list[Task]:
        tasks: list[Task] = []
        done_by: list[dict[int, Task]] = []  # for each operation, its task on each rank
        sends: dict[tuple[str, int], Task] = {}

        def add(kind: Kind, index: int, ranks: tuple[int, ...], needs: list[Task]) -> Task:
            operation = operations[index]
            where = operation.part, operation.stage, operation.phase, microbatch, index, ranks
            tasks.append(Task(kind, *where, operation.seconds, tuple(dict.fromkeys(needs))))
            return tasks[-1]

        def arrival(item: Input, rank: int) -> Task:
            holders = done_by[item.producer]
            if rank in holders:
                return holders[rank]
            if (item.value, rank) not in sends:
                sender = list(holders)[rank % len(holders)]
                maker = holders[sender]
                where = maker.part, maker.stage, maker.phase, microbatch, maker.index
                cargo = item.send_seconds, (maker,), item.value
                sends[item.value, rank] = Task("send", *where, (sender, rank), *cargo)
                tasks.append(sends[item.value, rank])
            return sends[item.value, rank]

        operations = self._work.microbatches[microbatch]
        for index, operation in enumerate(operations):
            groups = self._work.grids[operation.part].groups(self._work.llm, operation.stage)
            ranks = groups[pipelines[operation.part]]
            needs = {
                rank: [arrival(item, rank) for item in operation.inputs]
                + self._gathers_for(operation, rank)
                for rank in ranks
            }
            if operation.is_all_reduce:
                everything = [task for own in needs.values() for task in own]
                done_by.append(dict.fromkeys(ranks, add("all-reduce", index, ranks, everything)))
            else:
                done_by.append({r: add("compute", index, (r,), needs[r]) for r in ranks})
        return tasks

    def _gathers_for(self, operation: Operation, rank: int) -> list[Task]:
        return [
            task
            for sync, task in self._gathers.items()
            if rank in sync.ranks and not sync.names.isdisjoint(operation.weights)
        ]


def _sync_task(kind: Kind, sync: Sync, needs: list[Task]) -> Task:
    where = sync.part, sync.stage, None, None, sync.bucket, sync.ranks
    return Task(kind, *where, sync.seconds, tuple(needs))
