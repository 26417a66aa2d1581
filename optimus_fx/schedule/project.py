"""Spells a timeline out as a program: tasks on ranks, with a send wherever a value changes rank.

Each communication is added to all its ranks at one moment, so all ranks start theirs in one global
order, which rules out deadlock.
"""

import itertools
from collections import defaultdict, deque

from optimus_fx.ir.grid import Phase
from optimus_fx.ir.program import Action, Kind, Program, Task
from optimus_fx.schedule.filling import Cursor
from optimus_fx.schedule.stage_passes import COLLECTIVE, SEND
from optimus_fx.schedule.sweeps import unit_of_weights
from optimus_fx.schedule.timeline import Event, SyncEvent, Timeline
from optimus_fx.schedule.work import Move, Operation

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
        self.moves: dict[Cursor, list[tuple[Task, ...]]] = {}  # of each pass that has more to make
        self.last_moves: list[tuple[Task, ...]] = []  # of the others, if they may be open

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

    def start_move(self, cursor: Cursor, tasks: tuple[Task, ...], count: int) -> None:
        """Starts one of a pass's `count` moves. Their tensors are freed by a wait: for the pass's
        last move but one, and for those of passes that have made all theirs."""
        moves = self.moves.setdefault(cursor, [])
        ended = len(self.last_moves) - (not moves)  # a pass's first follows closely on the last
        for earlier in (*moves[-2:-1], *self.last_moves[:ended]):
            self.wait(earlier)
        del self.last_moves[:ended]
        for task in tasks:
            self.wait(task.needs)
            self.start(task)
        moves.append(tasks)
        if len(moves) == count:
            self.last_moves += self.moves.pop(cursor)[-2:]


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
        # The same for the weights that each pass gathers, by pass, name and rank.
        self._streamed = unit_of_weights(self._work.units).keys()
        self._gather_in: dict[tuple[Cursor, str, int], Task] = {}
        self._writers_in: dict[tuple[Cursor, str, int], list[Task]] = defaultdict(list)

    def run(self) -> Program:
        for event in self._timeline.in_issue_order():
            if isinstance(event, SyncEvent):
                self._sync(event)
            elif event.instruction.move:
                self._move(event, event.instruction.move)
            elif event.instruction.kind == SEND:
                self._send(event)
            else:
                self._operate(event)
        for rank in self._ranks:
            rank.actions += [Action("wait", task) for task in rank.unwaited]
        actions = tuple(tuple(rank.actions) for rank in self._ranks)
        return Program(tuple(self._times), tuple(self._syncs), actions, self._times)

    def _operate(self, event: Event) -> None:
        instruction, cursor, llm = event.instruction, event.cursor, self._work.llm
        span = (event.first, event.last, instruction.slicing.units)
        for copy, microbatch, index, operation in self._timeline.operations(event):
            ranks = self._work.grids[operation.part].ranks(llm, cursor.pp_rank, copy)
            needs = {x: self._needs(operation, cursor, microbatch, index, x) for x in ranks}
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
                for name in operation.gradients:
                    if name in self._streamed:
                        self._writers_in[cursor, name, rank].append(task)
                    elif self._work.reductions:
                        self._writers[name, rank].append(task)

    def _move(self, event: Event, move: Move) -> None:
        cursor, tp = event.cursor, self._work.llm.tp
        kind: Kind = "fsdp-reduce-scatter" if move.reduces else "fsdp-all-gather"
        phase: Phase = "B" if cursor.key.backward else "F"
        where = cursor.key.part, cursor.key.stage, phase, cursor.microbatches[0]
        ranks, tasks = range(cursor.pp_rank * tp, (cursor.pp_rank + 1) * tp), []
        for sync in self._work.units[move.unit].syncs(move):
            own = tuple(rank for rank in sync.ranks if rank in ranks)
            keys = list(itertools.product([cursor], sorted(sync.names), own))
            # A gather needs the shard that the step's own gather among its copies has filled.
            needs = [self._gather_of.get(key[1:]) for key in keys]
            if move.reduces:
                needs = [writer for key in keys for writer in self._writers_in.pop(key, ())]
            task = Task(kind, *where, sync.bucket, own, tuple(dict.fromkeys(filter(None, needs))))
            tasks.append(self._timed(event, task))
            for key in keys:
                if move.reduces:
                    self._writers[key[1:]].append(task)
                else:
                    self._gather_in[key] = task
        self._syncs += tasks
        for rank in ranks:
            started = tuple(task for task in tasks if rank in task.ranks)
            self._ranks[rank].start_move(cursor, started, len(self._work.sweeps[cursor.key]))

    def _needs(
        self, operation: Operation, cursor: Cursor, microbatch: int, index: int, rank: int
    ) -> tuple[Task, ...]:
        if earlier_slice := self._done_by[microbatch, index].get(rank):
            return (earlier_slice,)
        inputs = [
            self._done_by[microbatch, read.producer].get(rank)
            or self._received[microbatch, read.value, rank]
            for read in operation.inputs
        ]
        gathers = (
            self._gather_in.get((cursor, name, rank)) or self._gather_of.get((name, rank))
            for name in sorted(operation.weights)
        )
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
                self._ranks[rank].wait(task.needs)
                self._ranks[rank].start(task)

    def _timed(self, event: Event | SyncEvent, task: Task) -> Task:
        self._times[task] = event.start, event.end
        return task
