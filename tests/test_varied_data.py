"""Microbatches of many lengths and image counts: few traces, bounded caches, eager's weights."""

import copy
import random

import families
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import IMAGE_TOKEN, IMAGE_TOKENS, Block, Plain, llava, microbatch, plain_microbatch
from parity import assert_step_matches, check_plan, on_ranks

import optimus_fx
from optimus_fx import Parallel, Plan, PlanError, compiler, explain
from optimus_fx.capture import cache, varying
from optimus_fx.lengths import NotGeneral
from optimus_fx.runtime import programs

PLANS = {
    "PP": Plan(llm=Parallel(pp=2)),
    "TP": Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), recompute="full"),
    "DP": Plan(llm=Parallel(dp=2)),
}


@pytest.fixture(autouse=True)
def early_hurry(monkeypatch):
    monkeypatch.setattr(programs, "_UNHURRIED", 2)


def served(compiled):
    return [entry.serves for entry in compiled.explanation._step.history]


def with_images(seed, counts, words):
    """`counts` are each sample's images. The last sample is padded."""
    batch = microbatch(seed, length=max(counts) * IMAGE_TOKENS + words, images=False)
    for row, count in enumerate(counts):
        batch["input_ids"][row, 1 : 1 + count * IMAGE_TOKENS] = IMAGE_TOKEN
    batch["attention_mask"][-1, -1 - seed % 2 :] = 0
    is_label = (batch["input_ids"] != IMAGE_TOKEN) & (batch["attention_mask"] == 1)
    batch["labels"] = torch.where(is_label, batch["input_ids"], -100)
    pixels = torch.randn(sum(counts), 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return batch | ({"pixel_values": pixels} if any(counts) else {})


@pytest.mark.parametrize("plan", PLANS)
def test_llava_is_traced_once_for_each_number_of_images(plan):
    rng = random.Random(0)
    layouts = [(0, 0), (2, 0), (1, 1), (0, 2)]
    steps = [
        [
            with_images(rng.randrange(99), rng.choice(layouts), rng.randint(5, 40))
            for _ in range(size)
        ]
        for size in (4, 5, 2, 4, 3, 4)
    ]
    steps[2] = [with_images(seed, (0, 0), 8) for seed in (0, 1)]  # the encoder gets no gradient
    steps[3][0]["labels"].fill_(-100)
    for compiled in check_plan(llava(layers=2, vision_layers=2), PLANS[plan], steps):
        assert served(compiled)[-1] == "any length" and len(served(compiled)) <= 5
        assert "has a trace for any length" in compiled.table()
        assert compiled.graph_module.graph.find_nodes(op="call_module")


def smolvlm_microbatch(seed, length):
    """A blank image fills up the second sample, and the first has two resolutions."""
    batch, generator = families.text_microbatch(seed, [8, 4], length)
    pixels = torch.randn(2, 2, 3, 16, 16, generator=generator)
    pixels[1, 1], pixels[0, seed % 2, :, 4 * (1 + seed % 3) :] = 0, 0
    return batch | {"pixel_values": pixels, "pixel_attention_mask": pixels[:, :, 0] != 0}


@pytest.mark.parametrize(
    ("build", "make", "plan"),
    [
        (families.smolvlm, smolvlm_microbatch, PLANS["PP"]),
        (families.vit_gpt2, families.vit_gpt2_microbatch, Plan(llm=Parallel(tp=2))),
        (
            lambda: llava(layers=1, vision_layers=1, num_attention_heads=2),
            lambda seed, n: microbatch(seed, length=n + 6, padded=True),
            Plan(kernels="triton"),
        ),
    ],
    ids=["SmolVLM", "ViT and GPT-2", "Triton"],
)
def test_one_trace_serves_every_length(build, make, plan):
    steps = [[make(n, n) for n in own] for own in ((5, 9), (16, 32), (17,))]
    model = build()
    serves = served(check_plan(model, plan, steps)[0])
    assert set(serves[2:]) == {"any length"} and (len(serves) == 3 or counts_its_patches(model))


def counts_its_patches(model):
    """Before transformers 5.23, each new number of unpadded patches needs a trace."""
    release = tuple(map(int, hf.__version__.split(".")[:2]))
    return model.config.model_type in ("idefics3", "smolvlm") and release < (5, 23)


@pytest.mark.parametrize("plan", PLANS)
def test_resolutions_may_differ_within_a_step_and_between_replicas(plan, shared_traces):
    grids = [[[1, 4, 6], [1, 2, 4]], [[1, 2, 2], [1, 6, 4]], [[1, 4, 4], [1, 4, 4]]]
    step = [families.qwen_vl_microbatch(seed, own) for seed, own in enumerate(grids)]
    check_plan(families.qwen_vl(), PLANS[plan], [step, step[::-1]])


class ByLength(Block):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x + self.mlp(x)) if x.shape[1] != 3 else self.mlp(x)


USES_OF_THE_LENGTH = {
    "a threshold": (lambda x: 2 * x if x.shape[1] > 40 else x, "another path at length"),
    "its parity": (lambda x: x.flip(1) if x.shape[1] % 2 else x, "another path at length"),
    "a bounded slice": (lambda x: x + x[:, :39].mean(1, keepdim=True), ""),
    "a scale": (lambda x: x / x.shape[1] ** 0.5, "one length: "),
    "a loop": (lambda x: x * len(range(x.shape[1])) / 9, "a plain number"),
    "padding": (lambda x: x + F.pad(x, (0, 0, 0, -x.shape[1] % 8)).mean(1, True), "one length: "),
    "its type": (lambda x: x * (2 if isinstance(x.shape[1], int) else 3), "runs differently"),
    "a short path": (lambda x: x * 2 if x.shape[1] == 10 else x, "any length"),
    "a mean": (lambda x: x - x.mean(1, keepdim=True), "any length"),
}


