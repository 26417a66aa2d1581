"""Simulates a step event by event, and writes down what each rank does.

A rank runs the next task of its backbone as soon as it can. While it cannot, it is in a bubble, and
runs the most urgent filler that is ready and fits. Each communication is added to all its ranks at
one moment, so all ranks start theirs in one global order, which rules out deadlock.
"""

import bisect
import heapq
import itertools
from collections import defaultdict, deque

from optimus_fx.errors import ScheduleError
from optimus_fx.schedule.filling import Rules
from optimus_fx.schedule.program import Action, Program, Task
from optimus_fx.schedule.tasks import TaskGraph

_FILLERS_TRIED = 8


def dispatch(graph: TaskGraph, rules: Rules) -> Program:
    return _Dispatcher(graph, rules).run()


class _Rank:
    def __init__(self, index: int, backbone: list[Task]) -> None:
        self.index = index
        self.backbone = deque(backbone)
        self.ready: list[Task] = []
        self.free_at = 0.0
        self.actions: list[Action] = []
        self.unwaited: dict[Task, None] = {}  # communications, in the order they were started


class _Dispatcher:
    def __init__(self, graph: TaskGraph, rules: Rules) -> None:
        self._rules = rules
        self._tasks = graph.tasks
        self._syncs = (*graph.gathers, *graph.reductions)
        self._unstarted_syncs = deque(self._syncs)
        self._ranks = [_Rank(index, tasks) for index, tasks in enumerate(rules.backbones)]
        self._before = {task: (*task.needs, *rules.after.get(task, ())) for task in self._tasks}
        self._missing = {task: len(before) for task, before in self._before.items()}
        self._followers = defaultdict(list)
        for task, before in self._before.items():
            for earlier in before:
                self._followers[earlier].append(task)
        self._now = 0.0
        self._times: dict[Task, tuple[float, float]] = {}
        self._events: list[tuple[float, int, Task]] = []
        self._counter = itertools.count()
        self._queued: list[Task] = []
        self._last_on_link: dict[tuple[object, int], Task] = {}

    def run(self) -> Program:
        for task in self._tasks:
            if not self._missing[task]:
                self._release(task)
        awake = set(range(len(self._ranks)))
        while True:
            self._start_communications()
            for index in sorted(awake):
                self._run_next(self._ranks[index])
            if not self._events:
                break
            self._now, awake = self._events[0][0], set()
            while self._events and self._events[0][0] <= self._now:
                task = heapq.heappop(self._events)[2]
                awake.update(task.ranks)
                for follower in self._followers[task]:
                    self._missing[follower] -= 1
                    if not self._missing[follower]:
                        self._release(follower)
        stuck = [task for task in self._tasks if task not in self._times]
        if stuck:
            raise ScheduleError(f"No order exists for {len(stuck)} tasks, such as {stuck[0]}.")
        for rank in self._ranks:
            rank.actions += [Action("wait", task) for task in rank.unwaited]
        actions = tuple(tuple(rank.actions) for rank in self._ranks)
        return Program(tuple(self._tasks), self._syncs, actions, self._times)

    def _release(self, task: Task) -> None:
        if task in self._rules.urgency:
            ready = self._ranks[task.ranks[0]].ready
            bisect.insort(ready, task, key=self._rules.urgency.__getitem__)
        elif task.kind in ("all-reduce", "send"):
            self._queued.append(task)

    def _begin(self, task: Task, start: float) -> None:
        self._times[task] = start, start + task.seconds
        heapq.heappush(self._events, (start + task.seconds, next(self._counter), task))

    def _run_next(self, rank: _Rank) -> None:
        if rank.free_at > self._now:
            return
        if rank.backbone and not self._missing[rank.backbone[0]]:
            task = rank.backbone.popleft()
        else:
            room = self._bubble_left(rank) * self._rules.stretch if rank.ready else 0.0
            fitting = (task for task in rank.ready[:_FILLERS_TRIED] if task.seconds <= room)
            filler = next(fitting, None)
            if filler is None:
                return
            rank.ready.remove(task := filler)
        rank.actions += self._waits(rank, self._before[task])
        rank.actions.append(Action("run", task))
        rank.free_at = self._now + task.seconds
        self._begin(task, self._now)

    def _bubble_left(self, rank: _Rank) -> float:
        """Known once all that the backbone waits for is under way; until then, without limit."""
        before = self._before[rank.backbone[0]] if rank.backbone else ()
        if before and all(task in self._times for task in before):
            return max(self._times[task][1] for task in before) - self._now
        return float("inf")

    def _start_communications(self) -> None:
        if self._queued:
            queued, self._queued = sorted(self._queued, key=lambda task: not task.is_llm), []
            for task in queued:
                # An encoder's all-reduce stays out of the LLM's bubble, where the link is busy.
                busy = any(self._times[other][1] > self._now for other in self._on_links(task))
                if busy and task.kind == "all-reduce" and not task.is_llm:
                    self._queued.append(task)
                else:
                    self._start(task)
        while self._unstarted_syncs and not self._missing[self._unstarted_syncs[0]]:
            self._start(self._unstarted_syncs.popleft())

    def _links(self, task: Task) -> list[tuple[object, int]]:
        if task.kind == "send":
            return [("out", task.ranks[0]), ("in", task.ranks[1])]
        return [("tp" if task.kind == "all-reduce" else "dp", rank) for rank in task.ranks]

    def _on_links(self, task: Task) -> list[Task]:
        return [
            self._last_on_link[link] for link in self._links(task) if link in self._last_on_link
        ]

    def _start(self, task: Task) -> None:
        ahead = self._on_links(task)
        before = self._before[task]
        if task.kind == "all-reduce" and not task.is_llm:
            before = (*before, *ahead)
        launches = [self._insert_start(self._ranks[index], task, before) for index in task.ranks]
        self._begin(task, max(self._now, *launches, *(self._times[other][1] for other in ahead)))
        self._last_on_link.update(dict.fromkeys(self._links(task), task))

    def _insert_start(self, rank: _Rank, task: Task, before: tuple[Task, ...]) -> float:
        """Start as early in the rank's order as may be, so that a receive is posted in advance.

        Returns the time at which the rank gets there.
        """
        if task.kind == "send" and rank.index == task.ranks[1]:
            before = ()
        barriers = set(before)
        not_before = max((self._times[t][1] for t in before if t in rank.unwaited), default=0.0)
        position, reached = len(rank.actions), rank.free_at
        for verb, earlier in reversed(rank.actions):
            if verb == "start" or earlier in barriers:
                break
            if verb == "run":
                if self._times[earlier][0] < not_before:
                    break
                reached = self._times[earlier][0]
            position -= 1
        rank.actions[position:position] = [*self._waits(rank, before), Action("start", task)]
        rank.unwaited[task] = None
        return reached

    def _waits(self, rank: _Rank, before: tuple[Task, ...]) -> list[Action]:
        """Also ends, and so frees, sends that a peer must have received before it answered."""
        waits = []
        for task in before:
            if task not in rank.unwaited:
                continue
            delivered = []
            if task.kind == "send":
                older = itertools.takewhile(lambda other: other is not task, rank.unwaited)  # noqa: B023
                back = rank.index, task.ranks[0]
                delivered = [send for send in older if send.kind == "send" and send.ranks == back]
            for finished in (task, *delivered):
                del rank.unwaited[finished]
                waits.append(Action("wait", finished))
        return waits
