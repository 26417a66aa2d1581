"""The rules that lower encoders to Triton: what they match and leave, and eager's gradients."""

import copy
from collections import Counter

import families
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of
from parity import assert_step_matches, check_plan
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.ir.graphs import is_attention, kernel_name, named
from optimus_fx.triton_kernels.devices import leave_free

pytest.importorskip("triton")
TRITON = Plan(kernels="triton")
TP2 = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), kernels="triton")
HEAVY = {"mm", "addmm", "addmm_", "bmm", "convolution", "convolution_backward"}
LIGHT = {"gelu", "sigmoid", "silu", "rsqrt", "native_layer_norm", "native_layer_norm_backward"}
aten = torch.ops.aten


def nodes(compiled, of_llm=False):
    """Of the first microbatch."""
    module = compiled.graph_module
    return [
        node
        for call in module.graph.find_nodes(op="call_module")
        if call.meta["action"].task.is_llm == of_llm and call.meta["action"].task.microbatch == 0
        for node in getattr(module.get_submodule(call.target), "graph", torch.fx.Graph()).nodes
    ]


def kernels(compiled, of_llm=False):
    return Counter(map(kernel_name, nodes(compiled, of_llm)))


def calls_of(compiled, name):
    return [node for node in nodes(compiled) if kernel_name(node) == f"triton.{name}"]


