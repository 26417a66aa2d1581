"""Replicas that share experts start their exchanges in one order, whatever their batches."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from works import make_work

from optimus_fx.errors import ScheduleError
from optimus_fx.ir.grid import Grid
from optimus_fx.schedule.project import project
from optimus_fx.schedule.search import FILLS, Request, schedule
from optimus_fx.schedule.verify import shared_order, verify, verify_replicas

SECONDS = st.sampled_from([0.0, 0.1, 0.7, 3.0])


def work_of(llm, has_images, experts, encoder=Grid(), **times):  # noqa: B008
    seen = make_work(llm, encoder, 1, experts=experts, sync=0.1, **times)
    text = make_work(llm, encoder, 1, experts=experts, frozen=True, **times | {"kernels": 0})
    microbatches = [(seen if has_image else text).microbatches[0] for has_image in has_images]
    return replace(seen, microbatches=tuple(microbatches))


@st.composite
def replicas(draw):
    """Only the LLM's grid, its stages with experts and the number of microbatches are shared."""
    llm = Grid(draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.integers(1, 2)), ep=2)
    experts = draw(st.sets(st.integers(0, llm.stages - 1), min_size=1))
    count, encoder = draw(st.integers(1, 9)), Grid(pp=draw(st.sampled_from([1, llm.pp])))

    def replica():
        times = {name: draw(SECONDS) for name in ("kernel", "link", "send")}
        has_images = draw(st.lists(st.booleans(), min_size=count, max_size=count))
        schedule = draw(st.sampled_from(["auto", "zero-bubble"]))
        request = Request(draw(st.sampled_from(FILLS)), schedule, draw(st.sampled_from([None, 1])))
        return work_of(llm, has_images, experts, encoder, **times), request

    return replica(), replica()


@settings(max_examples=150)
@given(replicas())
def test_any_replica_can_follow_any_others_order(pair):
    first = schedule(*pair[0], effort=0)
    second = schedule(replace(pair[1][0], turns=first.turns), pair[1][1], effort=0)
    programs = list(map(project, (first, second)))
    for program in programs:
        verify(program)
    verify_replicas(list(map(shared_order, programs)))


def test_following_its_own_order_costs_a_replica_little():
    work = work_of(Grid(pp=2, ep=2), [True] * 8, {0, 1})
    free = schedule(work, Request())
    assert schedule(replace(work, turns=free.turns), Request()).seconds <= 1.02 * free.seconds
    assert free.seconds < 0.9 * schedule(work, Request("none")).seconds


def test_the_verifier_rejects_replicas_that_go_their_own_ways():
    work = work_of(Grid(ep=2), [True] * 4, {0})
    first = schedule(work, Request("none"))
    forwards_first = tuple(sorted(first.turns, key=lambda turn: turn.key.backward))
    programs = [project(first), project(schedule(replace(work, turns=forwards_first), Request()))]
    with pytest.raises(ScheduleError, match=r"ep-dispatch of stage 0, .* would meet .* replica 1"):
        verify_replicas(list(map(shared_order, programs)))
    fewer = project(schedule(replace(work, microbatches=work.microbatches[:3]), Request("none")))
    with pytest.raises(ScheduleError, match="F3 on replica 0 would meet reduce-scatter"):
        verify_replicas([shared_order(programs[0]), shared_order(fewer)])


def test_the_verifier_rejects_a_rank_that_leaves_the_shared_order():
    program = project(schedule(work_of(Grid(pp=2, ep=2), [True] * 2, {0, 1}), Request()))
    with pytest.raises(ScheduleError, match="Deadlock"):
        verify(replace(program, syncs=program.syncs[::-1]))
    others = tuple(task for task in program.syncs if not task.is_exchange)
    with pytest.raises(ScheduleError, match="no place in the order"):
        verify(replace(program, syncs=others))


def test_an_order_with_other_exchanges_is_refused():
    work = work_of(Grid(ep=2), [True] * 2, {0})
    with pytest.raises(ScheduleError, match="different numbers of exchanges"):
        schedule(replace(work, turns=schedule(work, Request()).turns[1:]), Request())
