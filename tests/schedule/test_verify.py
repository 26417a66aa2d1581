"""The verifier, on programs that are spelled out and on real ones that are broken on purpose."""

import itertools
from dataclasses import replace

import pytest
from works import make_work

from optimus_fx.errors import ScheduleError
from optimus_fx.ir.grid import Grid
from optimus_fx.ir.program import Action, Program, Task
from optimus_fx.schedule.project import project
from optimus_fx.schedule.search import Request, schedule
from optimus_fx.schedule.verify import verify


def task(kind, name, ranks, *needs):
    return Task(kind, name, 0, "F", 0, 0, ranks, needs)


def program_of(tasks, *orders, syncs=""):
    """In an order, `a` runs or starts task a, and `A` waits for it."""
    by_name = {task.part: task for task in tasks}

    def action(letter):
        named = by_name[letter.lower()]
        return Action("wait" if letter.isupper() else "run" if named.is_compute else "start", named)

    actions = tuple(tuple(map(action, order)) for order in orders)
    return Program(tuple(tasks), tuple(by_name[name] for name in syncs), actions, {})


MAKE = task("compute", "m", (0,))
SEND = task("send", "s", (0, 1), MAKE)
CHAIN = [MAKE, SEND, task("compute", "u", (1,), SEND)]
ONE_WAY = [task("send", "a", (0, 1)), task("send", "b", (0, 1))]
CROSSING = [task("send", "a", (0, 1)), task("send", "b", (1, 0))]
TWO_GROUPS = [task("all-reduce", "a", (0, 1)), task("all-gather", "b", (0, 1))]
RING = [
    task("all-reduce", name, ranks)
    for name, ranks in zip("abc", [(0, 1), (1, 2), (0, 2)], strict=True)
]


@pytest.mark.parametrize(
    ("tasks", "right", "wrong", "message"),
    [
        (CHAIN, ["msS", "sSu"], ["smS", "sSu"], "Rank 0 reaches send s.* before m"),
        (CHAIN, ["msS", "sSu"], ["msS", "suS"], "Rank 1 reaches u.* before send s"),
        (CHAIN, ["msS", "sSu"], ["ms", "sSu"], "Rank 0 does not wait"),
        (CHAIN, ["msS", "sSu"], ["msS", "u"], "Rank 1 does not start"),
        (CHAIN, ["msS", "sSu"], ["mmsS", "sSu"], "one run too many"),
        (CHAIN, ["msS", "sSu"], ["mSs", "sSu"], "before it starts it"),
        (ONE_WAY, ["abAB", "abBA"], ["abAB", "baAB"], "match by order"),
        # Both ranks send first. gloo lets this pass; under NCCL neither receive ever runs.
        (CROSSING, ["abAB", "abAB"], ["abAB", "baAB"], "Deadlock"),
        (TWO_GROUPS, ["abAB", "aAbB"], ["abAB", "baAB"], "Deadlock"),
        (RING, ["aAcC", "aAbB", "bBcC"], ["cCaA", "aAbB", "bBcC"], "Deadlock: rank 0 waits"),
    ],
)
def test_the_verifier_rejects_a_broken_program(tasks, right, wrong, message):
    verify(program_of(tasks, *right))
    with pytest.raises(ScheduleError, match=message):
        verify(program_of(tasks, *wrong))


def test_the_verifier_rejects_a_value_that_is_never_sent():
    with pytest.raises(ScheduleError, match="nothing sends"):
        verify(program_of([MAKE, task("compute", "u", (1,), MAKE)], "m", "u"))


def test_the_verifier_holds_replicas_to_one_order_of_syncs():
    verify(program_of(TWO_GROUPS, "abAB", "abAB", syncs="ab"))
    with pytest.raises(ScheduleError, match="Deadlock"):
        verify(program_of(TWO_GROUPS, "baAB", "baAB", syncs="ab"))


def test_the_verifier_rejects_any_swap_of_two_starts_in_a_real_schedule():
    program = project(schedule(make_work(Grid(2, 2), Grid(2, 2), 2, sync=1.0), Request("fine")))
    actions = program.actions[0]
    starts = [index for index, action in enumerate(actions) if action.verb == "start"]
    ranks = [action.task.ranks for action in actions]
    shared = [(a, b) for a, b in itertools.pairwise(starts) if ranks[a] == ranks[b]]
    assert len(shared) > 5
    for first, second in shared:
        swapped = list(actions)
        swapped[first], swapped[second] = actions[second], actions[first]
        with pytest.raises(ScheduleError):
            verify(replace(program, actions=(tuple(swapped), *program.actions[1:])))
