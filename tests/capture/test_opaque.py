"""A module that cannot be traced runs as it is, and costs only its own sharding."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from models import Block, Plain, llava, plain_microbatch, steps_of
from parity import (
    assert_as_accurate,
    assert_same_training,
    check_plan,
    eager_gradients_in,
    flat_gradients,
    on_ranks,
    train_compiled,
    train_eager,
)
from torch import nn
from varied import FAMILIES

import optimus_fx
from optimus_fx import Parallel, Plan

PLANS = {
    "DP": Plan(llm=Parallel(dp=2)),
    "PP": Plan(llm=Parallel(pp=2), encoder=Parallel(pp=2)),
    "TP": Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2)),
}


class Experts(nn.Module):
    """The loop follows the routing. No token ever goes to the last expert."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        with torch.no_grad():
            self.router.bias[-1] = -100

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            is_taken = chosen == index
            result[is_taken] = self.experts[index](x[is_taken]) * shares[is_taken, None]
        return result


class NumpySine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return torch.from_numpy(gradient.numpy() * np.cos(x.detach().numpy()))


class ThroughNumpy(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)

    def forward(self, x):
        return NumpySine.apply(super().forward(x))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.positive, self.negative = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        if x.sum() > 0:
            return self.positive(x)
        return self.negative(x).tanh()


class Holding(Block):
    """Attention and an MLP that TP can shard, and then a module that cannot be traced."""

    def __init__(self, kind):
        super().__init__()
        self.stubborn = kind()

    def forward(self, x):
        x = super().forward(x)
        return x + self.stubborn(x)


def holding(kind):
    return Plain(block=functools.partial(Holding, kind))


def varied_microbatch(seed):
    return plain_microbatch(seed, length=6 + 3 * seed)


def tp_blocks(table):
    """The LLM's first row in the summary is: part, dp, pp, tp, TP blocks, and so on."""
    return int(next(row for row in map(str.split, table.splitlines()) if row[:1] == ["llm"])[4])


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("kind", [Experts, ThroughNumpy, Branching])
def test_a_layer_with_an_untraceable_module_matches_eager(kind, plan):
    table = check_plan(holding(kind), PLANS[plan], steps_of(varied_microbatch, 2))[0].table()
    assert "opaque" in table.lower() and "stubborn" in table
    assert plan != "TP" or tp_blocks(table) == 4


@pytest.mark.parametrize("plan", PLANS)
def test_an_expert_that_gets_no_token_has_no_gradient(plan):
    """Under DP, an expert that gets tokens on one replica alone has one on both."""
    model = holding(Experts)
    batch = [plain_microbatch(seed, length=length) for seed, length in ((0, 2), (3, 3))]
    eager = copy.deepcopy(model)
    for one in batch:
        eager(**one).backward()
    unused = {name for name, parameter in eager.named_parameters() if parameter.grad is None}
    assert "blocks.0.stubborn.experts.3.weight" in unused

    def without_gradient(compiled):
        compiled.step(batch[compiled.dp_rank :: compiled.dp_size])
        return {name for name, parameter in compiled.named_parameters() if parameter.grad is None}

    # A rank may also lack the gradient of a parameter that another rank optimizes.
    assert set.intersection(*on_ranks(model, PLANS[plan], without_gradient)) == unused


@pytest.mark.parametrize("plan", PLANS)
def test_a_loop_over_experts_in_bfloat16_is_as_accurate_as_eager(plan):
    """The routing is given by position, so that rounding cannot change a choice."""

    class ByPosition(Experts):
        def forward(self, x):
            chosen = (torch.arange(x.shape[-2]) % 3).expand(x.shape[:-1])
            shares, result = self.router(x).softmax(-1), torch.zeros_like(x)
            # The loop still reads the router, so it stays opaque.
            for index in (chosen + 0 * shares.argmax(-1)).unique().tolist():
                where = torch.where(chosen == index)
                output = self.experts[index](x[where]) * shares[..., index][where][:, None]
                result = result.index_put(where, output.to(x.dtype), accumulate=True)
            return result

    model, batches = holding(ByPosition), [plain_microbatch(0), plain_microbatch(0)]

    def run(compiled):
        compiled.step(batches[compiled.dp_rank :: compiled.dp_size])
        return flat_gradients(compiled), compiled.table()

    actual, table = on_ranks(model, replace(PLANS[plan], dtype=torch.bfloat16), run)[0]
    eager, exact = (eager_gradients_in(x, model, batches) for x in (torch.bfloat16, torch.float32))
    assert_as_accurate(actual, eager, exact)
    assert "opaque" in table.lower() and "stubborn" in table


@pytest.mark.parametrize("plan", PLANS)
def test_mixtral_with_a_loop_of_the_users_own_over_its_experts_matches_eager(plan):
    model = llava(hf.MixtralConfig, layers=2, num_local_experts=4)
    model.model.language_model.set_experts_implementation("eager")
    own = type("Own", (type(model.model.language_model.layers[0].mlp.experts),), {})
    for layer in model.model.language_model.layers:
        layer.mlp.experts.__class__ = own
    table = check_plan(model, PLANS[plan], steps_of(FAMILIES["LLaVA"][1], 2))[0].table()
    assert "opaque" in table.lower() and "experts" in table
    assert plan != "TP" or tp_blocks(table) >= 2


@pytest.mark.parametrize("family", ["LLaVA", "Qwen2.5-VL"])
def test_a_model_set_to_flash_attention_trains_as_with_sdpa_and_keeps_its_config(family):
    build, make = FAMILIES[family]
    model, steps = build(), steps_of(make, 2)
    expected = train_eager(build(), steps)
    configs = [module.config for module in model.modules() if hasattr(module, "config")]
    for config in configs:
        # The public setter would look for the package, which needs a GPU.
        config._attn_implementation_internal = "flash_attention_2"
    before = [config.to_dict() for config in configs]

    assert_same_training(train_compiled(optimus_fx.compile(model, Plan()), steps), expected)
    after = [module.config for module in model.modules() if hasattr(module, "config")]
    assert [config.to_dict() for config in after] == before
    assert {config._attn_implementation for config in after} == {"flash_attention_2"}
