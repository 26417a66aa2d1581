"""Microbatches of many lengths and image counts: few traces, bounded caches, eager's weights."""

import copy
import random
import threading

import families
import pytest
import torch
import torch.nn.functional as F
import varied
from models import Block, Plain, llava, microbatch, plain_microbatch, with_images
from parity import assert_step_matches, check_plan, on_ranks
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan, PlanError, explain
from optimus_fx.capture import cache, forward_run
from optimus_fx.compiler import consensus, orders
from optimus_fx.runtime.timing import learning

PLANS = {
    "PP": Plan(llm=Parallel(pp=2)),
    "TP": Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), recompute="full"),
    "DP": Plan(llm=Parallel(dp=2)),
}


def traced(compiled):
    return [entry.traced for entry in compiled.explanation._step.history]


@pytest.mark.parametrize("plan", PLANS)
def test_microbatches_may_lack_images_or_labels(plan):
    rng = random.Random(0)
    layouts = [(0, 0), (2, 0), (1, 1), (0, 2)]
    steps = [
        [
            with_images(rng.randrange(99), rng.choice(layouts), rng.randint(5, 40))
            for _ in range(size)
        ]
        for size in (4, 5, 2, 4, 3)
    ]
    steps[2] = [with_images(seed, (0, 0), 8) for seed in (0, 1)]  # the encoder gets no gradient
    steps[3][0]["labels"].fill_(-100)
    for compiled in check_plan(llava(layers=2, vision_layers=2), PLANS[plan], steps):
        assert len(traced(compiled)) - traced(compiled).count("the record") == 2
        assert compiled.graph_module.graph.find_nodes(op="call_module")


def test_depth_adds_no_template():
    compiled = optimus_fx.compile(llava(layers=12, vision_layers=9), Plan(), example=microbatch(0))
    layers = "model.vision_tower.encoder.layers.0", "model.language_model.layers.0"
    assert traced(compiled) == [*layers, "the record"]


def test_one_image_and_several_share_a_record():
    """The features are split by image and joined again, and attention loops over the images."""
    grids = [[1, 4, 6], [1, 2, 4], [1, 6, 6]]
    steps = []
    for seed in range(3):
        batch, generator = families.text_microbatch(seed, [0, 0], length=40 + seed)
        own = torch.tensor(grids[: seed + 1])
        start = 1
        for count in (own.prod(1) // 4).tolist():
            batch["input_ids"][0, start : start + count] = families.MEDIA_TOKEN
            start += count + 1
        pixels = torch.randn(int(own.prod(1).sum()), 24, generator=generator)
        kinds = (batch["input_ids"] == families.MEDIA_TOKEN).int()
        steps.append(
            batch | {"pixel_values": pixels, "image_grid_thw": own, "mm_token_type_ids": kinds}
        )
    (compiled,) = check_plan(families.qwen_vl(), Plan(), [steps])
    assert traced(compiled).count("the record") <= 2  # a size of 1 is the second


def test_a_replicas_ranks_share_the_host_passes(monkeypatch):
    runs, record = [], forward_run.ForwardRun.draft
    monkeypatch.setattr(forward_run.ForwardRun, "draft", lambda run: runs.append(1) or record(run))
    steps = [[varied.plain_microbatch(4 * step + index) for index in range(4)] for step in range(4)]

    def train(compiled):
        for step in steps:
            runs.clear()
            compiled.step(step)
        return len(runs)

    assert max(on_ranks(varied.FAMILIES["plain"][0](), PLANS["PP"], train)) <= 4


class InSetOrder(Plain):
    """Each rank's copy takes its encoders in another order, as a loop over a set may."""

    def __deepcopy__(self, memo):
        copies.append(InSetOrder(("sight", "sound")))
        copies[-1].step = (-1) ** len(copies)
        return copies[-1]

    def logits(self, text, media):
        features = {name: self.senses[name](media[name]) for name in sorted(media)[:: self.step]}
        x = torch.cat([features["sight"], features["sound"], self.words(text)], 1)
        return self.head(self.blocks[1](self.blocks[0](x))[:, -text.shape[1] :])


copies = []


def test_ranks_may_make_their_calls_in_different_orders():
    step = [plain_microbatch(seed, ("sight", "sound")) for seed in range(3)]
    check_plan(InSetOrder(("sight", "sound")), Plan(llm=Parallel(tp=2)), [step, step])


class Remembering(nn.Module):
    """It calls the LLM twice, and the second call reads the first one's keys and values."""

    def __init__(self):
        super().__init__()
        self.model = llava(layers=2, vision_layers=1)

    def forward(self, input_ids, labels, **_):
        memory = self.model(input_ids=input_ids[:, :3]).past_key_values
        return self.model(input_ids=input_ids, labels=labels, past_key_values=memory).loss


def test_a_key_value_cache_that_is_read_is_kept():
    check_plan(Remembering(), Plan(), [[microbatch(0, images=False)]])


class ByLength(Block):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x + self.mlp(x)) if x.shape[1] != 3 else self.mlp(x)


