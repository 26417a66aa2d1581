"""Mixtures of experts against eager, with their experts whole and divided."""

import copy
import itertools

import peft
import pytest
import torch
import transformers as hf
from mixtures import MIXTURES, mixtral, qwen3_vl_moe
from models import llava, microbatch, steps_of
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
from safetensors.torch import load_file, save_file
from threads import run_ranks

import optimus_fx
from optimus_fx import CompiledModel, Parallel, Plan, PlanError, RankError
from optimus_fx.capture import grouped
from optimus_fx.passes import experts

EP = Plan(llm=Parallel(ep=2))
PLANS = {
    "DP and PP": Plan(llm=Parallel(dp=2, pp=2), encoder=Parallel(), chunks=1),
    "TP": Plan(llm=Parallel(tp=2), encoder=Parallel()),
    "EP": EP,
    "EP of DP": Plan(llm=Parallel(dp=4, ep=2), recompute="full"),
    "EP and PP": Plan(llm=Parallel(pp=2, ep=2), encoder=Parallel(), chunks=1),
    "EP and TP": Plan(llm=Parallel(tp=2, ep=2), encoder=Parallel(), recompute="selective"),
    "EP and SP": Plan(llm=Parallel(tp=2, ep=2), encoder=Parallel(), sequence_parallel=True),
}
CASES = {
    "Mixtral": ["EP of DP", "EP and SP"],
    "Qwen3-VL-MoE": ["DP and PP", "TP", "EP and PP"],
    "Qwen3.5-MoE": ["EP and TP"],
    "gpt-oss": ["EP and TP"],
    "DeepSeek-V3": ["EP"],
}


def gradients_of(compiled, microbatches):
    loss = compiled.step(microbatches[compiled.dp_rank :: compiled.dp_size])
    return {"loss": loss} | flat_gradients(compiled)


@pytest.mark.parametrize(("family", "plan"), [(x, plan) for x in CASES for plan in CASES[x]])
def test_a_mixture_matches_eager_on_an_odd_number_of_varied_microbatches(family, plan):
    build, make = MIXTURES[family]
    compiled = check_plan(build(), PLANS[plan], steps_of(make, 3))[0]
    placed, llm = compiled._engine.layout.parameters, PLANS[plan].llm
    held = [x for name, x in placed.items() if name.endswith("experts.down_proj")]
    assert held and all(x.local_shape[0] * llm.ep == x.shape[0] for x in held)
    assert all((x.shard is not None) == (llm.tp > 1 and family != "gpt-oss") for x in held)
    assert "No template" not in compiled.table() and "experts is opaque" not in compiled.table()


def test_experts_take_only_live_tokens_and_one_may_get_none():
    model, batches = mixtral(experts=16), [microbatch(n, samples=1, padded=True) for n in (0, 1)]
    ranks = check_plan(model, EP, [batches])
    first, last = (
        torch.cat([sum(notes[2] for notes in c._engine.loads[layer]) for c in ranks])
        for layer in sorted(ranks[0]._engine.loads)
    )
    # The last token that is no padding predicts nothing, and the last layer needs only labels.
    assert (first.sum(), last.sum()) == (2 * 2 * 7, 2 * sum(map(label_count, batches)))
    assert not last.all()
    table = ranks[1].table(view="experts")
    assert "8-15" in table and " ".join(map(str, last[8:].tolist())) in table
    assert "\nEP " in ranks[0].table()


