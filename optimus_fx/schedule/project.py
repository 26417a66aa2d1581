"""Spells a timeline out as a program: tasks on ranks, with a send wherever a value changes rank.

Each communication is added to all its ranks at one moment, so all ranks start theirs in one global
order, which rules out deadlock.
"""

import itertools
from collections import defaultdict, deque

from optimus_fx.ir.program import Action, Program, Task
from optimus_fx.schedule.stage_passes import COLLECTIVE, SEND
from optimus_fx.schedule.timeline import Event, SyncEvent, Timeline
from optimus_fx.schedule.work import Operation

# A send holds its tensor until its wait, so a rank leaves only so many open for each other rank.
_OPEN_SENDS = 4


def project(timeline: Timeline) -> Program:
    return _Projector(timeline).run()


class _Rank:
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.unwaited: dict[Task, None] = {}  # communications, in the order they were started
        self.sends: deque[Task] = deque()
        self.last_collective: tuple[Task, ...] = ()

    def wait(self, tasks: tuple[Task, ...]) -> None:
        for task in tasks:
            if task in self.unwaited:
                self.actions += [Action("wait", t) for t in (task, *self._take_answered(task))]
                del self.unwaited[task]

    def _take_answered(self, receive: Task) -> list[Task]:
        """Removes and returns the sends that a peer must have had before it answered."""
        if receive.kind != "send":
            return []
        older = itertools.takewhile(lambda other: other is not receive, self.unwaited)
        back = receive.ranks[::-1]
        sends = [task for task in older if task.kind == "send" and task.ranks == back]
        for send in sends:  # waiting for them costs nothing, and frees their tensors
            del self.unwaited[send]
        return sends

    def start(self, task: Task, early: bool = False) -> None:
        """Adds a start. An `early` one, for a receive, goes straight after the previous start."""
        position = len(self.actions)
        while early and position and self.actions[position - 1].verb != "start":
            position -= 1
        self.actions.insert(position, Action("start", task))
        self.unwaited[task] = None


class _Projector:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._work = timeline, timeline.work
        self._ranks = [_Rank() for _ in range(self._work.llm.size)]
        self._times: dict[Task, tuple[float, float]] = {}
        self._syncs: list[Task] = []
        # By microbatch and operation, its latest task on each rank.
        self._done_by: dict[tuple[int, int], dict[int, Task]] = defaultdict(dict)
        self._received: dict[tuple[int, str, int], Task] = {}
        self._gather_of: dict[tuple[str, int], Task] = {}
        self._writers: dict[tuple[str, int], list[Task]] = defaultdict(list)

    def run(self) -> Program:
        for event in self._timeline.in_issue_order():
            if isinstance(event, SyncEvent):
                self._sync(event)
            elif event.instruction.kind == SEND:
                self._send(event)
            else:
                self._operate(event)
        for rank in self._ranks:
            rank.actions += [Action("wait", task) for task in rank.unwaited]
        actions = tuple(tuple(rank.actions) for rank in self._ranks)
        return Program(tuple(self._times), tuple(self._syncs), actions, self._times)

    def _operate(self, event: Event) -> None:
        instruction, llm = event.instruction, self._work.llm
        span = (event.first, event.last, instruction.slicing.units)
        for copy, microbatch, index, operation in self._timeline.operations(event):
            ranks = self._work.grids[operation.part].ranks(llm, event.cursor.pp_rank, copy)
            needs = {rank: self._needs(operation, microbatch, index, rank) for rank in ranks}
            where = operation.part, operation.stage, operation.phase, microbatch, index
            done_by = self._done_by[microbatch, index]
            if instruction.kind == COLLECTIVE:
                everything = tuple(dict.fromkeys(itertools.chain(*needs.values())))
                task = self._timed(event, Task(operation.collective, *where, ranks, everything))
                self._start_collective(task)
                self._syncs += [task] * task.is_exchange
                done_by.update(dict.fromkeys(ranks, task))
                continue
            for rank in ranks:
                task = self._timed(event, Task("compute", *where, (rank,), needs[rank], span=span))
                self._ranks[rank].wait(task.needs)
                self._ranks[rank].actions.append(Action("run", task))
                done_by[rank] = task
                for name in operation.gradients if self._work.reductions else ():
                    self._writers[name, rank].append(task)

    def _needs(
        self, operation: Operation, microbatch: int, index: int, rank: int
    ) -> tuple[Task, ...]:
        if earlier_slice := self._done_by[microbatch, index].get(rank):
            return (earlier_slice,)
        inputs = [
            self._done_by[microbatch, read.producer].get(rank)
            or self._received[microbatch, read.value, rank]
            for read in operation.inputs
        ]
        gathers = (self._gather_of.get((name, rank)) for name in sorted(operation.weights))
        return tuple(dict.fromkeys((*inputs, *filter(None, gathers))))

    def _start_collective(self, task: Task) -> None:
        for rank in map(self._ranks.__getitem__, task.ranks):
            # An encoder's collective never shares the link with the previous collective.
            rank.wait(task.needs if task.is_llm else (*task.needs, *rank.last_collective))
            rank.start(task)
            rank.last_collective = (task,)

    def _send(self, event: Event) -> None:
        cursor, llm = event.cursor, self._work.llm
        receivers = cursor.sends[event.position][1]
        for copy, to, value in event.instruction.messages:
            microbatch = cursor.microbatches[copy]
            target = next(c for c in receivers if c.key == to and microbatch in c.microbatches)
            target_copy = target.microbatches.index(microbatch)
            ranks = self._work.grids[to.part].ranks(llm, target.pp_rank, target_copy)
            holders = self._done_by[microbatch, value.producer]
            for rank in ranks:
                if rank in holders or (microbatch, value.value, rank) in self._received:
                    continue
                sender = list(holders)[rank % len(holders)]
                maker = holders[sender]
                where = maker.part, maker.stage, maker.phase, microbatch, maker.index
                task = Task("send", *where, (sender, rank), (maker,), value.value)
                self._received[microbatch, value.value, rank] = self._timed(event, task)
                self._start_send(task)

    def _start_send(self, task: Task) -> None:
        sender, receiver = (self._ranks[rank] for rank in task.ranks)
        sender.sends.append(task)
        if len(sender.sends) > _OPEN_SENDS * self._work.llm.size:
            sender.wait((sender.sends.popleft(),))
        sender.wait(task.needs)
        sender.start(task)
        receiver.start(task, early=True)

    def _sync(self, event: SyncEvent) -> None:
        for sync in event.transfer.syncs:
            pairs = list(itertools.product(sorted(sync.names), sync.ranks))
            writers = dict.fromkeys(task for pair in pairs for task in self._writers.pop(pair, ()))
            where = sync.part, sync.stage, None, None, sync.bucket
            task = self._timed(event, Task(event.kind, *where, sync.ranks, tuple(writers)))
            self._syncs.append(task)
            self._gather_of.update(dict.fromkeys(pairs if event.kind == "all-gather" else (), task))
            for rank in sync.ranks:
                self._ranks[rank].start(task)

    def _timed(self, event: Event | SyncEvent, task: Task) -> Task:
        self._times[task] = event.start, event.end
        return task
