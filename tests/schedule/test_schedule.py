"""The scheduler, on made-up work with no model."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops
from works import ENCODER_BYTES, LLM_BYTES, make_work, works

from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import Grid
from optimus_fx.schedule.bound import lower_bound
from optimus_fx.schedule.bubbles import fillings, find_bubbles
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.pipeline import Pipeline, Slot
from optimus_fx.schedule.project import project
from optimus_fx.schedule.replay import replay, seconds_with_noise
from optimus_fx.schedule.search import FILLS, Request, retime, schedule
from optimus_fx.schedule.verify import verify


def filled(work, fill, **request):
    return schedule(work, Request(fill, **request))


@settings(max_examples=10)
@given(works(), st.sampled_from(FILLS))
def test_a_schedule_like_an_earlier_one_fills_no_more_than_that_did(work, fill):
    earlier = schedule(work, Request(fill), effort=0).policy
    assert schedule(work, Request("full"), effort=0, like=earlier).policy.fill == earlier.fill


@settings(max_examples=80)
@given(works(), st.sampled_from(["auto", "zero-bubble"]), st.booleans())
def test_every_schedule_verifies_and_lies_between_the_bound_and_the_level_below(
    work, name, reorders
):
    work = replace(work, reorders_reductions=reorders)
    timelines = {fill: schedule(work, Request(fill, name), effort=0.005) for fill in FILLS}
    for timeline in timelines.values():
        program = project(timeline)
        verify(program)
        for task in program.tasks:
            assert all(program.times[n][1] <= program.times[task][0] + 1e-9 for n in task.needs)
        for actions in program.actions:
            runs = [program.times[task] for verb, task in actions if verb == "run"]
            assert all(first[1] <= second[0] for first, second in itertools.pairwise(runs))
        assert lower_bound(timeline.passes) <= timeline.seconds + 1e-9
        assert retime(work, timeline.policy).seconds == timeline.seconds
    seconds = {fill: timeline.seconds for fill, timeline in timelines.items()}
    assert seconds["full"] <= seconds["fine"] + 1e-9
    assert seconds["coarse"] <= seconds["none"] + 1e-9
    if len(work.microbatches) <= 3:  # with more, "fine" holds fewer activations than "coarse"
        assert seconds["fine"] <= seconds["coarse"] + 1e-9


@settings(max_examples=25)
@given(works(), st.data())
def test_microbatches_of_different_shapes_share_a_pipeline_rank(work, data):
    llm, encoder = work.llm, work.grids["encoder"]
    shapes = [make_work(llm, encoder, 1, kernels).microbatches[0] for kernels in (1, 2, 4)]
    mixed = data.draw(st.lists(st.sampled_from(shapes), min_size=2, max_size=7))
    timeline = schedule(replace(work, microbatches=tuple(mixed)), Request(), effort=0.005)
    program = project(timeline)
    verify(program)
    done = {
        (task.microbatch, task.index) for task in program.tasks if task.phase and not task.value
    }
    assert done == {(i, j) for i, operations in enumerate(mixed) for j in range(len(operations))}


def spelled(order):
    return " ".join(f"{'FB'[slot.backward]}{slot.microbatch}" for slot in order)


def test_1f1b_order():
    assert spelled(Pipeline(3, 1, 4).orders[0]) == "F0 F1 F2 B0 F3 B1 B2 B3"
    assert spelled(Pipeline(3, 1, 4).orders[2]) == "F0 B0 F1 B1 F2 B2 F3 B3"
    assert spelled(Pipeline(3, 1, 1).orders[0]) == "F0 B0"


@pytest.mark.parametrize(("pp", "chunks", "count"), [(2, 2, 4), (4, 3, 8), (3, 2, 12)])
def test_the_interleaved_order_is_pytorchs(pp, chunks, count):
    theirs = get_schedule_ops("Interleaved1F1B", pp, count, chunks)
    for order, actions in zip(Pipeline(pp, chunks, count, pp - 1).orders, theirs, strict=True):
        kinds = (action for action in actions if action and action.is_compute_op)
        assert order == [
            Slot(action.computation_type.value != "F", action.stage_index, action.microbatch_index)
            for action in kinds
        ]


def test_every_pipeline_has_an_order_whatever_its_microbatch_count():
    for pp, chunks, count in itertools.product(range(1, 7), range(1, 4), range(1, 20)):
        for extra_warm_up in range(pp):
            waves = Pipeline(pp, chunks, count, extra_warm_up).waves
            assert sum(map(len, waves)) == 2 * pp * chunks * count


def test_an_unfilled_pipeline_takes_the_textbook_time():
    # Encoders: 2 microbatches a rank, of 1 second forward and 2 backward. Each stage hands on its
    # gradient before it computes its weights', which saves 2 seconds on 3 stages.
    timeline = filled(make_work(Grid(pp=4), Grid(), 8), "none")
    assert timeline.seconds == pytest.approx(2 * 3 + (8 + 3) * 6 - 3 * 2)


def test_chunks_divide_the_pipelines_bubble_and_zero_bubble_leaves_only_its_filling():
    def bubble(chunks, name):
        work = make_work(Grid(4, 1, chunks), Grid(), 8, kernel=0.0)
        return filled(work, "none", schedule=name).seconds - 8 * 6

    assert bubble(2, "interleaved") == pytest.approx(bubble(1, "1f1b") / 2)
    assert bubble(1, "zero-bubble") == pytest.approx(3 * 2)  # the last rank's wait for a forward


def test_auto_takes_zero_bubble_only_where_that_is_faster():
    work = make_work(Grid(pp=4), Grid(), 8, kernel=0.0, send=1.0)
    auto = filled(work, "full")
    assert auto.seconds <= min(
        filled(work, "full", schedule=n).seconds for n in ("1f1b", "zero-bubble")
    )
    assert filled(make_work(Grid(), Grid(), 8), "full").schedule == "1f1b"


def test_the_warm_up_adjustment_puts_off_later_features_at_no_cost():
    work = make_work(Grid(4, 1, 2), Grid(), 8)
    timeline = schedule(work, Request("fine"), effort=0)
    megatron, adjusted = (
        Pipeline(4, 2, 8, extra_warm_up).times(lambda slot: 1 + slot.backward, 0.0)
        for extra_warm_up in (3, timeline.policy.extra_warm_up)
    )
    assert max(adjusted.values())[1] == max(megatron.values())[1]
    delays = [adjusted[Slot(False, 0, i)][0] - megatron[Slot(False, 0, i)][0] for i in range(8)]
    assert min(delays) == 0 and all(delay > 0 for delay in delays[4:])


def filled_seconds(timeline, kind):
    return sum(
        seconds
        for pp_rank in range(len(timeline.by_pp_rank))
        for event, bubble, seconds in fillings(timeline, pp_rank, find_bubbles(timeline, pp_rank))
        if not event.cursor.is_llm and bubble.kind == kind
    )


def test_coarse_filling_gives_later_stages_more_microbatches():
    work = make_work(Grid(pp=4), Grid(), 8)
    timeline = filled(work, "coarse")
    assert timeline.shares("encoder")[0] < timeline.shares("encoder")[-1]
    assert timeline.seconds < filled(work, "none").seconds
    assert filled_seconds(timeline, "PP warm-up") > 0 == filled_seconds(timeline, "PP wait")
    assert filled_seconds(filled(work, "none"), "PP warm-up") == 0


def test_fine_filling_puts_kernels_in_tensor_parallel_bubbles():
    work = make_work(Grid(tp=2), Grid(), 8)
    coarse, fine = filled(work, "coarse"), filled(work, "fine")
    assert filled_seconds(coarse, "TP") == 0
    assert filled_seconds(fine, "TP") > 4
    assert fine.seconds <= coarse.seconds - 4


def test_fine_filling_uses_the_waits_between_stages():
    work = make_work(Grid(pp=2), Grid(), 6, send=1.0)
    assert filled_seconds(filled(work, "fine"), "PP wait") > 1
    assert filled(work, "fine").seconds < filled(work, "coarse").seconds


def test_full_filling_defers_weight_gradients():
    work = make_work(Grid(pp=4), Grid(), 8, kernel=0.01)
    assert filled(work, "full").seconds < filled(work, "fine").seconds - 4


def test_a_kernel_that_is_too_long_for_its_bubble_is_sliced():
    work = make_work(Grid(tp=2), Grid(), 8, kernels=1, kernel=2.0, units=8)
    policy = replace(
        filled(work, "full").policy, llm_runs_ahead=False, activation_budget=None, max_overrun=1.2
    )
    whole, cut = (retime(work, replace(policy, slices=slices)) for slices in (False, True))
    assert filled_seconds(whole, "TP") == 0 < 3 < filled_seconds(cut, "TP")
    assert cut.seconds < whole.seconds - 3
    assert sum(task.is_slice for task in project(cut).tasks) > 8


def test_data_parallel_collectives_overlap_compute_chunk_by_chunk():
    def exposed(chunks):
        works = (
            make_work(Grid(2, 1, chunks), Grid(), 8, frozen=True, sync=s) for s in (0, 3 / chunks)
        )
        without, with_syncs = (filled(work, "full").seconds for work in works)
        return with_syncs - without

    assert exposed(3) < exposed(1) / 2


def test_a_collective_slows_the_kernels_beside_it():
    work = make_work(Grid(tp=2), Grid(), 1, kernel=0.0, frozen=True)
    slowed = make_work(Grid(tp=2), Grid(), 2, kernel=0.0, frozen=True, slowdown=0.2)
    assert filled(work, "none").seconds == 7
    # Each second of the link that a kernel overlaps costs a fifth of a second.
    timeline = filled(slowed, "full")
    busy = sum(event.end - event.start for event in timeline.events if event.is_compute)
    assert 12 < busy <= 12 + 0.2 * 4 * 0.5 + 1e-9


def test_encoder_collectives_run_under_llm_compute_and_never_beside_the_llms():
    program = project(filled(make_work(Grid(tp=2), Grid(tp=2), 8), "fine"))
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


@settings(max_examples=40)
@given(works(), st.sampled_from(FILLS), st.booleans())
def test_a_replay_of_the_same_work_takes_as_long_as_the_schedule(work, fill, reorders):
    timeline = schedule(replace(work, reorders_reductions=reorders), Request(fill), effort=0)
    assert replay(timeline, timeline.work).seconds == pytest.approx(timeline.seconds)
    assert seconds_with_noise(timeline, 0.0) == pytest.approx(timeline.seconds)


def test_a_replay_at_other_costs_keeps_the_order():
    def order(timeline):
        return [list(map(repr, actions)) for actions in project(timeline).actions]

    shape = Grid(2, 2), Grid(tp=2), 6
    timeline = filled(make_work(*shape, units=5, sync=0.5), "full")
    slower = replay(timeline, make_work(*shape, kernel=1.0, link=2.0, units=5, sync=3.0))
    assert order(slower) == order(timeline)
    assert slower.seconds >= lower_bound(slower.passes) > timeline.seconds


@pytest.mark.parametrize("llm", [Grid(2), Grid(1, 2), Grid(2, 2), Grid(2, 1, 2)])
@pytest.mark.parametrize("fill", ["fine", "full"])
def test_encoder_activations_do_not_grow_with_the_microbatches(llm, fill):
    def peak(count, fill):
        timeline = schedule(make_work(llm, Grid(), count), Request(fill), effort=0.1)
        return max(memory.encoder_peak for memory in timeline.memory) / ENCODER_BYTES

    assert peak(80, fill) <= 4
    assert peak(80, "coarse") >= 80 / llm.size


def test_under_a_memory_limit_filling_is_given_up_and_then_the_cause_is_named():
    work = make_work(Grid(4, 2), Grid(), 16, link=1.0)
    free = filled(work, "full")
    limit = 4 * LLM_BYTES + 2 * ENCODER_BYTES
    lean = filled(work, "full", memory_limit=limit)
    assert lean.fullest.peak <= limit < free.fullest.peak
    assert free.seconds < lean.seconds < filled(work, "none").seconds
    check_memory(lean, limit)
    with pytest.raises(PlanError, match=r"Rank 0 needs .* of LLM activations.*recompute='full'"):
        check_memory(filled(work, "full", memory_limit=3 * LLM_BYTES), 3 * LLM_BYTES)