@pytest.mark.parametrize("plan", ["TP", "EP and PP"])
def test_the_routers_loss_is_averaged_over_the_microbatches(plan):
    model, make = qwen3_vl_moe(router_aux_loss_coef=0.5), MIXTURES["Qwen3-VL-MoE"][1]
    batches = [make(seed) | {"output_router_logits": True} for seed in range(3)]
    eager, labels = copy.deepcopy(model), sum(map(label_count, batches))
    loss = 0
    for batch in batches:
        output = eager(**batch)
        balance = 0.5 * output.aux_loss
        loss += (output.loss - balance) * label_count(batch) / labels + balance / len(batches)
    loss.backward()
    expected = {name: x.grad.flatten() for name, x in eager.named_parameters()} | {"loss": loss}
    for actual, table in on_ranks(
        model, PLANS[plan], lambda c: (gradients_of(c, batches), c.table())
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        assert "No template" not in table


def test_bfloat16_is_as_accurate_as_eager():
    """Every token takes every expert, so that rounding cannot change a choice."""
    model, batches = mixtral(num_experts_per_tok=4), [microbatch(0), microbatch(4)]
    plan = Plan(llm=Parallel(ep=2), dtype=torch.bfloat16)
    actual = on_ranks(model, plan, lambda c: gradients_of(c, batches))[0]
    assert actual.pop("loss") == pytest.approx(
        sum(model(**x).loss.item() for x in batches) / 2, 1e-2
    )
    model.set_experts_implementation("eager")
    eager, exact = (eager_gradients_in(x, model, batches) for x in (torch.bfloat16, torch.float32))
    assert_as_accurate(actual, eager, exact)


def test_lora_on_attention_trains_with_frozen_experts_and_lora_on_experts_needs_them_whole():
    def adapted(**targets):
        return peft.get_peft_model(
            mixtral(), peft.LoraConfig(r=2, init_lora_weights=False, **targets)
        )

    steps = steps_of(microbatch, 2)
    check_plan(adapted(target_modules=r".*language_model.*[qv]_proj"), EP, steps)
    model = adapted(
        target_modules=[], target_parameters=["experts.down_proj", "experts.gate_up_proj"]
    )
    with pytest.raises(PlanError, match=r"ep=2, but .*adapter.* Use ep in \[1\]"):
        on_ranks(model, EP, lambda c: c.step(steps[0][0]))
    check_plan(model, PLANS["TP"], steps)


def test_replicas_may_need_different_passes_of_a_frozen_llm_or_have_no_data():
    """Text alone needs no backward, so each replica borrows the kind that it lacks."""
    model = mixtral()
    model.model.language_model.requires_grad_(False)
    text = [microbatch(seed, images=False) for seed in range(3)]
    steps = [[text[0], microbatch(5), text[1]], [microbatch(6)], [microbatch(7), text[2]]]
    check_plan(model, PLANS["EP and PP"], steps)


def test_evaluate_and_predict_leave_out_the_padding():
    model, batches = mixtral().eval(), [microbatch(seed) for seed in range(3)]

    def run(compiled):
        own = batches[compiled.dp_rank :: 2]
        return compiled.evaluate(own), compiled.predict(own, ["logits"])

    outputs = [model(**batch) for batch in batches]
    counts = list(map(label_count, batches))
    loss = sum(x.loss * count for x, count in zip(outputs, counts, strict=True)) / sum(counts)
    for rank, actual in enumerate(on_ranks(model, EP, run)):
        torch.testing.assert_close(actual, (loss, [{"logits": x.logits} for x in outputs[rank::2]]))


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mixture, self.calls = mixtral(), 0

    def forward(self, **batch):
        self.calls += 1
        return self.mixture(**batch).loss


@pytest.mark.parametrize("llm", [Parallel(dp=2), Parallel(tp=2, ep=2)], ids=["DP", "EP and TP"])
def test_padding_adds_to_no_counter_and_to_no_profiles_tokens(llm):
    def run(compiled):
        for counts in (3, 1), (2, 0):
            compiled.step([microbatch(0)] * counts[compiled.dp_rank], profile=True)
        tokens = compiled.profile.tokens_per_second * compiled.profile.step_seconds
        return compiled._engine.model.calls, round(tokens)

    tokens = 2 * microbatch(0)["input_ids"].numel()
    expected = [(5, tokens)] * llm.tp + [(1, tokens)] * llm.tp
    assert on_ranks(Counting(), Plan(llm=llm, encoder=Parallel()), run) == expected


def test_a_failure_between_a_dispatch_and_its_combine_ends_on_every_rank(monkeypatch):
    steps, calls = steps_of(microbatch, 4), itertools.count(1)

    def by_expert(rows, order):
        if next(calls) == 6:
            raise MemoryError("too many tokens")
        return rows[order]

    def run(compiled):
        with pytest.raises((MemoryError, RankError), match="too many tokens"):
            compiled.step(steps[0][compiled.dp_rank :: 2])
        return train_compiled(compiled, steps)

    monkeypatch.setattr(experts, "by_expert", by_expert)
    for rank, actual in enumerate(on_ranks(mixtral(), EP, run)):
        assert_same_training(actual, train_eager(mixtral(), steps), rank)


def test_files_of_single_experts_load_and_a_run_resumes_under_another_ep_and_exports(tmp_path):
    model, steps = mixtral(experts=12), steps_of(microbatch, 2)
    model.save_pretrained(tmp_path / "given")
    assert any("experts.11.w3" in key for key in load_file(tmp_path / "given/model.safetensors"))

    def train(plan, step):
        def run(world):
            with torch.device("meta"):
                empty = type(model)(model.config)
            compiled = CompiledModel(empty, plan, world, None, tmp_path / "given")
            optimizer = adamw(compiled.parameters())
            if step:
                compiled.load(tmp_path / "saved", optimizer)
            result = train_compiled(compiled, steps[step : step + 1], lambda _: optimizer)
            compiled.save(tmp_path / "saved", optimizer)
            compiled.export(tmp_path / "exported")
            return result[1]

        return run_ranks(plan.llm.ep * plan.llm.tp, run)[0]

    train(PLANS["EP and TP"], 0)
    resumed = train(Plan(llm=Parallel(ep=3)), 1)
    exported = type(model).from_pretrained(tmp_path / "exported").state_dict()
    torch.testing.assert_close(exported, resumed, rtol=0, atol=0)
    expected = train_eager(model, steps, optimize=adamw)[1]
    torch.testing.assert_close(resumed, dict(expected), rtol=1e-4, atol=2e-5)


def test_transposed_experts_load(tmp_path):
    model = qwen3_vl_moe(moe_intermediate_size=12)
    state = model.state_dict()
    stored = {name: x.mT.contiguous() if ".experts." in name else x for name, x in state.items()}
    save_file(stored, tmp_path / "model.safetensors")
    example = MIXTURES["Qwen3-VL-MoE"][1](0)
    loaded = on_ranks(
        qwen3_vl_moe(moe_intermediate_size=12).apply(
            lambda x: [p.data.zero_() for p in x.parameters()]
        ),
        EP,
        lambda compiled: compiled.full_state_dict(),
        example=example,
        weights=tmp_path,
    )
    torch.testing.assert_close(loaded[0], dict(state), rtol=0, atol=0)


def regularised(model, batch):
    return model(**batch).loss + model.model.language_model.layers[0].mlp.experts.down_proj.sum()


@pytest.mark.parametrize(
    ("build", "llm", "loss", "message"),
    [
        (mixtral, Parallel(dp=3, ep=2), None, r"must divide dp.*Use ep in \[1, 3\]"),
        (mixtral, Parallel(dp=6, ep=3), None, r"a layer has 4 experts. Use ep in \[1, 2\]"),
        (llava, Parallel(ep=2), None, "has no experts"),
        (mixtral, Parallel(ep=2), regularised, "down_proj is also read outside"),
    ],
)
def test_what_cannot_be_divided_is_refused(build, llm, loss, message):
    with pytest.raises(PlanError, match=message):
        optimus_fx.explain(build(), Plan(llm=llm), microbatch(0), loss=loss)


def test_a_plan_keeps_its_ep_and_the_planner_divides_experts_that_do_not_fit(tmp_path):
    model = llava(hf.MixtralConfig, layers=2, num_local_experts=32, intermediate_size=256)
    undivided, halved = (
        optimus_fx.explain(model, Plan(llm=Parallel(dp=2, ep=ep)), microbatch(0)) for ep in (1, 2)
    )
    assert halved.peak_memory_bytes < 0.72 * undivided.peak_memory_bytes
    halved.plan.save(tmp_path / "plan.toml")
    assert Plan.load(tmp_path / "plan.toml").llm == Parallel(dp=2, ep=2)
    searched = optimus_fx.explain(model, Plan(llm=None), microbatch(0), world_size=2)
    assert searched.plan.llm.ep == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tokens", [0, 7])
def test_the_operators_match_a_dense_mixture(dtype, tokens):
    """float32 takes PyTorch's grouped kernel, and float64 the loop. No token picks expert 2."""
    torch.manual_seed(0)
    shapes = (tokens, 8), (tokens, 2), (4, 8, 12), (4, 12), (4, 12, 8), (4, 8)
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    x, weights, up, up_bias, down, down_bias = inputs
    choices = torch.tensor([0, 1, 3])[torch.randint(3, (tokens, 2))]
    actual = grouped.run_experts(x, choices, weights, (up, up_bias), torch.tanh, (down, down_bias))
    each = (x @ up + up_bias[:, None]).tanh() @ down + down_bias[:, None]
    expected = (each[choices, torch.arange(tokens)[:, None]] * weights[..., None]).sum(1)
    given = torch.randn_like(expected)
    results = ((out, torch.autograd.grad(out, inputs, given)) for out in (actual, expected))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