@pytest.mark.parametrize("use", USES_OF_THE_LENGTH)
def test_a_model_that_uses_the_length_matches_eager_at_each(use):
    function, said = USES_OF_THE_LENGTH[use]
    eager = Plain(block=ByLength, function=function)
    compiled = optimus_fx.compile(copy.deepcopy(eager))
    for length in (5, 6, 7, 13, 36, 37, 38, 49, 2):
        assert_step_matches(compiled, eager, plain_microbatch(0, length=length))
    assert said in compiled.table(view="traces")


def test_a_trace_that_does_not_lower_for_any_length_is_given_up_on_every_replica(monkeypatch):
    def refuse(*_):
        raise NotGeneral("a pass disagrees")

    monkeypatch.setattr(compiler, "generalise", refuse)
    steps = [[plain_microbatch(0, length=length), plain_microbatch(1)] for length in (5, 7, 8, 9)]
    first, second = check_plan(Plain(), PLANS["DP"], steps)
    assert served(first)[2:] == ["any length", *["one length: a pass disagrees"] * 2]
    assert served(second) == ["one length"]


def test_traces_that_are_never_reused_stop_being_made_for_any_length(monkeypatch):
    class Counting(Plain):
        def forward(self, text, labels, sight):
            return super().forward(text, labels, sight=sight * text.sum().item() / 99)

    monkeypatch.setattr(varying, "_CREDIT", 2)
    compiled = optimus_fx.compile(Counting(), Plan())
    for length in range(5, 10):
        compiled.evaluate(plain_microbatch(0, length=length))
    assert served(compiled)[2:] == [*["any length"] * 2, "one length: no trace is ever reused"]
    assert "forward reads another value from text" in compiled.table(view="traces")


def test_the_table_says_why_each_trace_was_made():
    model = Plain(dropout=0.1)
    compiled = optimus_fx.compile(model)
    compiled.step(plain_microbatch(0))
    compiled.step(plain_microbatch(0, senses=()))
    model.blocks[1].dropout.p = 0.2
    compiled.step(plain_microbatch(0))
    model.head.requires_grad_(False)
    compiled.step(plain_microbatch(0))
    rows = compiled.table(view="traces").splitlines()[2:]
    causes = "the first", "sight is absent, not float32[2, 3, 6]", "blocks.1.dropout.p changed"
    assert all(x in row for x, row in zip((*causes, "requires_grad changed"), rows, strict=True))


def test_every_cache_is_bounded_and_a_step_that_recurs_gets_a_full_search(monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    monkeypatch.setattr(cache, "MAX_TRACES", 2)
    compiled = optimus_fx.compile(Plain())
    for length in range(4, 70, 6):
        compiled.step([plain_microbatch(0, length=length)] * (1 + length % 4))
    engine, kinds = compiled._engine, []
    assert len(engine._programs._known) == 3 and len(engine._traces._traces) <= 2
    for _ in range(4):
        compiled.step([plain_microbatch(0, length=9)] * 5)
        kinds.append(isinstance(compiled._latest[1], torch.fx.GraphModule))
    assert kinds == [False, False, True, True]


def test_memory_is_predicted_and_limited_at_the_real_length():
    def peak(length):
        return explain(Plain(), Plan(), plain_microbatch(0, length=length)).peak_memory_bytes

    compiled = optimus_fx.compile(Plain(), Plan(memory_limit=int(1.1 * peak(256))))
    for length in (5, 6, 7, 256):
        compiled.step(plain_microbatch(0, length=length))
    assert compiled.explanation.peak_memory_bytes == pytest.approx(peak(256), rel=0.05)
    with pytest.raises(PlanError, match="memory_limit"):
        compiled.step(plain_microbatch(0, length=320))


def test_dropout_at_any_length_is_the_same_whatever_the_fill():
    def losses(compiled):
        torch.manual_seed(1)
        return [compiled.step([plain_microbatch(0, length=n)] * 2) for n in (5, 6, 7, 12)]

    plans = [Plan(llm=Parallel(pp=2), fill=fill) for fill in ("none", "full")]
    torch.testing.assert_close(*(on_ranks(Plain(dropout=0.3), plan, losses)[0] for plan in plans))


def test_encoder_work_is_shared_by_its_cost_in_this_step():
    """One heavy microbatch weighs as much as the five light ones."""
    model = Plain()
    model.logits = lambda text, media: model.head(
        model.blocks[1](model.blocks[0](model.words(text)))
        + model.senses["sight"](media["sight"]).mean(1, keepdim=True)
    )
    sizes = 256, 256, 256, 1024, 256, 256
    step = [plain_microbatch(0) | {"sight": torch.ones(2, size, 6)} for size in sizes]
    timeline = explain(model, Plan(llm=Parallel(pp=2), encoder=Parallel()), step)._step.timeline
    owners = timeline.choice.shares["senses.sight"]
    assert owners.count(owners[3]) <= 2
