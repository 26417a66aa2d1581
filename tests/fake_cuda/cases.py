"""The cases that need the fake device. Each is a function of the shim that asserts."""

import contextlib
import functools
import json
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import decoders
import torch
import torch.nn.functional as F
import varied
from mixtures import mixtral
from models import Block, Plain, llava, microbatch, plain_microbatch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fake_cuda.device import compile_for, pretending, record
from fake_cuda.rules import run_checked
from optimus_fx import Parallel, Plan
from optimus_fx.compiler.compiler import Compiler
from optimus_fx.compiler.fingerprints import fingerprint
from optimus_fx.compiler.lowering import Target, lower
from optimus_fx.cost.hardware import cluster_of
from optimus_fx.cost.measure import can_measure
from optimus_fx.ir.graphs import (
    is_attention,
    is_random,
    is_source,
    is_triton,
    kernel_name,
    named,
    shape,
    site,
)
from optimus_fx.passes.lowering.choices import KernelChoices

CASES = {}
BF16, FP32 = torch.bfloat16, torch.float32
FLASH, EFFICIENT, CUDNN = (
    f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")
)
SEEDS = {"right": 0, "left": 1, "none": 2}  # that give `varied`'s batches this padding


def all_tokens():
    """Layers keep their dead tokens, as those do that cannot be packed."""
    return mock.patch("optimus_fx.compiler.compiler.packing_of", return_value=None)


def case(function):
    CASES[function.__name__] = function
    return function


def main(shim, results, names):
    torch.set_num_threads(1)
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = CASES[name](shim)
        except Exception:
            outcomes[name] = traceback.format_exc()
        Path(results).write_text(json.dumps(outcomes))  # a later case may crash the process


def checked(model, batches, tp=1, pp=1, index=0, dtype=BF16, kernels="aten", **options):
    """Compiles a step, and checks all that must hold of any model's graphs."""
    device, llm = torch.device("cuda", index), Parallel(pp=pp, tp=tp)
    options = {"dtype": dtype, "kernels": kernels, "microbatches": len(batches), **options}
    compiled = compile_for(
        device, model, Plan(llm=llm, encoder=Parallel(tp=tp), **options), batches
    )
    traces = [traced.analysis.trace for traced in compiled.step.microbatches]
    constants = {name: tensor for trace in traces for name, tensor in trace.constants.items()}
    for body, sizes in compiled.bodies.items():
        run_checked(body, sizes, constants, device)
    for node in filter(is_attention, compiled.nodes):
        # Attention reads its windows from the host's copy, which only an input has.
        windows = named(node).get("bounds") or named(node).get("windows")
        assert windows is None or is_source(windows, "batch")
    if exceptions := untraced(compiled.compiler):
        on_cpu = Compiler(model, compiled.step.plan, torch.device("cpu"), pp * tp, False)
        record(on_cpu, batches)
        assert exceptions.keys() <= untraced(on_cpu).keys(), exceptions
    return compiled


def untraced(compiler):
    """Maps each kind of module that is opaque or inlined to the reason."""
    decisions = compiler.host._decisions
    return {
        (way, kind): why
        for way in ("opaque", "inlined")
        for kind, why in vars(decisions)[way].items()
    }


def attention_of(compiled, part=None):
    """The calls of ATen's fused attention, forward and backward."""
    nodes = (node for node in compiled.nodes if kernel_name(node).startswith("_scaled_dot"))
    return [node for node in nodes if part in (None, site(node).part)]


def kernels_of(nodes):
    return {kernel_name(node).removesuffix("_backward") for node in nodes}


