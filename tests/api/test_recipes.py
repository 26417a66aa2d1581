"""Freezing, LoRA, parameter groups and LayerDrop, against eager."""

import copy

import families
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of
from parity import check_plan, eager_step, on_ranks
from test_families import PLANS
from torch import nn

import optimus_fx
from optimus_fx import Plan, explain

FROZEN = {
    "encoder": ("vision_tower",),
    "LLM": ("language_model", "lm_head"),
    "all but the projector": ("vision_tower", "language_model", "lm_head"),
}


def frozen(recipe):
    model = llava(layers=2)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in FROZEN[recipe]))
    return model


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("recipe", FROZEN)
def test_frozen_parts_match_eager_with_no_gradient_work_or_optimizer_state(recipe, plan):
    model, made = frozen(recipe), []

    def sgd(parameters):
        made.append(torch.optim.SGD(parameters, lr=0.5, momentum=0.9, weight_decay=0.01))
        return made[-1]

    compiled = check_plan(model, PLANS[plan], steps_of(microbatch, 2), optimize=sgd)[0]
    assert all(parameter.requires_grad for own in made for parameter in own.state)
    calls = compiled.explanation._step.lowered[0].calls
    summed = {name for call in calls for name in call.reads("gradient")}
    assert summed and all(model.get_parameter(name).requires_grad for name in summed)


def test_frozen_parts_keep_only_the_activations_that_backward_needs():
    def kept(model, part):
        work = explain(model, Plan(), microbatch(0))._step.timeline.work
        return sum(one.kept for one in work.microbatches[0] if (one.part, one.phase) == (part, "F"))

    tower, whole = "model.vision_tower", llava(layers=2)
    projector = 4 * 2 * 4 * (16 + 3 * 32)  # bytes: its input, and its three results
    assert kept(frozen("encoder"), tower) <= 1.1 * projector < kept(whole, tower) / 4
    assert kept(frozen("LLM"), "llm") < 0.8 * kept(whole, "llm")


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    "build", [lambda: llava(layers=2), families.gemma3], ids=["LLaVA", "Gemma"]
)
def test_lora_matches_eager(build, plan):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(build(), config)
    compiled = check_plan(model, PLANS[plan], steps_of(gemma_or_llava(model), 2))[0]
    parts = compiled._engine.layout.parts
    assert len(parts) == 2
    assert plan != "TP" or [part.sharded_blocks for part in parts.values()] == sharded_blocks(
        build()
    )


def sharded_blocks(model):
    layout = explain(model, PLANS["TP"], gemma_or_llava(model)(0))._step.layout
    return [part.sharded_blocks for part in layout.parts.values()]


def gemma_or_llava(model):
    return families.gemma3_microbatch if model.config.model_type == "gemma3" else microbatch


def test_lora_with_dropout_and_adapters_of_another_type_is_sharded_as_its_base_is():
    config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)
    model = peft.get_peft_model(llava(layers=2).bfloat16(), config)
    assert sharded_blocks(model) == sharded_blocks(llava(layers=2))


@pytest.mark.parametrize("plan", PLANS)
def test_groups_a_scheduler_and_fused_adamw_with_accumulation_and_evaluation(plan):
    """The last batch is short, and has fewer microbatches than there are stages."""
    steps = [*steps_of(microbatch, 2, steps=3), [microbatch(7, samples=1)]]
    held_out = [microbatch(9), microbatch(8)]

    def train(model, step, evaluate):
        named = dict(model.named_parameters())
        groups = [
            {"params": [p for n, p in named.items() if "vision" in n], "lr": 1e-3},
            {"params": [p for n, p in named.items() if "vision" not in n], "weight_decay": 0.3},
        ]
        optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-3, fused=True)
        scheduler, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for pair in (steps[:2], steps[2:]):
            losses += [step(batch * (2 // len(batch) if plan == "DP" else 1)) for batch in pair]
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append(evaluate(held_out))
        return losses

    def compiled_run(compiled):
        def sharded(call):
            return lambda batch: call(batch[compiled.dp_rank :: compiled.dp_size])

        losses = train(compiled, sharded(compiled.step), sharded(compiled.evaluate))
        return losses, compiled.full_state_dict()

    eager = llava(layers=2)
    actual = on_ranks(eager, PLANS[plan], compiled_run)[0]
    losses = train(
        eager, lambda b: eager_step(eager, b), lambda b: eager_step(copy.deepcopy(eager), b)
    )
    torch.testing.assert_close(actual, (losses, dict(eager.state_dict())), rtol=1e-4, atol=1e-5)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 512), nn.Linear(512, 16)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).tanh(), 0.5))


class Summing(Plain):
    def logits(self, text, media):
        return self.head(self.words(text) + self.senses["sight"](media["sight"]))


@pytest.mark.parametrize(("plan", "reached"), [("TP", 0.5), ("DP", 0.75)])
def test_dropout_masks_are_independent_on_shards_and_on_replicas(plan, reached):
    """With one token, a unit's bias moves only if some replica kept that unit."""
    model, name = Summing(block=Wide), "senses.sight.1.up.bias"
    batch = {key: item[:1] for key, item in plain_microbatch(0).items()}
    batch["sight"] = batch["sight"][:, :1]

    def train(compiled):
        compiled.step(batch)
        torch.optim.SGD(compiled.parameters(), lr=1e4).step()
        return compiled.full_state_dict()

    moved = on_ranks(model, PLANS[plan], train)[0][name] != model.get_parameter(name)
    assert moved.float().mean() == pytest.approx(reached, abs=0.1)
    assert (moved[:256] != moved[256:]).float().mean() > 0.25


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters, scale=lambda parameter: 1):
        super().__init__(parameters, {"lr": 0.0})
        self.scale, self.steps = scale, []

    @torch.no_grad()
    def step(self):
        self.steps.append(None)
        for group in self.param_groups:
            for parameter in (own for own in group["params"] if own.grad is not None):
                parameter -= group["lr"] * self.scale(parameter) * parameter.grad.sign()


def step_once(optimize):
    def train(compiled):
        optimizer = optimize(compiled.parameters())
        compiled.step(plain_microbatch(0))
        optimizer.step()
        return optimizer

    return on_ranks(Plain(), PLANS["DP"], train)[0]


@pytest.mark.parametrize("kind", ["Adafactor", "Muon"])
def test_an_optimizer_that_needs_whole_matrices_matches_eager(kind):
    def optimize(parameters):
        matrices = [own for own in parameters if own.dim() == 2]
        return hf.Adafactor(matrices) if kind == "Adafactor" else torch.optim.Muon(matrices, 1e-6)

    check_plan(Plain(), PLANS["DP"], steps_of(plain_microbatch, 2), optimize=optimize)


def test_trying_an_optimizer_leaves_it_as_it_was():
    assert step_once(Signs).steps == [None]
    assert step_once(lambda own: Signs(own, torch.rand_like)).steps == [None]


class Skipping(Block):
    def __init__(self, layerdrop):
        super().__init__()
        self.layerdrop = layerdrop

    def forward(self, x):
        return x if torch.rand([]) < self.layerdrop else super().forward(x)


def test_layerdrop_matches_eager_at_either_end_and_draws_in_between():
    for layerdrop in (0.0, 1.0):
        model = Plain(block=Skipping, layerdrop=layerdrop)
        check_plan(model, PLANS["DP" if layerdrop else "PP"], steps_of(plain_microbatch, 2))
    compiled = optimus_fx.compile(Plain((), block=Skipping, layerdrop=0.5), Plan())
    assert len({compiled.step(plain_microbatch(0, ())).item() for _ in range(60)}) == 4
