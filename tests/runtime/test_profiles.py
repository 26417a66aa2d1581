"""Profiles of real steps, stragglers, and the scheduler that learns from them."""

import itertools
import json
import random

import pytest
import torch
from models import Block, Plain, plain_microbatch, steps_of
from parity import assert_same_training, on_ranks, train_compiled, train_eager
from torch.utils.flop_counter import FlopCounterMode

import optimus_fx
from optimus_fx import Parallel, Plan, PlanError
from optimus_fx.cost import model as cost_model
from optimus_fx.runtime import engine
from optimus_fx.runtime.timing import learning
from optimus_fx.runtime.timing.stopwatch import Stopwatch
from optimus_fx.runtime.timing.stragglers import LinkRate, RankTimes, find_stragglers
from optimus_fx.schedule.replay import replay

STEPS = steps_of(plain_microbatch, 4)


def test_a_profile_shows_measured_beside_predicted_and_changes_no_result(tmp_path):
    def run(compiled):
        step = compiled.step
        compiled.step = lambda batch: step(batch, profile=compiled.dp_rank == 0)
        return train_compiled(compiled, STEPS), compiled.profile

    (actual, profile), *_ = on_ranks(Plain(), Plan(llm=Parallel(2, 2, 2)), run)
    assert_same_training(actual, train_eager(Plain(), STEPS))
    assert profile.tokens_per_second * profile.step_seconds == pytest.approx(4 * 2 * 6)
    lines = [
        line.rsplit(None, 2) for line in profile.table(rank=2).split("\n\n")[1].splitlines()[2:]
    ]
    names = {name for name, *_ in lines}
    assert names >= {"LLM forward", "idle: TP", "idle: PP warm-up", "idle: DP reduce-scatter"}
    assert sum(float(line[2]) for line in lines) == pytest.approx(
        1e3 * profile.step_seconds, rel=0.1
    )
    assert "measured ms" in profile.table(view="after") and "MFU" in repr(profile)
    with pytest.raises(ValueError, match="has ranks 0-3"):
        profile.table(rank=4)
    profile.export_timeline(tmp_path / "step.png")
    profile.export_timeline(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    rows = {event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert rows >= {"predicted, ranks 0-1", "measured, rank 3"}


def test_mfu_counts_the_flops_that_pytorch_counts(all_tokens):
    model, batch = Plain(style="softmax"), plain_microbatch(0)
    with FlopCounterMode(display=False) as counter:
        model(**batch).backward()

    def run(compiled):
        compiled.step([batch], profile=True)
        return compiled.profile

    profile = on_ranks(model, Plan(llm=Parallel(dp=2, tp=2), recompute="full"), run)[0]
    capacity = 4 * profile._measured.peak[0] * profile.step_seconds
    assert profile.mfu * capacity == pytest.approx(2 * counter.get_total_flops())


def test_the_torch_profiler_sees_each_node_and_an_ordinary_step_times_nothing(monkeypatch):
    compiled = optimus_fx.compile(Plain(), example=STEPS[0])
    with torch.profiler.profile() as recording:
        compiled.step(STEPS[0])
    nodes = {node.name for node in compiled.graph_module.graph.nodes if "action" in node.meta}
    assert nodes and nodes <= {event.name for event in recording.events()}
    monkeypatch.delattr(Stopwatch, "mark")
    compiled.step(STEPS[0])
    with pytest.raises(RuntimeError, match="profile=True"):
        _ = compiled.profile


def test_stragglers_are_judged_against_ranks_that_do_the_same():
    first, second = {1: (3.0, 1.0)}, {2: (1.0, 1.0)}  # one stage's prediction is far off
    ranks = [RankTimes(totals, 0.5) for totals in (first, first, second, second)]
    links = [LinkRate((0, 1), 1e9, 1e9)]
    assert find_stragglers(ranks, links, 3.0) == []
    ranks[3], ranks[1] = RankTimes({2: (1.5, 1.0)}, 0.5), RankTimes(first, 0.0)
    found = find_stragglers(ranks, [*links, LinkRate((1, 2), 1e8, 1e9)], 3.0)
    assert [straggler.ranks for straggler in found] == [(3,), (1,), (1, 2)]
    crossed = [RankTimes({1: (a, 1.0), 2: (b, 1.0)}, 0.0) for a, b in ((2.0, 1.0), (1.0, 1.8))]
    assert find_stragglers(crossed, [], 3.0) == []


def test_a_saved_profile_gives_a_new_run_its_costs(tmp_path, monkeypatch):
    plan, path = Plan(llm=Parallel(pp=2), encoder=Parallel(), chunks=1), tmp_path / "profile.json"

    def save(compiled):
        compiled.step(STEPS[0], profile=True)
        compiled.profile.save(path)

    def predicted():
        run = lambda compiled: compiled.explanation.step_seconds  # noqa: E731
        return on_ranks(Plain(), plan, run, example=STEPS[0], profile=path)[0]

    on_ranks(Plain(), plan, save)
    monkeypatch.delattr(engine, "measure_links")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"segments": dict.fromkeys(content["segments"], 1.0)}))
    assert predicted() > 20
    for text in ("", "[]", json.dumps(content | {"scale": -1}), json.dumps({"version": 2})):
        path.write_text(text)
        with pytest.raises(PlanError, match=r"profile\.json"):
            predicted()


