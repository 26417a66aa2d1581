"""Memory as predicted, as measured, and as a limit."""

import json
import platform
import subprocess
import sys

import pytest
import torch
from models import Plain, llava, microbatch, plain_microbatch, steps_of
from parity import check_plan, eager_step, on_ranks, train_compiled

import optimus_fx
from benchmarks.harness.peak_memory import peak_bytes
from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.cost import hardware


def long_microbatch(seed):
    return microbatch(seed, length=128)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_predicted_peaks_are_the_measured_ones_and_recompute_lowers_them(attention):
    measured = {}
    for recompute in ("none", "selective", "full"):
        compiled = optimus_fx.compile(llava(attention=attention), Plan(recompute=recompute))
        optimizer, batch = torch.optim.Adam(compiled.parameters()), [long_microbatch(0)] * 2
        compiled.step(batch)
        optimizer.step()
        measured[recompute] = peak_bytes(compiled, optimizer, batch)
        assert compiled.explanation.peak_memory_bytes == pytest.approx(
            measured[recompute], rel=0.15
        )
    assert measured["full"] <= measured["selective"] < 0.9 * measured["none"]


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recomputed_dropout_draws_the_same_masks(recompute):
    def train(recompute):
        plan = Plan(llm=Parallel(tp=2), encoder=Parallel(), recompute=recompute)
        steps = steps_of(plain_microbatch)
        return on_ranks(Plain(dropout=0.3), plan, lambda compiled: train_compiled(compiled, steps))[
            0
        ]

    torch.testing.assert_close(train(recompute), train("none"))


def test_a_limit_is_kept_and_what_is_too_large_is_named_on_every_rank():
    def plan(limit):
        return Plan(
            llm=Parallel(pp=2, tp=2),
            encoder=Parallel(),
            chunks=1,
            microbatches=6,
            memory_limit=limit,
        )

    least = explain(llava(), Plan(**{**vars(plan(None)), "fill": "fine"}), long_microbatch(0))
    limit = int(1.02 * least.peak_memory_bytes)
    compiled = check_plan(llava(), plan(limit), steps_of(long_microbatch, 6, steps=1))[0]
    assert compiled.explanation.peak_memory_bytes <= limit

    def refusal(compiled):
        with pytest.raises(PlanError, match=r"over memory_limit.* of LLM activations.*recompute"):
            compiled.step([long_microbatch(0)] * 6)
        return True

    assert on_ranks(llava(), plan(limit // 2), refusal) == [True] * 4


def test_auto_recomputes_more_once_a_step_needs_it():
    limit = explain(llava(), Plan(recompute="full"), long_microbatch(0)).peak_memory_bytes
    compiled = optimus_fx.compile(llava(), Plan(recompute="auto", memory_limit=int(1.02 * limit)))
    compiled.evaluate(long_microbatch(0))
    assert compiled.explanation.plan.recompute == "none"
    expected = eager_step(llava(), [long_microbatch(0)])
    torch.testing.assert_close(compiled.step(long_microbatch(0)), expected)
    assert compiled.explanation.plan.recompute == "full"


def test_with_no_plan_every_rank_is_a_replica_while_that_fits():
    explanation = explain(llava(), None, long_microbatch(0), world_size=4)
    assert (explanation.plan.llm, explanation.plan.recompute) == (Parallel(4, 1, 1), "none")


@pytest.mark.parametrize("shards_by_rank", [False, True])
def test_with_no_plan_and_little_memory_the_planner_searches(monkeypatch, capsys, shards_by_rank):
    whole = explain(llava(), Plan(recompute="full"), long_microbatch(0), 2).peak_memory_bytes
    monkeypatch.setattr(hardware, "capacity", lambda device: int(0.9 * whole))
    batches = steps_of(long_microbatch, 2, steps=1)[0]

    def train(compiled):
        own = batches[compiled.dp_rank :: compiled.dp_size] if shards_by_rank else batches
        return compiled.step(own), compiled.dp_size, compiled.table()

    expected = optimus_fx.compile(llava(), Plan()).step(batches)
    for loss, dp_size, table in on_ranks(llava(), optimus_fx.plan.NO_PLAN, train, size=2):
        torch.testing.assert_close(loss, expected)
        assert dp_size == (2 if shards_by_rank else 1)
        assert "The planner's best" in table
        assert ("dp_rank was read" if shards_by_rank else "need more memory") in table
    assert "The planner's best" in capsys.readouterr().err


def test_a_settled_plan_saves_and_gives_the_same_step(tmp_path):
    plan = Plan(llm=None, microbatches=4, recompute="auto")
    first = explain(llava(), plan, microbatch(0), world_size=2)
    first.plan.save(tmp_path / "plan.toml")
    again = explain(llava(), Plan.load(tmp_path / "plan.toml"), microbatch(0), world_size=2)
    assert again.plan == first.plan and again.step_seconds == pytest.approx(first.step_seconds)
    again.export_timeline(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    assert any("convolution" in event["args"].get("kernels", "") for event in events)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it counts on glibc's heap")
def test_a_step_on_a_cpu_reuses_the_pages_of_the_one_before():
    code = """
import resource, torch
from optimus_fx.runtime.heap import Heap
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len([torch.ones(1 << 18) for _ in range(200)])
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
(heap := Heap()).keep(200 << 20)
first, *_, last = (faults() for _ in range(4))
assert last < first / 20, (first, last)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