USES_OF_THE_LENGTH = {
    "a threshold": (lambda x: 2 * x if x.shape[1] > 40 else x, "another path at these sizes"),
    "its parity": (lambda x: x.flip(1) if x.shape[1] % 2 else x, "another path at these sizes"),
    "a bounded slice": (lambda x: x + x[:, :39].mean(1, keepdim=True), ""),
    "a scale": (lambda x: x / x.shape[1] ** 0.5, ""),
    "a loop": (lambda x: sum(x[:, :1] for _ in range(x.shape[1])) / 9 + x, "opaque"),
    "padding": (lambda x: x + F.pad(x, (0, 0, 0, -x.shape[1] % 8)).mean(1, True), ""),
    "its type": (lambda x: x * (2 if isinstance(x.shape[1], int) else 3), ""),
    "its exact type": (lambda x: x.sin() if type(x.shape[1]) is int else x.cos(), ""),
    "its text": (lambda x: x * {"36": 2}.get(f"{x.shape[1]}", 1), "No template"),
    "a short path": (lambda x: x * 2 if x.shape[1] == 10 else x, ""),
    "len": (lambda x: x - x.sum(1, keepdim=True) / len(x[0]), ""),
}


@pytest.mark.parametrize("use", USES_OF_THE_LENGTH)
def test_a_model_that_uses_the_length_matches_eager_at_each(use):
    function, said = USES_OF_THE_LENGTH[use]
    eager = Plain(block=ByLength, function=function)
    compiled = optimus_fx.compile(copy.deepcopy(eager), Plan())
    for length in (5, 6, 7, 13, 36, 37, 38, 49, 2):
        assert_step_matches(compiled, eager, plain_microbatch(0, length=length))
    assert said in compiled.table(view="traces") + compiled.table()
    # Two layers each try two templates before their whole kind is given up.
    assert len(traced(compiled)) <= (14 if said == "No template" else 9)


def test_the_table_says_why_each_trace_was_made():
    model = Plain(dropout=0.1)
    compiled = optimus_fx.compile(model, Plan())
    compiled.step(plain_microbatch(0))
    compiled.step(plain_microbatch(0, senses=()))
    model.blocks[1].dropout.p = 0.2
    compiled.step(plain_microbatch(0))
    model.head.requires_grad_(False)
    compiled.step(plain_microbatch(0))
    text = compiled.table(view="traces")
    causes = "the first", "makes other calls", "blocks.1.dropout.p changed", "requires_grad"
    assert sorted(map(text.index, causes)) == list(map(text.index, causes))


def test_an_order_is_reused_while_it_holds_and_a_step_that_recurs_gets_a_search(monkeypatch):
    efforts, schedule = {}, consensus.schedule

    def noting(work, request, effort, like):
        efforts[threading.get_ident()] = effort
        return schedule(work, request, effort, like)

    def train(compiled):
        found = []
        for lengths in (
            (40, 50),
            (300, 400),
            (301, 401),
            (600, 20),
            (601, 20),
            (600, 20),
            (600, 20),
        ):
            compiled.step([plain_microbatch(0, length=length) for length in lengths])
            found.append(efforts.pop(threading.get_ident(), None))
        return found

    monkeypatch.setattr(consensus, "schedule", noting)
    monkeypatch.setattr(learning, "_TIMED", range(0))  # a timed step is scheduled for itself
    assert on_ranks(Plain(), PLANS["PP"], train)[0] == [1, 1, None, 0, None, 1, None]


def test_every_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(orders, "MAX_ORDERS", 3)
    monkeypatch.setattr(cache, "MAX_TRACES", 2)
    compiled = optimus_fx.compile(Plain(), Plan())
    for count, length in enumerate(range(4, 40, 6)):
        compiled.step([plain_microbatch(0, length=length)] * (1 + count))
    own = compiled._engine.compiler
    assert len(own._orders._kept) == len(own._orders._seen) == 3 and len(own._traces._traces) <= 2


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
    owners = timeline.policy.shares["senses.sight"]
    assert owners.count(owners[3]) <= 2


def test_a_large_step_is_sorted_so_that_it_reuses_an_order(monkeypatch):
    monkeypatch.setattr(orders, "_LARGE_STEP", 8)
    monkeypatch.setattr(learning.Learner, "is_due", lambda *_: False)
    lengths = (90, 200, 40), (210, 44, 80), (50, 95, 190)
    steps = [[plain_microbatch(n, length=n) for n in own] for own in lengths]
    compiled = check_plan(Plain(), Plan(llm=Parallel(pp=2), encoder=Parallel()), steps)[0]
    step = compiled.explanation._step
    seconds = list(map(compiled._engine.compiler.seconds, step.microbatches))
    assert seconds == sorted(seconds) and step.actual_work is not None
