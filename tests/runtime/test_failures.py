"""A rank that fails, or makes another call. `torchrun_cases.py` has the real timeouts."""

import itertools
import logging
import threading
import time

import pytest
import torch
from faults import BeforeProducts
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Plain, plain_microbatch, steps_of
from parity import assert_same_training, on_ranks, train_compiled, train_eager
from threads import run_ranks

from optimus_fx import CompiledModel, Parallel, Plan, PlanError, RankError
from optimus_fx.runtime.ranks import watchdog
from optimus_fx.runtime.ranks.stacks import stack_of

STEPS = steps_of(plain_microbatch, 4)


def out_of_memory_at(product):
    products = itertools.count(1)

    def allocate():
        if next(products) == product:
            raise torch.OutOfMemoryError("made up")

    return BeforeProducts(allocate)


@settings(max_examples=6)
@given(
    st.sampled_from([Parallel(2, 2, 1), Parallel(1, 2, 2)]), st.integers(0, 3), st.integers(1, 24)
)
def test_a_failure_in_mid_step_ends_it_on_all_ranks_and_training_can_go_on(llm, culprit, products):
    def run(compiled):
        is_culprit = compiled._engine.world.rank == culprit
        batch = STEPS[0][compiled.dp_rank :: compiled.dp_size]
        compiled.step(batch)
        before = [item.grad.clone() for item in compiled.parameters() if item.grad is not None]
        expected = pytest.raises(
            RankError, match=f"Rank {culprit} failed.*OutOfMemoryError: made up"
        )
        with (
            pytest.raises(torch.OutOfMemoryError) if is_culprit else expected,
            out_of_memory_at(products if is_culprit else -1),
        ):
            compiled.step(batch)
        after = [item.grad for item in compiled.parameters() if item.grad is not None]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        compiled._engine.model.zero_grad()
        return train_compiled(compiled, STEPS)

    actual = on_ranks(Plain(), Plan(llm=llm, sequence_parallel=True), run)[0]
    assert_same_training(actual, train_eager(Plain(), STEPS))


@pytest.mark.parametrize("call", ["save", "load", "export", "full_state_dict", "clip_grad_norm_"])
def test_a_call_on_rank_0_alone_says_so(call, tmp_path):
    def run(compiled):
        argument = {"full_state_dict": (), "clip_grad_norm_": (1.0,)}.get(call, (tmp_path,))
        with pytest.raises(RankError, match=f"rank 0 called {call}, and ranks 1-2 called step"):
            compiled.step(STEPS[0]) if compiled.dp_rank else getattr(compiled, call)(*argument)

    on_ranks(Plain(), Plan(), run, size=3)


@pytest.mark.parametrize("cleared", ["", "head"])
def test_clipping_other_gradients_than_the_other_ranks_says_so(cleared):
    def run(compiled):
        compiled.step(STEPS[0])
        if compiled.dp_rank:
            compiled._engine.model.get_submodule(cleared).zero_grad()
        with pytest.raises(RankError, match=f"clip_grad_norm_: only some have .* for {cleared}"):
            compiled.clip_grad_norm_(1.0)

    on_ranks(Plain(), Plan(), run, size=2)


def test_replicas_that_built_different_models_are_told_how():
    def run(world):
        with pytest.raises(PlanError, match=r"mlp.2 is Dropout\(p=0.0.* and Dropout\(p=0.5"):
            CompiledModel(Plain(dropout=world.rank / 2), Plan(), world, None)

    run_ranks(2, run)


def test_a_stream_that_waits_too_long_is_reported_with_its_node(monkeypatch):
    class Event:
        def __init__(self, is_over):
            self.query = lambda: is_over

    monkeypatch.setattr(watchdog, "WARNING_SECONDS", 0.3)
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.2)
    warnings, store = [], torch.distributed.HashStore()
    monkeypatch.setattr(
        logging.getLogger("optimus_fx"),
        "warning",
        lambda _, text: warnings.append(text),
    )
    first, _ = dogs = [watchdog.Watchdog(rank, store) for rank in range(2)]
    first.wait_on_device((0, 1), "wait_one", Event(True))
    first.wait_on_device((0, 1, 2), "wait_two", Event(False))
    for dog in dogs:
        dog.start()
    deadline = time.monotonic() + 60
    while not warnings and time.monotonic() < deadline:
        time.sleep(0.05)
    for dog in dogs:
        dog.stop()
    assert "in wait_two, for ranks 1-2" in warnings[0]
    assert "Rank 1: not in a call, at " + __file__ in warnings[0]
    assert "Rank 2: no answer" in warnings[0]


def test_only_a_few_ranks_of_a_large_job_ask_all_the_others(monkeypatch):
    monkeypatch.setattr(watchdog, "_ANSWER_TICKS", 0)
    monkeypatch.setattr(watchdog.time, "time", lambda: 0.0)
    store, reports = torch.distributed.HashStore(), []
    for rank in range(40):
        with (
            pytest.raises(RankError, match=f"Rank {rank} gave up .* in wait_send") as caught,
            watchdog.Watchdog(rank, store).waiting(range(40), "wait_send"),
        ):
            raise RuntimeError("timed out")
        reports.append(str(caught.value))
    assert sum("no answer" in report for report in reports) == 16


def test_a_threads_stack_is_read_with_its_paths_as_they_are():
    arrived, released, scope = threading.Event(), threading.Event(), {}
    source = "def pause(arrived, released):\n    arrived.set(); released.wait()"
    exec(compile(source, "/données/学習 1.py", "exec"), scope)
    thread = threading.Thread(target=scope["pause"], args=(arrived, released))
    thread.start()
    arrived.wait()
    stack = stack_of(thread.ident)
    released.set()
    thread.join()
    assert [frame.name for frame in stack[:4]] == ["_bootstrap", "_bootstrap_inner", "run", "pause"]
    assert str(stack[3]) == "/données/学習 1.py:2"
    assert stack_of(thread.ident) == []
