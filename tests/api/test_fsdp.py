"""Fully sharded weights, against eager and against the same plan without them."""

import copy
import itertools
import re

import peft
import pytest
import torch
import varied
from faults import BeforeProducts
from mixtures import mixtral
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of, with_lora
from parity import (
    adamw,
    assert_as_accurate,
    assert_same_training,
    check_plan,
    eager_gradients_in,
    flat_gradients,
    label_count,
    on_ranks,
    train_compiled,
    train_eager,
)
from threads import ThreadWorld, run_ranks

from optimus_fx import CompiledModel, Parallel, Plan, PlanError, RankError, explain

FSDP = Plan(llm=Parallel(dp=2, fsdp=True))
PLANS = {
    "the LLM alone": Plan(llm=Parallel(dp=3, fsdp=True), encoder=Parallel()),
    "the encoder alone": Plan(llm=Parallel(dp=2), encoder=Parallel(fsdp=True)),
    "two copies": Plan(llm=Parallel(dp=4, fsdp=2)),
    "two copies, kept": Plan(llm=Parallel(dp=4, fsdp=2), memory_limit=1 << 30),
    "PP and TP": Plan(llm=Parallel(2, 2, 2, fsdp=True), encoder=Parallel(fsdp=True), chunks=1),
}


def small_llava():
    return llava(layers=2, tie_word_embeddings=True)


def uneven_steps():
    """A replica has no images, then fewer microbatches, then none."""
    text = [microbatch(seed, images=False) for seed in range(3)]
    images = [varied.llava_microbatch(seed) for seed in range(4)]
    return [[text[0], images[0]], [images[1], text[1], images[2]], [images[3]], text[1:]]


@pytest.mark.parametrize("plan", PLANS)
def test_replicas_with_different_batches_match_eager(plan):
    check_plan(small_llava(), PLANS[plan], uneven_steps())


def test_a_replica_may_call_an_encoder_twice_where_another_calls_it_once():
    build, both = varied.FAMILIES["Qwen3-VL images and video"]
    check_plan(build(), FSDP, [[both(0), varied.qwen_microbatch(1)]])


@pytest.mark.parametrize("llm", [Parallel(dp=4, ep=2, fsdp=True), Parallel(ep=2, fsdp=True)])
def test_sharded_experts_match_eager(llm):
    check_plan(mixtral(), Plan(llm=llm), steps_of(microbatch, 3))


@pytest.mark.parametrize("build", [small_llava, lambda: with_lora(small_llava())])
def test_a_rank_holds_its_share_of_all_weights_and_gradients_between_steps(build):
    model = build()
    ranks = check_plan(model, Plan(llm=Parallel(dp=4, fsdp=True)), steps_of(microbatch, 4))
    whole = sum(x.nbytes for x in model.parameters())
    for compiled in ranks:
        flats = compiled._engine.store.flats.values()
        assert sum(x.untyped_storage().nbytes() for x in flats) < 0.3 * whole


def gathered_bytes(plan, monkeypatch):
    moved, unshard = [], ThreadWorld.unshard
    batches = steps_of(microbatch, 8)[0]

    def noting(world, shard, *groups):
        moved.append(shard.nbytes)
        return unshard(world, shard, *groups)

    def run(compiled):
        compiled.step(batches[compiled.dp_rank :: 2])
        return compiled.explanation.peak_memory_bytes

    with monkeypatch.context() as patch:
        patch.setattr(ThreadWorld, "unshard", noting)
        peak = max(on_ranks(llava(layers=8, intermediate_size=256), plan, run))
    return sum(moved), peak