def with_dropout(model):
    """Turns on each dropout that a module has, except in attention over packed windows."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.1
        for name in ("dropout", "attention_dropout"):
            if type(vars(module).get(name)) is float and not hasattr(module, "qkv"):
                setattr(module, name, 0.1)
    return model


def check_dropout(compiled):
    """Each backward must replay the draws of the forward whose output it reads."""
    drawing = [node for node in attention_of(compiled) if named(node)["dropout_p"]]
    backwards = [node for node in drawing if "backward" in kernel_name(node)]
    assert backwards
    for node in drawing:
        assert is_random(node.target, node.args, node.kwargs) == (node not in backwards)
        assert not can_measure(node, torch.device("cuda"))
    for given in map(named, backwards):
        (forward,) = {given[name].args[0] for name in ("logsumexp", "philox_seed", "philox_offset")}
        assert forward in drawing
    return drawing


class Setting(NamedTuple):
    gpu: str
    index: int
    padding: str
    tp: int
    has_dropout: bool
    dtype: torch.dtype
    kernels: str


# Any two settings meet in all combinations, if either side of padding counts as padded.
FAMILIES = {
    "LLaVA": Setting("h100", 1, "left", 2, True, BF16, "aten"),
    "LLaVA-NeXT": Setting("a100", 0, "none", 1, True, FP32, "triton"),
    "SmolVLM": Setting("h100", 0, "right", 2, False, BF16, "triton"),
    "Qwen2.5-VL": Setting("a100", 1, "right", 2, False, FP32, "aten"),
    "Qwen2.5-VL video": Setting("h100", 1, "none", 1, False, BF16, "triton"),
    "Qwen3-VL": Setting("a100", 0, "none", 2, True, BF16, "aten"),
    "Qwen3-VL video": Setting("h100", 0, "left", 1, False, FP32, "aten"),
    "Qwen3-VL images and video": Setting("a100", 1, "right", 1, False, BF16, "triton"),
    "Qwen3.5": Setting("h100", 1, "right", 1, False, BF16, "aten"),
    "Gemma 3": Setting("a100", 0, "left", 2, True, BF16, "aten"),
    "Qwen2-Audio": Setting("a100", 1, "right", 2, False, BF16, "aten"),
    "ViT and GPT-2": Setting("h100", 1, "none", 1, True, BF16, "aten"),
    "plain": Setting("h100", 0, "none", 2, False, BF16, "aten"),
}


def family(name, shim):
    (build, make), setting = varied.FAMILIES[name], FAMILIES[name]
    model = with_dropout(build()) if setting.has_dropout else build()
    options = {key: getattr(setting, key) for key in ("tp", "index", "dtype", "kernels")}
    with pretending(shim, setting.gpu):
        compiled = checked(model, [make(SEEDS[setting.padding])], **options)
    assert CUDNN not in kernels_of(attention_of(compiled))
    if setting.has_dropout:
        check_dropout(compiled)
    assert any(map(is_triton, compiled.nodes)) == (setting.kernels == "triton")
    if setting.kernels == "triton" and not setting.has_dropout:
        assert "triton.attention_backward" in map(kernel_name, compiled.nodes)
        assert setting.padding == "none" or not attention_of(compiled, "llm")


CASES.update({name: functools.partial(family, name) for name in varied.FAMILIES})


def small_llava(**options):
    return llava(layers=2, vision_layers=2, **options)


@case
def padding_is_one_row_of_keys_in_one_template_for_all_lengths(shim):
    batches = [microbatch(0, length=length, images=False, padded=True) for length in (13, 16, 21)]
    with pretending(shim, "h100"), all_tokens():
        compiled = checked(small_llava(), batches, tp=2)
    assert len(compiled.compiler.host.library.templates) == 1
    assert len(set(compiled.step.lowered)) == 1
    forward, backward = attention_of(compiled)
    assert kernels_of([forward, backward]) == {EFFICIENT}
    for given in map(named, (forward, backward)):
        assert given["is_causal"] and shape(given["attn_bias"])[1:3] == (1, 1)
        assert shape(given["query"])[1] == 2


@case
def packed_layers_take_no_mask_and_a_wide_head_runs_in_chunks(shim):
    batch = decoders.microbatch(0, "sliding", samples=4, length=1200, labelled=0.9, words=200)
    with pretending(shim, "h100"):
        compiled = checked(decoders.Decoder(vocabulary=200).float(), [batch], tp=2)
    names = [kernel_name(node) for node in compiled.nodes]
    assert "ranged_attention_backward" in names and not attention_of(compiled)
    assert names.count("nll_loss_backward") == 4


@case
def experts_take_cudas_grouped_kernel(shim):
    with pretending(shim, "h100"):
        compiled = checked(mixtral(), [varied.llava_microbatch(0)], tp=2)
    assert {"grouped_mm", "add_grouped_outer_"} <= set(map(kernel_name, compiled.nodes))


class Biased(Block):
    """Attention with a mask that capture cannot see through."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.slopes = kind, nn.Parameter(torch.ones(2, 1, 1))
        self.inner = nn.MultiheadAttention(16, 2, batch_first=True)

    def attend(self, x):
        samples, length, _ = x.shape
        places = torch.arange(length, device=x.device)
        distances = places[:, None] - places
        if self.kind == "inside torch":
            return self.inner(x, x, x, attn_mask=distances > 2, need_weights=False)[0]
        query, key, value = self.qkv(x).view(samples, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mask = self.slopes * distances if self.kind == "learnt" else distances < 2
        if self.kind == "grouped":
            key, value = key[:, :1], value[:, :1]
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, enable_gqa=self.kind == "grouped"
        )
        return self.out(mixed.transpose(1, 2).reshape(samples, length, 16))


