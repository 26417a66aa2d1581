"""The scheduler and the verifier, on made-up work with no model."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optimus_fx.errors import ScheduleError
from optimus_fx.plan import divisors
from optimus_fx.schedule.bubbles import fillings, find_bubbles
from optimus_fx.schedule.pipeline import one_f_one_b
from optimus_fx.schedule.program import Action, Program, Task
from optimus_fx.schedule.search import FILLS, schedule
from optimus_fx.schedule.verify import verify
from optimus_fx.schedule.work import LLM, Grid, Input, Operation, Sync, Work


def make_work(llm, encoder, microbatches, kernels=4, kernel=0.25, link=0.5, send=0.0, sync=0.0):
    """A stage of the LLM takes 2 seconds forward and 4 backward, in two pieces each."""
    operations = []

    def add(part, stage, phase, seconds, **options):
        producer = max((i for i, op in enumerate(operations) if op.phase != "W"), default=None)
        inputs = () if producer is None else (Input(producer, f"value {producer}", send),)
        operations.append(Operation(part, stage, phase, seconds, inputs, **options))

    def add_pass(part, grid, phase, pieces, seconds):
        for stage in range(grid.pp) if phase == "F" else reversed(range(grid.pp)):
            names = frozenset({f"{part} {stage}"})
            for piece in range(pieces):
                add(part, stage, phase, seconds, weights=names)
                if grid.tp > 1 and piece < pieces - 1:
                    add(part, stage, phase, link if part == LLM else link / 4, is_all_reduce=True)
            if phase == "B":
                add(part, stage, "W", pieces * seconds, gradients=names)

    add_pass("encoder", encoder, "F", kernels, kernel / encoder.size)
    add_pass(LLM, llm, "F", 2, 1.0)
    add_pass(LLM, llm, "B", 2, 1.0)
    add_pass("encoder", encoder, "B", kernels, kernel / encoder.size)
    grids = {"encoder": encoder, LLM: llm}
    homes = [(part, stage) for part, grid in grids.items() for stage in range(grid.pp)]
    syncs = tuple(
        Sync(
            i,
            part,
            stage,
            sum(grids[part].groups(llm, stage), ()),
            frozenset({f"{part} {stage}"}),
            sync,
        )
        for i, (part, stage) in enumerate(homes if sync else ())
    )
    return Work(grids, (tuple(operations),) * microbatches, syncs, syncs[::-1])


@st.composite
def works(draw):
    llm = Grid(draw(st.integers(1, 4)), draw(st.integers(1, 2)))
    encoder = Grid(*(draw(st.sampled_from(divisors(size))) for size in (llm.pp, llm.tp)))
    seconds = st.sampled_from([0.0, 0.1, 0.7, 3.0])
    times = {name: draw(seconds) for name in ("kernel", "link", "send", "sync")}
    return make_work(llm, encoder, draw(st.integers(1, 6)), draw(st.integers(1, 3)), **times)


@settings(max_examples=60)
@given(works())
def test_every_schedule_verifies_and_each_fill_is_at_least_as_fast_as_the_last(work):
    programs = [schedule(work, fill, effort=0.01) for fill in FILLS]
    for program in programs:
        verify(program)
        for task in program.tasks:
            assert all(program.times[need][1] <= program.times[task][0] for need in task.needs)
        for actions in program.actions:
            runs = [program.times[task] for verb, task in actions if verb == "run"]
            assert all(first[1] <= second[0] for first, second in itertools.pairwise(runs))
    for slower, faster in itertools.pairwise(programs):
        assert faster.seconds <= slower.seconds + 1e-9


def test_1f1b_order():
    def spelled(stage, microbatches):
        return " ".join(f"{phase}{index}" for phase, index in one_f_one_b(stage, 3, microbatches))

    assert spelled(0, 4) == "F0 F1 F2 B0 F3 B1 B2 B3"
    assert spelled(2, 4) == "F0 B0 F1 B1 F2 B2 F3 B3"
    assert spelled(0, 1) == "F0 B0"


def test_an_unfilled_pipeline_takes_the_textbook_time():
    # Encoders: 2 microbatches a rank, of 1 second forward and 2 backward. Each stage hands on its
    # gradient before it computes its weights', which saves 2 seconds on 3 stages.
    program = schedule(make_work(Grid(pp=4), Grid(), 8), "none")
    assert program.seconds == pytest.approx(2 * 3 + (8 + 3) * 6 - 3 * 2)


def filled_seconds(program, kind):
    return sum(
        seconds
        for rank in range(len(program.actions))
        for task, bubble, seconds in fillings(program, rank, find_bubbles(program, rank))
        if not task.is_llm and bubble.kind == kind
    )


def test_coarse_filling_gives_later_stages_more_microbatches():
    work = make_work(Grid(pp=4), Grid(), 8)
    program = schedule(work, "coarse")
    shares = [
        len({t.microbatch for _, t in own if t.is_compute and not t.is_llm})
        for own in program.actions
    ]
    assert shares[0] < shares[-1]
    assert program.seconds < schedule(work, "none").seconds
    assert filled_seconds(program, "PP warm-up") > 0 == filled_seconds(program, "PP wait")
    assert filled_seconds(schedule(work, "none"), "PP warm-up") == 0


def test_fine_filling_puts_kernels_in_tensor_parallel_bubbles():
    work = make_work(Grid(tp=2), Grid(), 8)
    coarse, fine = schedule(work, "coarse"), schedule(work, "fine")
    assert filled_seconds(coarse, "TP") == 0
    assert filled_seconds(fine, "TP") > 8
    assert fine.seconds <= coarse.seconds - 4


def test_fine_filling_uses_the_waits_between_stages():
    work = make_work(Grid(pp=2), Grid(), 6, send=1.0)
    assert filled_seconds(schedule(work, "fine"), "PP wait") > 1
    assert schedule(work, "fine").seconds < schedule(work, "coarse").seconds


def test_full_filling_defers_weight_gradients():
    work = make_work(Grid(pp=4), Grid(), 8, kernel=0.01)
    assert schedule(work, "full").seconds < schedule(work, "fine").seconds - 4


def test_encoder_collectives_run_under_llm_compute_and_never_beside_the_llms():
    program = schedule(make_work(Grid(tp=2), Grid(tp=2), 8), "fine")
    in_flight, amid_llm = [], 0
    for verb, task in program.actions[0]:
        if task.kind == "all-reduce" and verb == "start":
            assert task.is_llm or not any(other.is_llm for other in in_flight)
            in_flight.append(task)
        elif task.kind == "all-reduce":
            in_flight.remove(task)
        elif task.is_llm and any(not other.is_llm for other in in_flight):
            amid_llm += 1
    assert amid_llm > 8
    on_link = sorted(program.times[task] for task in program.tasks if task.kind == "all-reduce")
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(on_link))


def task(kind, name, ranks, *needs):
    return Task(kind, name, 0, "F", 0, 0, ranks, 1.0, needs)


def program_of(tasks, *orders, syncs=""):
    """In an order, `a` runs or starts task a, and `A` waits for it."""
    by_name = {item.part: item for item in tasks}

    def action(letter):
        item = by_name[letter.lower()]
        return Action("wait" if letter.isupper() else "run" if item.is_compute else "start", item)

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
    program = schedule(make_work(Grid(2, 2), Grid(2, 2), 2, sync=1.0), "fine")
    own = program.actions[0]
    starts = [index for index, action in enumerate(own) if action.verb == "start"]
    shared = [
        (a, b) for a, b in itertools.pairwise(starts) if own[a].task.ranks == own[b].task.ranks
    ]
    assert len(shared) > 5
    for first, second in shared:
        swapped = list(own)
        swapped[first], swapped[second] = own[second], own[first]
        with pytest.raises(ScheduleError):
            verify(replace(program, actions=(tuple(swapped), *program.actions[1:])))