def test_memory_that_is_left_keeps_weights_gathered(monkeypatch):
    def within(limit):
        return gathered_bytes(Plan(llm=FSDP.llm, fill="fine", memory_limit=limit), monkeypatch)

    (most, least_memory), (least, most_memory) = within(None), within(1 << 30)
    between, memory = within(limit := (least_memory + most_memory) // 2)
    assert least < between < most and most > 6 * least
    assert least_memory < memory <= limit and least_memory < 0.85 * most_memory


def test_each_gather_starts_a_layer_ahead_and_the_table_shows_its_bubbles():
    explanation = explain(llava(), FSDP, microbatch(0))
    summary = explanation.table()
    assert "llm: fsdp shards its weights over 2 ranks" in summary and "\nFSDP " in summary
    targets = [node.name for node in explanation.graph_module.graph.nodes]
    events = re.findall(r"\b(start|wait)_fsdp_all_gather_llm_F0", " ".join(targets))
    assert max(itertools.accumulate(1 if x == "start" else -1 for x in events)) == 2


def test_bfloat16_is_as_accurate_as_eager():
    model, batches = small_llava(), [microbatch(0), microbatch(4)]

    def run(compiled):
        compiled.step(batches[compiled.dp_rank])
        return flat_gradients(compiled)

    actual = on_ranks(model, Plan(llm=FSDP.llm, dtype=torch.bfloat16), run)[0]
    eager, exact = (eager_gradients_in(x, model, batches) for x in (torch.bfloat16, torch.float32))
    assert_as_accurate(actual, eager, exact)


def test_evaluate_predict_and_gathered_see_the_latest_weights():
    model, steps = small_llava(), steps_of(microbatch, 3, steps=1)
    eager = copy.deepcopy(model)
    train_eager(eager, steps)
    outputs, counts = [eager(**x) for x in steps[0]], list(map(label_count, steps[0]))
    loss = sum(x.loss * count for x, count in zip(outputs, counts, strict=True)) / sum(counts)

    def run(compiled):
        train_compiled(compiled, steps)
        own = steps[0][compiled.dp_rank :: 2]
        with compiled.gathered() as whole:
            first = whole(**steps[0][0]).logits
        return first, compiled.evaluate(own), compiled.predict(own, ["logits"])

    for rank, actual in enumerate(on_ranks(model, FSDP, run)):
        expected = outputs[0].logits, loss, [{"logits": x.logits} for x in outputs[rank::2]]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_layer_that_is_unfrozen_later_trains():
    def train(model, run):
        model.blocks[0].requires_grad_(False)
        first = run(steps[:1])
        model.blocks[0].requires_grad_(True)
        history, weights = run(steps[1:])
        return first[0] + history, weights

    steps, eager = steps_of(plain_microbatch, 2), Plain()
    expected = train(eager, lambda own: train_eager(eager, own))
    actual = on_ranks(
        Plain(), FSDP, lambda c: train(c._engine.model, lambda x: train_compiled(c, x))
    )
    assert_same_training(actual[0], expected)


class Branching(Block):
    def forward(self, x):
        return x if x.shape[1] > 12 and x.abs().sum() < 0 else super().forward(x)


@pytest.mark.parametrize("lengths", [[20], [6, 20]])
def test_a_layers_weights_stay_gathered_once_it_is_opaque(lengths):
    steps = [[plain_microbatch(seed, length=length) for seed in range(2)] for length in lengths]
    assert "for opaque modules" in check_plan(Plain(block=Branching), FSDP, steps)[0].table()


def test_a_batch_that_is_refused_for_its_memory_leaves_the_weights_kept():
    roomy = explain(Plain(), Plan(llm=FSDP.llm, memory_limit=1 << 30), plain_microbatch(0))

    def run(compiled):
        compiled.step(plain_microbatch(0))
        with pytest.raises(PlanError, match="needs"):
            compiled.step(plain_microbatch(0, length=600))
        compiled.step(plain_microbatch(0))
        return compiled.table().count("100% of them are gathered once a step")

    plan = Plan(llm=FSDP.llm, memory_limit=2 * roomy.peak_memory_bytes)
    assert on_ranks(Plain(), plan, run) == [2, 2]


def test_a_failure_in_mid_step_ends_on_every_rank_and_training_goes_on():
    steps = steps_of(plain_microbatch, 4)

    def run(compiled):
        calls = itertools.count()

        def fail():
            if compiled.dp_rank and next(calls) == 20:
                raise MemoryError("made up")

        compiled.evaluate(own := steps[0][compiled.dp_rank :: 2])
        compiled.step(own)
        compiled._engine.model.zero_grad()
        with pytest.raises((MemoryError, RankError), match="made up"), BeforeProducts(fail):
            compiled.step(own)
        return train_compiled(compiled, steps)

    for rank, actual in enumerate(on_ranks(Plain(), FSDP, run)):
        assert_same_training(actual, train_eager(Plain(), steps), rank)


@pytest.mark.parametrize("build", [small_llava, lambda: with_lora(small_llava())])
def test_a_run_resumes_under_other_plans_and_exports(build, tmp_path):
    llms = Parallel(dp=4, fsdp=2), Parallel(tp=2), Parallel(cp=3, fsdp=True)
    model, steps = build(), steps_of(microbatch, 2, steps=len(llms))

    def run(world):
        compiled = CompiledModel(
            copy.deepcopy(model), Plan(llm=llm, encoder=Parallel()), world, None
        )
        optimizer = adamw(compiled.parameters())
        if step:
            compiled.load(tmp_path / "saved", optimizer)
        result = train_compiled(compiled, steps[step : step + 1], lambda _: optimizer)
        compiled.save(tmp_path / "saved", optimizer)
        compiled.export(tmp_path / "exported")
        return result[1]

    for step, llm in enumerate(llms):  # noqa: B007
        resumed = run_ranks(llm.least_ranks, run)[0]
    if isinstance(model, peft.PeftModel):
        exported = peft.PeftModel.from_pretrained(small_llava(), tmp_path / "exported")
    else:
        exported = type(model).from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(exported.state_dict(), resumed, rtol=0, atol=0)
    expected = train_eager(model, steps, optimize=adamw)[1]
    torch.testing.assert_close(resumed, dict(expected), rtol=1e-4, atol=2e-5)


def test_a_model_on_the_meta_device_reads_its_shards_from_files(tmp_path):
    model, steps = with_frozen_encoder(small_llava()), steps_of(microbatch, 4)
    model.save_pretrained(tmp_path)

    def run(world):
        with torch.device("meta"):
            empty = with_frozen_encoder(type(model)(model.config))
        plan = Plan(llm=Parallel(dp=4, fsdp=2), encoder_cache=1 << 20)
        return train_compiled(CompiledModel(empty, plan, world, None, tmp_path), steps * 2)

    assert_same_training(run_ranks(4, run)[0], train_eager(model, steps * 2))


def with_frozen_encoder(model):
    model.model.vision_tower.requires_grad_(False)
    return model


def test_the_planner_shards_weights_that_do_not_fit(tmp_path):
    model = llava(layers=7, intermediate_size=512, num_attention_heads=1, num_key_value_heads=1)

    def explained(llm, **options):
        return explain(model, Plan(llm=llm, **options), microbatch(0), world_size=11)

    limit = explained(Parallel()).peak_memory_bytes * 2 // 3
    plan = explained(None, memory_limit=limit).plan
    assert plan.llm.fsdp
    plan.save(tmp_path / "plan.toml")
    assert Plan.load(tmp_path / "plan.toml").llm == plan.llm


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Plan(llm=Parallel(fsdp="node")), "True, False, 'host' or a number"),
        (lambda: Plan(llm=Parallel(dp=4, fsdp=3)), r"fsdp=3.*4"),
        (lambda: Plan(encoder=Parallel(cp=2)), "Give it to the LLM alone"),
    ],
)
def test_degrees_that_make_no_sense_are_refused(build, message):
    with pytest.raises(PlanError, match=message):
        explain(Plain(), build(), plain_microbatch(0))
