"""`Plan.dtype`, alone and with every other way to save memory."""

import copy
from dataclasses import replace

import pytest
import torch
from models import Plain, llava, microbatch, plain_microbatch, steps_of
from parity import assert_same_training, eager_step, on_ranks, train_compiled, train_eager

import optimus_fx
from optimus_fx import Parallel, Plan, PlanError
from optimus_fx.capture import template
from optimus_fx.compiler import lowering

BF16 = Plan(dtype=torch.bfloat16)
TOGETHER = Plan(llm=Parallel(2, 2, 2), encoder=Parallel(tp=2), sequence_parallel=True)


def gradients_of(compiled, microbatches):
    """A step of SGD on zeroed weights leaves the gradients in them."""
    loss = compiled.step(microbatches[compiled.dp_rank :: compiled.dp_size])
    for parameter in compiled.parameters():
        parameter.data.zero_()
    torch.optim.SGD(compiled.parameters(), lr=1.0).step()
    return loss, {name: -item for name, item in compiled.full_state_dict().items()}


def in_bfloat16(model, microbatches):
    """What the guarantee says, with each microbatch's gradients summed in float32."""
    model = copy.deepcopy(model)
    sums = {name: torch.zeros_like(item) for name, item in model.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16()
        parameter.register_hook(lambda share, name=name: (sums[name].add_(share), None)[1])
    for one in microbatches:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**one)
        (loss / len(microbatches)).backward()
    return sums


def test_gradients_are_computed_in_bfloat16_and_summed_in_float32(monkeypatch, all_tokens):
    monkeypatch.setattr(lowering, "simplify", lambda graph: None)  # it rounds less often
    monkeypatch.setattr(template, "_kept", {})  # so that no layer is lowered already
    microbatches = [plain_microbatch(3 * seed) for seed in range(32)]  # equal label counts
    compiled = optimus_fx.compile(Plain(), BF16)
    compiled.step(microbatches)
    for name, expected in in_bfloat16(Plain(), microbatches).items():
        gradient = dict(compiled.named_parameters())[name].grad
        assert gradient.dtype == torch.float32
        if name != "words.weight":  # its rows are summed in float32 within a microbatch too
            torch.testing.assert_close(gradient, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_all_together_match_eager_as_closely_as_bfloat16_can(recompute):
    model = llava(tie_word_embeddings=True, layers=2, initializer_range=0.05)
    microbatches = steps_of(microbatch, 4)[0]
    plan = replace(TOGETHER, dtype=torch.bfloat16, recompute=recompute)
    loss, gradients = on_ranks(model, plan, lambda c: gradients_of(c, microbatches))[0]
    torch.testing.assert_close(loss, eager_step(model, microbatches), rtol=2e-3, atol=0)
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and "k_proj.bias" not in name:  # that one is zero
            assert (gradients[name] - parameter.grad).norm() < 0.05 * parameter.grad.norm(), name


def test_all_together_match_eager_exactly_in_a_wider_type():
    model, steps = llava(tie_word_embeddings=True, layers=2), steps_of(microbatch, 4)
    plan = replace(TOGETHER, dtype=torch.float32, recompute="full")
    actual = on_ranks(model.bfloat16(), plan, lambda compiled: train_compiled(compiled, steps))[0]
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    assert_same_training(actual, train_eager(model, steps))


def test_masters_keep_updates_that_bfloat16_would_round_away():
    def train(compiled):
        before = compiled.full_state_dict()
        train_compiled(compiled, steps_of(plain_microbatch), lambda p: torch.optim.SGD(p, lr=1e-4))
        return before, compiled.full_state_dict()

    before, after = on_ranks(Plain().bfloat16(), BF16, train, size=2)[0]
    old, new = before["blocks.0.norm1.weight"], after["blocks.0.norm1.weight"]
    assert new.dtype == torch.float32 and not torch.equal(new, old)
    assert torch.equal(new.bfloat16(), old.bfloat16())


def test_a_frozen_weight_gets_no_master_and_then_cannot_train():
    model = Plain().bfloat16()
    model.senses.requires_grad_(False)
    compiled = optimus_fx.compile(model, BF16)
    compiled.step(plain_microbatch(0))
    assert {item.dtype for item in model.senses.parameters()} == {torch.bfloat16}
    model.senses.requires_grad_(True)
    with pytest.raises(PlanError, match=r"no torch\.float32 master.*before compile"):
        compiled.step(plain_microbatch(0))


def test_float16_is_refused():
    with pytest.raises(PlanError, match="unless the loss is scaled"):
        optimus_fx.compile(Plain(), Plan(dtype=torch.float16))
