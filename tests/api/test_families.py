"""Real architectures, trained for several steps under each kind of parallelism, against eager."""

import families
import pytest
import torch
import torch.nn.functional as F
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of
from parity import check_plan
from torch import nn

from optimus_fx import Parallel, Plan

PLANS = {
    "PP": Plan(llm=Parallel(pp=2), encoder=Parallel(pp=2)),
    "TP": Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2)),
    "DP": Plan(llm=Parallel(dp=2)),
}


class Quantised(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.tanh()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class Quirky(Block):
    """A region without gradients, and a backward that is not the forward's derivative."""

    def forward(self, x):
        with torch.no_grad():
            scale = self.norm1(x).abs().mean(-1, keepdim=True)
        return super().forward(x) * scale + Quantised.apply(x)


def plain(*senses):
    return lambda: Plain(senses, block=Quirky), lambda seed: plain_microbatch(seed, senses)


# `torchrun_families.py` has the others, on batches that never repeat.
FAMILIES = {
    "LLaVA": (llava, microbatch),
    "Qwen3-VL": (families.qwen3_vl, families.qwen_vl_microbatch),
    "one encoder": plain("sight"),
    "three encoders": plain("sight", "sound", "touch"),
}


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_eager(family, plan):
    build, make = FAMILIES[family]
    compiled = check_plan(build(), PLANS[plan], steps_of(make, 2, steps=3))[0]
    parts = compiled._engine.layout.parts
    assert len(parts) == (4 if family == "three encoders" else 2)
    assert plan != "TP" or all(part.sharded_blocks >= 4 for part in parts.values())


class Routed(Block):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(16, 2)

    def forward(self, x):
        is_taken = self.router(x).topk(1).indices[..., 0] == 0
        return x.index_put((is_taken,), self.mlp(x[is_taken]))


class DenselyRouted(Routed):
    def forward(self, x):
        share, expert = self.router(x).softmax(-1).topk(1)
        return x + share * torch.where(expert == 0, self.mlp(x), F.silu(x))


@pytest.mark.parametrize("plan", PLANS)
def test_routing_with_fixed_shapes_matches_eager(plan):
    check_plan(Plain(block=DenselyRouted), PLANS[plan], steps_of(plain_microbatch, 2))
