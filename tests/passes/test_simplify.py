"""Fewer kernels, and kernels that work in place, compute what the traced ones do."""

import copy
from collections import Counter

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from models import llava, microbatch
from parity import assert_step_matches
from torch import nn

import optimus_fx
from optimus_fx import Plan
from optimus_fx.ir.graphs import kernel_name, operations

BINARY = {
    "add": lambda a, b: a + b,
    "add twice": lambda a, b: torch.add(a, b, alpha=2),
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b.tanh(),
    "multiply and add": lambda a, b: a + a.tanh() * (b * 0.3),
    "divide": lambda a, b: a / (b * b + 1),
    "transposed": lambda a, b: a.mT + b * 0.5,
    "row": lambda a, b: a[:1] * 0.5 + b,
    "viewed": lambda a, b: (a.view(-1) * 0.5).view(4, 4) + b,
    "gate": lambda a, b: a * torch.sigmoid(1.702 * a),
    "shared gate": lambda a, b: a * (gate := torch.sigmoid(1.702 * a)) + gate * b,
    "rotate": lambda a, b: torch.cat([-a[:, 2:], a[:, :2]], 1),
    "overlap": lambda a, b: torch.cat([a[:, :3], a[:, 2:]], 1)[:, 1:],
    "norm": lambda a, b: a * (a.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    "own product": lambda a, b: (c := a * 0.5) + c @ b,
    "two products": lambda a, b: (a[None] @ b + b[None] @ a.tanh())[0].tanh(),
    "gated": lambda a, b: nn.functional.silu(a.view(2, 2, 4)).mul(b.view(2, 2, 4)).view(4, 4),
    "unmarked view": lambda a, b: (c := a * 0.5).unsafe_chunk(1)[0] * (c + b).tanh(),
    "huge mask": lambda a, b: a + 9 * b * (torch.zeros_like(a) * torch.finfo(a.dtype).min),
    "wider": lambda a, b: (a.float() * 0.5).double().detach() + b,
}


class Program(nn.Module):
    def __init__(self, lines):
        super().__init__()
        torch.manual_seed(0)
        self.lines = lines
        self.layers = nn.ModuleList(nn.Linear(4, 4, dtype=torch.float64) for _ in lines)

    def forward(self, x):
        values = [self.layers[0](x)]
        for layer, (name, first, second, is_projected) in zip(self.layers, self.lines, strict=True):
            result = BINARY[name](
                values[-1 - first % len(values)], values[-1 - second % len(values)]
            )
            values.append(layer(result) if is_projected else result.contiguous())
        return values[-1].square().mean() + values[len(values) // 2].mean()


LINES = st.tuples(
    st.sampled_from(list(BINARY)), st.integers(0, 2), st.integers(0, 2), st.booleans()
)


@settings(max_examples=40)
@example([(name, 0, 1, True) for name in BINARY], "none")
@given(st.lists(LINES, min_size=3, max_size=8), st.sampled_from(["none", "full"]))
def test_any_program_of_light_kernels_matches_eager(lines, recompute):
    model, batch = Program(lines), {"x": torch.randn(4, 4, dtype=torch.float64)}
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan(recompute=recompute))
    assert_step_matches(compiled, model, batch)


def test_a_llava_loses_its_padded_gradients_and_sigmoids_and_reuses_memory(all_tokens):
    step = optimus_fx.explain(llava(), Plan(), microbatch(0)).graph_module
    kernels = Counter(
        kernel_name(n) for segment in step.children() for n in operations(segment.graph)
    )
    assert not kernels["sigmoid"] and not kernels["sigmoid_backward"]
    assert kernels["slice_backward"] == 1  # of the features, without the class token
    assert kernels["addcmul_"] > kernels["addcmul"] and kernels["mul_"]
    assert not any(segment.graph.eliminate_dead_code() for segment in step.children())


class Patches(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.scale, self.embed = nn.Linear(3, 3), nn.Conv3d(2, 5, (1, 2, 3), bias=bias)

    def forward(self, x):
        return self.embed(self.scale(x)).square().mean()


@pytest.mark.parametrize("bias", [True, False])
def test_a_convolution_over_its_whole_input_is_a_product(bias):
    model = Patches(bias).double()
    compiled = optimus_fx.compile(copy.deepcopy(model), Plan())
    for count in (4, 7):
        assert_step_matches(compiled, model, {"x": torch.randn(count, 2, 1, 2, 3).double()})
    assert not any("convolution" in segment.code for segment in compiled.graph_module.children())
