"""Each pass works on a template once, and its result serves lengths that it has not seen."""

import copy
from collections import Counter

import families
import pytest
import torch
import transformers as hf
from models import Plain, llava, microbatch, plain_microbatch, steps_of
from parity import assert_step_matches, check_plan
from test_lowering import calls_of, kernels
from test_tensor_parallel import all_reduces, causal_lm
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan, explain
from optimus_fx.capture import template
from optimus_fx.compiler import lowering
from optimus_fx.cost.hardware import Hardware, Slicing
from optimus_fx.ir.graphs import kernel_name
from optimus_fx.passes import fuse
from optimus_fx.schedule import dispatch, search


def varied(size):
    """Both the text and the signal grow with `size`."""
    sight = torch.randn(2, size + 2, 6, generator=torch.Generator().manual_seed(size))
    return plain_microbatch(size, length=2 * size + 5) | {"sight": sight}


STEPS = [[varied(size) for size in sizes] for sizes in ((3, 5), (7, 1), (9, 8))]


@pytest.fixture
def passes(monkeypatch):
    """Counts the records and the templates that the passes run on."""
    counts, cut_segments = Counter(), lowering.cut_segments

    def spy(graph, layout):
        counts["template" if "site" in graph.output_node().meta else "record"] += 1
        return cut_segments(graph, layout)

    monkeypatch.setattr(lowering, "cut_segments", spy)
    monkeypatch.setattr(template, "_kept", {})  # an earlier test's are lowered already
    return counts


def test_the_passes_run_once_for_a_template_whatever_the_depth(passes):
    model, plan = (
        llava(layers=12, vision_layers=8),
        Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel()),
    )
    for length in (10, 14):
        explain(model, plan, microbatch(0, length=length))
        assert passes["template"] == 4  # each part's last layer, on fewer tokens, has its own


def test_qwens_windows_run_in_triton_under_tensor_parallelism(passes):
    grids = [(1, 2, 6), (1, 2, 4)], [(1, 6, 2), (1, 2, 2), (1, 2, 4)]
    steps = [[families.qwen_vl_microbatch(0, own)] for own in grids]
    plan = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), kernels="triton")
    compiled = check_plan(families.qwen_vl(), plan, steps)[0]
    assert "Triton, 100.0% of FLOPs" in compiled.table()
    heads = [node.args[0].meta["val"].shape[1] for node in calls_of(compiled, "attention")]
    assert heads == [1, 1] and kernels(compiled)["triton.attention_backward"] == 2
    assert passes["template"] == 3


def test_slices_follow_the_lengths(monkeypatch):
    monkeypatch.setattr(Hardware, "slicing", lambda self, seconds, rows, _: Slicing(min(rows, 4)))
    monkeypatch.setattr(dispatch.Dispatcher, "_fitting_units", lambda self, cursor, gap: 1)
    monkeypatch.setattr(search._Search, "best", search._Search._start)
    steps = [3 * step for step in STEPS]
    compiled = check_plan(Plain(), Plan(llm=Parallel(tp=2), encoder=Parallel()), steps)[0]
    tasks = (task for _, task in compiled.explanation._step.actions(0))
    sliced = {(task.is_llm, task.phase) for task in tasks if task.is_slice}
    assert sliced == {(is_llm, phase) for is_llm in (False, True) for phase in "FBW"}


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_sequence_parallelism_divides_each_length_that_it_can(recompute, passes):
    lengths = (10, 14), (13, 18), (22, 15)
    steps = [[microbatch(n, images=False, samples=1, length=n) for n in own] for own in lengths]
    plan = Plan(llm=Parallel(tp=2), sequence_parallel=True, recompute=recompute)
    compiled = check_plan(causal_lm(hf.LlamaConfig), plan, steps)[0]
    assert not all_reduces(compiled) and all_reduces(compiled, "tp-reduce-scatter")[True, "F"] == 4
    assert passes["template"] == 3  # for even lengths and for odd ones, and the last layer


@pytest.mark.parametrize(("recompute", "products"), [("selective", False), ("full", True)])
def test_recomputation_follows_the_lengths(recompute, products):
    compiled = check_plan(Plain(), Plan(llm=Parallel(pp=2), recompute=recompute), STEPS)[0]
    calls = compiled.explanation._step.lowered[0].calls
    backward = [call for call in calls if call.segment.phase != "F"]
    repeated = Counter(kernel_name(node) for call in backward for node in call.segment.nodes)
    assert repeated["native_layer_norm"] == 8 and bool(repeated["addmm"]) == products


def test_the_encoder_cache_knows_an_input_of_any_length_beside_any_text():
    model = Plain()
    model.senses.requires_grad_(False)
    swapped = {name: item.flip(0) for name, item in varied(3).items()}
    last = [varied(6) | {"sight": varied(7)["sight"]}, swapped]
    compiled = check_plan(model, Plan(encoder_cache=1 << 20), [*STEPS, last])[0]
    assert compiled.encoder_cache_hit_rate == 2 / 8


class Light(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x).sin())


class Regression(nn.Module):
    """It has little to fuse, since each compilation takes seconds."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Light(), Light())

    def forward(self, x):
        return self.layers(x).sum()


def test_inductor_compiles_nothing_more_once_a_length_has_varied(monkeypatch, passes):
    compilations, compile_one = [], fuse._compile

    def spy(graph, *args):
        compilations.append(Counter(map(kernel_name, graph.nodes)))
        return compile_one(graph, *args)

    monkeypatch.setattr(fuse, "_compile", spy)
    monkeypatch.setattr(fuse.logger, "warning", lambda *args: pytest.fail(str(args)))
    fuse._compiled.cache_clear()
    eager, counts = Regression(), []
    compiled = optimus_fx.compile(copy.deepcopy(eager), Plan(inductor=True))
    for length in (7, 9, 5, 12, 30):
        assert_step_matches(compiled, eager, {"x": torch.randn(2, length, 4)})
        counts.append(len(compilations))
    assert counts[2] == counts[-1]
    # A template's sizes are symbols from the start, so its segments are compiled only once.
    with_sines = [at for at, names in enumerate(compilations) if names["sin"]]
    assert with_sines and max(with_sines) < counts[0]
    assert passes["template"]


class WithFrames(Plain):
    """Its length is computed from the samples and from all their frames."""

    def logits(self, text, media):
        frames = self.senses["sight"](media["sight"]).reshape(len(text), -1, 16)
        x = torch.cat([frames, self.words(text)], 1)
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, -text.shape[1] :])


def test_sequence_parallelism_leaves_a_length_whole_that_it_cannot_prove_even():
    def make(seed):
        samples, generator = 2 + seed % 3, torch.Generator().manual_seed(seed)
        text = torch.randint(0, 20, (samples, 6 + seed), generator=generator)
        sight = torch.randn(samples * (2 + seed % 2), 3, 6, generator=generator)
        return {"text": text, "labels": text, "sight": sight}

    check_plan(WithFrames(), Plan(llm=Parallel(tp=2), sequence_parallel=True), steps_of(make))