def test_deterministic_algorithms_keep_every_clock_out_of_the_schedule(monkeypatch):
    monkeypatch.delattr(cost_model, "time_kernel")
    monkeypatch.delattr(engine, "measure_links")
    monkeypatch.delattr(Stopwatch, "mark")
    torch.use_deterministic_algorithms(True)
    try:
        plan, steps = Plan(llm=Parallel(pp=2)), STEPS * 4
        runs = [on_ranks(Plain(), plan, lambda c: train_compiled(c, steps))[0] for _ in range(2)]
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


class Thrice(Block):
    def forward(self, x):
        for _ in range(3):
            x = super().forward(x)
        return x


def with_a_long_last_layer():
    model = Plain()
    model.blocks[1] = Thrice()
    return model


class SimulatedClock:
    """Each kernel truly takes a millisecond, give or take 20%.

    The scheduler starts out with `error` times that for the LLM.
    """

    def __init__(self, monkeypatch, error):
        self._noise = random.Random(0)
        formula = cost_model.CostModel.segment_seconds

        def believed(costs, signature, nodes):
            factor = error if nodes[0].meta["site"].part == "llm" else 1
            costs._segments.setdefault(signature, costs._scale * factor * self.truth(nodes))
            return formula(costs, signature, nodes)

        monkeypatch.setattr(cost_model.CostModel, "segment_seconds", believed)
        monkeypatch.setattr(engine.Engine, "_learn", self._with_true_times(engine.Engine._learn))
        for module in (engine, learning):
            monkeypatch.setattr(module, "measure_links", lambda world, layout, links: links)

    @staticmethod
    def truth(nodes):
        return 1e-3 * len(nodes)

    def _with_true_times(self, learn):
        def wrapped(own, step, _):
            durations = (
                self.truth(step.call(task).segment.nodes) * self._noise.uniform(0.8, 1.2)
                if verb == "run"
                else 0.0
                for verb, task in step.actions(own.world.rank)
            )
            learn(own, step, list(itertools.accumulate(durations, initial=0.0)))

        return wrapped

    def seconds(self, step):
        def factor(event):
            for copy, index in event.instruction.operations:
                segment = step.lowered[event.cursor.microbatches[copy]].calls[index].segment
                return self.truth(segment.nodes) / event.instruction.seconds
            return 1.0

        return replay(step.timeline, jitter=factor).seconds


def test_the_scheduler_recovers_from_a_wrong_estimate_and_leaves_a_right_one(monkeypatch):
    plan = Plan(llm=Parallel(pp=2), encoder=Parallel(), chunks=1)
    steps = steps_of(lambda seed: plain_microbatch(3 * seed), 8, steps=8)
    expected = train_eager(
        with_a_long_last_layer(), steps, optimize=lambda p: torch.optim.SGD(p, lr=0.1)
    )

    def outcome(error):
        def run(compiled):
            before = clock.seconds(compiled._latest)
            trained = train_compiled(compiled, steps, lambda p: torch.optim.SGD(p, lr=0.1))
            assert_same_training(trained, expected, compiled._engine.world.rank)
            return before, clock.seconds(compiled._latest), compiled._engine.learner.switches

        with monkeypatch.context() as patch:
            clock = SimulatedClock(patch, error)
            first, second = on_ranks(with_a_long_last_layer(), plan, run, example=steps[0])
        assert first == second
        return first

    right, still_right, switches = outcome(error=1)
    assert (still_right, switches) == (right, 0)
    wrong, learnt, switches = outcome(error=0.5)
    assert switches == 1 and wrong > 1.05 * right
    assert learnt - right < 0.25 * (wrong - right)