class Inlined(Biased):
    def forward(self, x):
        return super().forward(x.mul_(1.0))


def masked(block, kind, shim):
    with pretending(shim, "h100"), all_tokens():
        model = Plain(senses=(), block=block, kind=kind)
        if block is Inlined:
            model.words = nn.Sequential(model.words, nn.Linear(16, 16))
        compiled = checked(model, [plain_microbatch(0, (), n) for n in (13, 16, 21)], tp=2)
    assert len(compiled.compiler.host.library.templates) == (block is not Inlined)
    assert len(set(compiled.step.lowered)) == 1
    assert bool(compiled.compiler.host.inlined) == (block is Inlined)
    assert kernels_of(attention_of(compiled)) == {EFFICIENT}


CASES["a learnt bias"] = functools.partial(masked, Biased, "learnt")
CASES["a mask with grouped heads"] = functools.partial(masked, Biased, "grouped")
CASES["a mask inside torch's attention"] = functools.partial(masked, Biased, "inside torch")
CASES["a mask in an inlined layer"] = functools.partial(masked, Inlined, "grouped")


def recomputed_dropout(backends, is_padded, expected, shim):
    batch = microbatch(0, length=13, images=False, padded=is_padded)
    with pretending(shim, "h100"), sdpa_kernel(backends):
        compiled = checked(small_llava(attention_dropout=0.1), [batch], tp=2, recompute="full")
        assert torch.backends.cuda.cudnn_sdp_enabled()
    first, again, backward = check_dropout(compiled)
    assert kernels_of([first, again, backward]) == {expected}
    assert named(backward)["philox_seed"].args[0] is again
    assert first.meta["draw"] == again.meta["draw"]
    assert first.meta["sharded"] and again.meta["sharded"]


_FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
CASES["flash dropout"] = functools.partial(recomputed_dropout, _FUSED, False, FLASH)
CASES["efficient dropout"] = functools.partial(recomputed_dropout, _FUSED, True, EFFICIENT)
CASES["cuDNN dropout, on request"] = functools.partial(recomputed_dropout, _FUSED[:1], True, CUDNN)


class Branching(nn.Module):
    """It is opaque, and is told the device."""

    def forward(self, x, device):
        return x * 2 if x.sum() > 0 else x


class WithHostTensors(Block):
    def __init__(self):
        super().__init__()
        self.branching = Branching()

    def forward(self, x):
        scales = torch.tensor([1.0, 2.0] * 8).to(x.device)
        order = torch.arange(x.shape[1]).flip(0)
        return self.branching(super().forward(x * scales)[:, order], x.device)


@case
def a_layers_cpu_tensors_are_uploaded_without_waiting(shim):
    with pretending(shim, "a100"):
        checked(Plain(senses=(), block=WithHostTensors), [plain_microbatch(0, ())])


def compared_by_ranks(build, batches, index):
    compiled = checked(build(), batches, pp=2, index=index)
    device, step = torch.device("cuda", index), compiled.step
    choices = KernelChoices(device)
    lower(
        step.microbatches[0], step.layout, Target(step.plan, device, cluster_of(device, 2), choices)
    )
    return {
        "templates": list(compiled.compiler.host.library.templates),
        "structures": [record.structure for record in compiled.records],
        "fingerprints": list(map(fingerprint, step.lowered)),
        "signatures": step.signatures,
        "trials": list(choices._waiting),
    }


def ranks_agree(build, make, shim, is_packed=False):
    with pretending(shim, "a100"), contextlib.nullcontext() if is_packed else all_tokens():
        first, second = (compared_by_ranks(build, [make(0)] * 2, index) for index in (0, 1))
    assert first["trials"]
    assert is_packed or build is not small_llava or any("device(" in x for x in first["trials"])
    differing = [name for name in first if first[name] != second[name]]
    assert not differing, differing


CASES["ranks agree on LLaVA"] = functools.partial(
    ranks_agree, small_llava, functools.partial(microbatch, padded=True)
)
CASES["ranks agree on packed tokens"] = functools.partial(
    CASES["ranks agree on LLaVA"], is_packed=True
)
CASES["ranks agree on an opaque module"] = functools.partial(
    ranks_agree, functools.partial(Plain, block=WithHostTensors), plain_microbatch
)