FAMILIES = {
    "LLaVA": (llava, microbatch),
    "SmolVLM": (families.smolvlm, families.smolvlm_microbatch),
    "Qwen2.5-VL": (families.qwen_vl, families.qwen_vl_microbatch),
    "Qwen2-Audio": (families.qwen_audio, families.qwen_audio_microbatch),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_encoder_is_wholly_lowered_and_matches_eager(family, all_tokens):
    build, make = FAMILIES[family]
    compiled = check_plan(build(), TP2, steps_of(make, 1))[0]
    assert "Triton, 100.0% of FLOPs" in compiled.table()
    assert not (HEAVY | LIGHT) & set(kernels(compiled))
    assert not any(name.startswith("triton") for name in kernels(compiled, of_llm=True))
    masks = [node.args[3] for node in calls_of(compiled, "attention")]
    assert len(masks) == 2 and all(masks) == (family in ("SmolVLM", "Qwen2-Audio"))


def test_llavas_kernels_are_fused(all_tokens):
    explained = explain(llava(), TRITON, microbatch(0))
    counts = kernels(explained)
    assert counts["triton.add_product"] == 2 * 6 + 2
    assert counts["triton.linear_activation"] == counts["triton.linear_activation_backward"] == 3
    # A residual add joins the norm that follows it in the same layer.
    assert sum(bool(node.args[1]) for node in calls_of(explained, "layer_norm")) >= 2
    assert sum(bool(node.args[5]) for node in calls_of(explained, "layer_norm_backward")) == 4


def test_qwens_windows_are_one_launch_and_its_gate_is_fused():
    explained = explain(families.qwen_vl(), TRITON, families.qwen_vl_microbatch(0))
    assert [bool(node.args[4]) for node in calls_of(explained, "attention")] == [True, True]
    assert sum(bool(node.args[3]) for node in calls_of(explained, "linear_activation")) == 2
    assert kernels(explained)["triton.gated_backward"] == 2


class Gated(nn.Module):
    """Both halves come from one product."""

    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return (F.silu(gate) * up).repeat(1, 1, 2)


class RmsBlock(Block):
    def __init__(self, gate):
        super().__init__()
        self.norm1 = hf.models.llama.modeling_llama.LlamaRMSNorm(16)
        self.norm2 = hf.models.gemma.modeling_gemma.GemmaRMSNorm(16)
        self.out = nn.Sequential(self.out, nn.RMSNorm(16, eps=1e-6))
        self.mlp[1] = gate


GATES = {"relu": nn.ReLU(inplace=True), "tanh": nn.GELU("tanh"), "gated": Gated()}


@pytest.mark.parametrize("gate", GATES)
def test_rms_norms_and_activations_are_lowered_and_match_eager(gate):
    model = Plain(block=RmsBlock, gate=GATES[gate])
    counts = kernels(check_plan(model, TRITON, steps_of(plain_microbatch, 1))[0])
    assert counts["triton.rms_norm"] == counts["triton.rms_norm_backward"] == 6
    assert not (HEAVY | LIGHT | {"relu", "threshold_backward", "silu_backward"}) & set(counts)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_to_float32_as_eagers_is(autocast):
    def gradients(dtype, run):
        model, batch = Plain(block=RmsBlock, gate=Gated()).half().float(), plain_microbatch(0)
        if not autocast:
            model, batch = model.to(dtype), {**batch, "sight": batch["sight"].half().to(dtype)}
        with torch.autocast("cpu", torch.float16, enabled=autocast and dtype == torch.float16):
            ran = run(model, batch)
        return torch.cat([item.grad.flatten().float() for item in model.parameters()]), ran

    def eager(model, batch):
        model(**batch).backward()

    def lowered(model, batch):
        compiled = optimus_fx.compile(model, TRITON)
        compiled.step(batch)
        return kernels(compiled)

    exact, rounded = gradients(torch.float32, eager)[0], gradients(torch.float16, eager)[0]
    actual, counts = gradients(torch.float16, lowered)
    assert (actual - exact).norm() < 2 * (rounded - exact).norm()
    assert counts["triton.rms_norm"] == counts["triton.rms_norm_backward"] == 6
    assert not (HEAVY | LIGHT) & set(counts)


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize("style", ["post-norm", "interleaved"])
def test_lowering_holds_across_stages_and_recomputation(style, recompute):
    plan = Plan(llm=Parallel(pp=2), encoder=Parallel(pp=2), kernels="triton", recompute=recompute)
    compiled = check_plan(Plain(style=style), plan, steps_of(plain_microbatch, 2, steps=1))[0]
    assert "Triton, 100.0% of FLOPs" in compiled.table()


def test_a_frozen_encoder_keeps_no_input_of_its_activations():
    model = Plain()
    model.senses.requires_grad_(False)
    compiled = check_plan(model, TRITON, steps_of(plain_microbatch, 1))[0]
    assert [node.args[5] for node in calls_of(compiled, "linear_activation")] == [False, False]


class OnCuda(Block):
    """Calls one of SDPA's GPU operators, as SDPA does. A CPU can trace it, but not run it."""

    def __init__(self, operator=None):
        super().__init__()
        self.operator = operator

    def attend(self, x):
        query, key, value = self.qkv(x).view(2, 3, 3, 2, 8).permute(2, 0, 3, 1, 4)
        shown = torch.arange(3).view(1, 1, 1, 3) < 2
        hidden = -65504.0 if self.operator == "cudnn" else -torch.inf
        bias = torch.where(shown, torch.scalar_tensor(0.0), torch.scalar_tensor(hidden))
        if self.operator == "efficient":
            bias = F.pad(bias, (0, 5))[..., :3].expand(2, 2, 3, 3)
        if self.operator is None:
            mixed = F.scaled_dot_product_attention(query, key, value, shown)
        elif self.operator == "flash":
            mixed = aten._scaled_dot_product_flash_attention(query, key[:, :, :2], value[:, :, :2])
        else:
            kernel = getattr(aten, f"_scaled_dot_product_{self.operator}_attention")
            mixed = kernel(query, key, value, bias, True)
        return self.out((mixed[0] if self.operator else mixed).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("operator", ["flash", "efficient", "cudnn"])
def test_cudas_attention_operators_are_lowered(operator):
    eager = Plain(block=OnCuda)
    model = copy.deepcopy(eager)
    for block in model.senses["sight"][1:]:
        block.operator = operator
    model.blocks, eager.blocks = nn.ModuleList(), nn.ModuleList()
    for own in (model, eager):
        own.logits = lambda text, media, own=own: own.head(
            own.words(text) + own.senses["sight"](media["sight"]).mean(1, keepdim=True)
        )
    compiled = optimus_fx.compile(model, TRITON)
    assert_step_matches(compiled, eager, plain_microbatch(0))
    assert not any(map(is_attention, nodes(compiled)))
    assert not any(kernel_name(node) == "where" for node in nodes(compiled))


def test_causal_attention_takes_the_flash_path_with_no_mask(all_tokens):
    explained = explain(llava(), Plan(), microbatch(0))
    found = [named(node) for node in nodes(explained, of_llm=True) if is_attention(node)]
    assert len(found) == 8 and all(own["is_causal"] and not own["attn_mask"] for own in found)


def test_a_padded_llm_builds_no_dense_mask_and_matches_eager(all_tokens):
    def make(seed):
        batch = microbatch(seed, length=11, padded=True)
        batch["attention_mask"][1, 0] = 1 - seed  # on the left, so that a query sees no key
        return batch

    compiled = check_plan(llava(layers=2), TRITON, steps_of(make, 2, steps=1))[0]
    of_llm = nodes(compiled, of_llm=True)
    assert kernels(compiled, of_llm=True)["triton.attention_backward"] == 2
    assert not any(getattr(n.meta.get("val"), "shape", ())[-2:] == (11, 11) for n in of_llm)


def test_a_mask_of_another_form_is_traced_again_and_kept():
    class Masked(Plain):
        def forward(self, text, labels, shown, sight):
            x = self.senses["sight"](sight)[:, None]
            mixed = F.scaled_dot_product_attention(x, x, x, shown)[:, 0].mean(1, keepdim=True)
            return self.loss(self.head(self.words(text) + mixed), labels)

    keys = torch.tensor([True, True, False]).expand(3, 3)
    eager, compiled = Masked(), optimus_fx.compile(Masked(), TRITON)
    for shown in (keys, keys.tril(), keys.triu(), ~keys.T):
        assert_step_matches(compiled, eager, {**plain_microbatch(0), "shown": shown.clone()})


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def wide_attention(own, x):
    """Too wide for Triton, and fed by a convolution whose result is channels-last."""
    heads = own.filter(x.repeat(1, 1, 17)).unsqueeze(1)
    return F.scaled_dot_product_attention(heads, heads, heads)[:, 0, :, :16]


NEAR_MISSES = {
    "GroupNorm": lambda own, x: own.groups(own.filter(x).view(2, 3, 4, 4)).flatten(2),
    "GroupNorm, channels-last": lambda own, x: own.groups(
        F.gelu(own.linear(x).view(2, 4, 4, 3).permute(0, 3, 1, 2))
    ).flatten(2),
    "wide attention": wide_attention,
    "complex": lambda own, x: (
        torch.view_as_complex(own.filter(x).view(2, 3, 8, 2)).abs().repeat(1, 1, 2)
    ),
    "infinite slope": lambda own, x: own.linear(x).relu().sqrt(),
    "to integers": lambda own, x: x + rms(x).to(torch.int8) * own.linear.bias,
    "to float8": lambda own, x: rms(x).to(torch.float8_e4m3fn).float() * own.linear.bias,
}


class Applying(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.filter, self.groups = nn.Conv1d(3, 3, 1), nn.GroupNorm(1, 3)
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return NEAR_MISSES[self.name](self, x)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_is_left_to_aten_still_gets_eagers_layouts_and_values(name):
    eager = Plain()
    eager.senses["sight"] = nn.Sequential(nn.Linear(6, 16), Applying(name))
    compiled = optimus_fx.compile(copy.deepcopy(eager), TRITON)
    assert_step_matches(compiled, eager, plain_microbatch(0))


def test_a_channels_last_tensor_crosses_stages():
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(6, 16)
            self.layers = nn.ModuleList(
                nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.GroupNorm(1, 4))
                for _ in range(2)
            )

        def forward(self, x):
            x = self.stem(x).view(2, 3, 4, 4).permute(0, 3, 1, 2)
            for layer in self.layers:
                x = layer(x)
            return x.permute(0, 2, 3, 1).flatten(2)

    model = Plain()
    model.senses["sight"] = Tower()
    plan = Plan(llm=Parallel(pp=2), encoder=Parallel(pp=2))
    check_plan(model, plan, steps_of(plain_microbatch, 2, steps=1))


class Unusual(Block):
    def __init__(self):
        super().__init__("softmax")
        self.norm1 = nn.LayerNorm((3, 16))
        self.filter = nn.Conv1d(3, 3, 3, padding=1, groups=3)

    def forward(self, x):
        return super().forward(self.filter(x)).cumsum(1) if x.shape[1] == 3 else self.mlp(x)


def test_the_table_says_what_was_left_and_why():
    compiled = check_plan(Plain(block=Unusual), TRITON, steps_of(plain_microbatch, 1))[0]
    rows = compiled.table(view="kernels", part="encoder").splitlines()
    for kernel, reason in [
        ("triton.add_product", "%"),
        ("bmm", "a batched product"),
        ("convolution_backward", "grouped"),
        ("native_layer_norm", "several dimensions"),
        ("", "no Triton kernel matches"),
    ]:
        assert any(kernel in row and reason in row for row in rows)
    assert "100.0% of FLOPs" not in compiled.table()


def test_other_types_are_left_to_aten():
    batch = {**plain_microbatch(0), "sight": torch.randn(2, 3, 6, dtype=torch.float64)}
    compiled = optimus_fx.compile(Plain().double(), TRITON)
    assert_step_matches(compiled, Plain().double(), batch)
    assert "no kernel takes torch.float64" in compiled.table(view="kernels")


def test_a_cpu_uses_aten_unless_asked_and_refuses_interpreted_bfloat16():
    explained = explain(Plain(), Plan(), plain_microbatch(0))
    assert "Triton" not in explained.table() and "on a GPU" in explained.table(view="kernels")
    example = {**plain_microbatch(0), "sight": torch.ones(2, 3, 6, dtype=torch.bfloat16)}
    with pytest.raises(PlanError, match=r"bfloat16.*kernels='aten'"):
        explain(Plain().bfloat16(), TRITON, example)


def test_kernels_beside_a_collective_leave_multiprocessors_free():
    plan = Plan(llm=Parallel(tp=2), encoder=Parallel(), kernels="triton", microbatches=6)
    graph = explain(Plain(), plan, plain_microbatch(0)).graph_module.graph
    counts = [node.args[0] for node in graph.nodes if node.target is leave_free]
    assert counts and counts == [16, 0] * (len(counts) // 2)
