"""Checks a program before it runs, under NCCL's rules, which gloo would forgive.

NCCL ignores tags, so messages match by order. A communicator runs its operations in order, and a
send ends only once its receive runs. Launches on different communicators need one order across
ranks. The check therefore gives each rank a single queue, and lets a communication happen only
when it heads the queue of all its ranks. What passes is safe however they map to communicators.

Each replica is checked alone, with the tasks that it shares with others held to their order. If all
have the same order, each can reach the next such task whatever the others do, so none is stuck.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import zip_longest

from optimus_fx.errors import ScheduleError
from optimus_fx.ir.program import Action, Program, Task


def verify(program: Program) -> None:
    _check_complete(program)
    _check_dependencies(program)
    _check_matching(program)
    _check_shared(program)
    _check_progress(program)


def shared_order(program: Program) -> list[str]:
    """Names the tasks that other replicas share, in terms that do not depend on the batch."""
    return [
        f"{x.kind} of stage {x.stage}, {x.phase}{x.microbatch}" if x.axis == "EP" else repr(x)
        for x in program.syncs
    ]


def verify_replicas(orders: Sequence[Sequence[str]]) -> None:
    """Takes each replica's `shared_order`."""
    for replica, order in enumerate(orders):
        for first, own in zip_longest(orders[0], order, fillvalue="nothing"):
            if first != own:
                raise ScheduleError(
                    f"Messages match by order, so {first} on replica 0 would meet {own} on "
                    f"replica {replica}."
                )


def _check_complete(program: Program) -> None:
    expected = Counter(
        (rank, Action(verb, task))  # type: ignore[arg-type]
        for task in program.tasks
        for rank in task.ranks
        for verb in (["run"] if task.is_compute else ["start", "wait"])
    )
    actual = Counter((rank, act) for rank, actions in enumerate(program.actions) for act in actions)
    for rank, (verb, task) in expected - actual:
        raise ScheduleError(f"Rank {rank} does not {verb} {task}.")
    for rank, (verb, task) in actual - expected:
        raise ScheduleError(f"Rank {rank} has one {verb} too many of {task}.")


def _check_dependencies(program: Program) -> None:
    for task in program.tasks:
        for need in task.needs:
            if set(need.ranks).isdisjoint(task.ranks):
                raise ScheduleError(f"{task} needs {need}, whose result nothing sends to it.")
    for rank, actions in enumerate(program.actions):
        started: set[Task] = set()
        finished: set[Task] = set()
        for verb, task in actions:
            if verb == "wait" and task not in started:
                raise ScheduleError(f"Rank {rank} waits for {task} before it starts it.")
            is_receive = task.kind == "send" and rank == task.ranks[1]
            for need in () if verb == "wait" or is_receive else task.needs:
                if rank in need.ranks and need not in finished:
                    raise ScheduleError(f"Rank {rank} reaches {task} before {need} has finished.")
            (started if verb == "start" else finished).add(task)


def _check_matching(program: Program) -> None:
    """Compares start orders. A send and its receive are one task, so sizes and types then match."""
    orders: dict[object, dict[int, list[Task]]] = defaultdict(lambda: defaultdict(list))
    for rank, actions in enumerate(program.actions):
        for verb, task in actions:
            if verb == "start":
                orders[task.kind, task.ranks][rank].append(task)
    for by_rank in orders.values():
        (first_rank, first), *others = by_rank.items()
        for rank, order in others:
            for theirs, ours in zip(first, order, strict=True):
                if theirs is not ours:
                    raise ScheduleError(
                        f"Messages match by order, so {theirs} on rank {first_rank} would meet "
                        f"{ours} on rank {rank}."
                    )


def _check_shared(program: Program) -> None:
    listed = set(program.syncs)
    for task in program.tasks:
        if task.is_exchange and task not in listed:
            raise ScheduleError(f"{task} has no place in the order that replicas share.")


def _check_progress(program: Program) -> None:
    """Runs the queues to find a deadlock. Other replicas share only the order of the syncs."""
    remaining = [deque(actions) for actions in program.actions]
    queues: list[deque[Task]] = [deque() for _ in remaining]
    previous_sync = dict(zip(program.syncs[1:], program.syncs, strict=False))
    happened: set[Task | None] = {None}
    progress = True
    while progress:
        progress = False
        for actions, queue in zip(remaining, queues, strict=True):
            while actions and (actions[0].verb != "wait" or actions[0].task in happened):
                verb, task = actions.popleft()
                queue.extend([task] if verb == "start" else [])
                progress = True
            while queue and previous_sync.get(task := queue[0]) in happened:
                if not all(queues[rank] and queues[rank][0] is task for rank in task.ranks):
                    break
                happened.add(task)
                for rank in task.ranks:
                    queues[rank].popleft()
                progress = True
    stuck = [
        f"rank {rank} waits for {actions[0].task}, and its queue is at {queues[rank][0]}"
        for rank, actions in enumerate(remaining)
        if actions
    ]
    if stuck:
        raise ScheduleError(f"Deadlock: {'; '.join(stuck)}.")
