"""Sequences that are divided among ranks, against eager."""

import copy
import random

import decoders
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import varied
from decoders import Decoder
from mixtures import mixtral
from models import llava, microbatch, steps_of
from parity import (
    assert_as_accurate,
    check_plan,
    flat_gradients,
    float64_results_of,
    on_ranks,
    results_of,
)

from benchmarks.workloads import varied_images
from optimus_fx import Parallel, Plan, explain
from optimus_fx.capture.packing.division import owners_of
from optimus_fx.capture.packing.visibility import Visibility
from optimus_fx.cost.kernels import flops
from optimus_fx.report.kernels import nodes_of

CP = Plan(llm=Parallel(cp=2))
WHOLE = "cp does not divide it"


def assert_exact(model, batches, cp=2):
    """In float64. Returns the table."""
    eager = copy.deepcopy(model)
    losses = [eager(**batch) for batch in batches]
    sum(losses).backward()

    def run(compiled):
        return [compiled.step(x) for x in batches], flat_gradients(compiled), compiled.table()

    for *actual, table in on_ranks(model, Plan(llm=Parallel(cp=cp)), run):  # noqa: B007
        torch.testing.assert_close(actual, [losses, flat_gradients(eager)], rtol=1e-9, atol=1e-11)
    return table


@pytest.mark.parametrize("mask", decoders.MASKS)
def test_every_kind_of_mask_matches_eager(mask):
    """One sample must be cut, and several may be dealt whole."""
    kinds = ("right", 1), ("left", 3), ("right", 6)
    batches = [decoders.microbatch(seed, mask, *kind) for seed, kind in enumerate(kinds)]
    table = assert_exact(Decoder(), batches, cp=2 + len(mask) % 2)
    assert (WHOLE in table) == (mask == "every other")


def test_ranks_may_outnumber_labels_and_tokens():
    batches = [decoders.microbatch(0, samples=1) for _ in range(3)]
    batches[0]["labels"].fill_(decoders.IGNORED)[0, 1] = 3
    batches[1]["labels"].fill_(decoders.IGNORED)[0, -1] = 3
    batches[2]["labels"].fill_(decoders.IGNORED)
    assert_exact(Decoder(lambda *args: decoders.shifted(*args, reduction="sum")), batches, cp=3)


def test_a_wide_head_is_divided_too():
    batch = decoders.microbatch(0, samples=2, length=400, labelled=0.85, words=160)
    assert_exact(Decoder(lambda *args: decoders.shifted(*args).exp(), vocabulary=160), [batch])


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def hooked(x):
    x = x * 2
    x.register_hook(lambda gradient: gradient / gradient.norm())
    return x


def clipped(x):
    return Clipped.apply(x)


def branching(x):
    return Clipped.apply(x) if x.abs().sum() > 0 else x


@pytest.mark.parametrize("twist", [lambda x: x.cumsum(1), clipped, hooked, branching])
def test_a_layer_that_cannot_be_divided_runs_whole_and_gets_its_true_gradient(twist):
    table = assert_exact(Decoder(twist=twist), [decoders.microbatch(0, samples=1)])
    # A layer that is opaque makes all of its kind so.
    divided = "no layer is divided" if twist is branching else "runs 2 layers on its share"
    assert WHOLE in table and divided in table


@pytest.mark.parametrize("family", ["Qwen3-VL images and video", "Gemma 3", "Qwen3.5"])
def test_a_family_is_as_accurate_as_eager(family):
    build, make = varied.FAMILIES[family]
    model, batches = build(), [make(1), make(2)]

    def run(compiled):
        losses = {f"loss {index}": compiled.step(x) for index, x in enumerate(batches)}
        return losses | flat_gradients(compiled), compiled.table()

    actual, table = on_ranks(model, CP, run)[1]
    references = (f(copy.deepcopy(model), batches) for f in (results_of, float64_results_of))
    assert_as_accurate(actual, *({k: x[k].view_as(actual[k]) for k in actual} for x in references))
    assert (WHOLE in table) == (family == "Qwen3.5")


def test_samples_that_are_packed_by_position_ids_match_eager():
    def packed(seed):
        batch = microbatch(seed, samples=1, length=30)
        del batch["attention_mask"]
        positions = torch.cat([torch.arange(n) for n in (19 + seed, 4, 7 - seed)])[None]
        return batch | {"position_ids": positions, "use_cache": False}

    assert WHOLE not in check_plan(llava(layers=2), CP, steps_of(packed, 2))[0].table()


def test_experts_are_divided_among_replicas_while_their_sequences_are():
    plan = Plan(llm=Parallel(ep=2, cp=2, fsdp=True))
    check_plan(mixtral(), plan, steps_of(varied.llava_microbatch, 3, steps=1))


def test_on_a_long_video_a_rank_does_half_the_work_in_little_over_half_the_memory():
    sizes = varied_images.TINY._replace(layers=6, vision_layers=6, patches=(64, 64))
    model, batch = varied_images.qwen3_vl(sizes), varied_images.video(sizes, 32, random.Random(0))
    whole, divided = (explain(model, plan, batch) for plan in (Plan(), CP))

    def activations(explanation):
        held = explanation._step.timeline.fullest.at_peak
        return sum(nbytes for name, nbytes in held.items() if name.endswith("activations"))

    def encoder_flops(explanation):
        return sum(map(flops, nodes_of(explanation._step, "model.visual")))

    assert activations(divided) < 0.6 * activations(whole)
    assert encoder_flops(divided) < 0.55 * encoder_flops(whole)
    # Its frames are dealt out whole, so only features travel: once for each of the four mergers.
    assert divided.table(part="encoder").count("start cp-all-gather") <= 8


class Noisy(torch.nn.Module):
    """All tokens are alike until it draws, so each distinct gradient is a distinct draw."""

    def __init__(self, inside, after):
        super().__init__()
        self.words, self.after = torch.nn.Embedding(64, 32), after
        torch.nn.init.ones_(self.words.weight)
        self.layers = torch.nn.ModuleList(Drawing(inside) for _ in range(2))

    def forward(self, text):
        x = self.words(text)
        for layer in self.layers:
            x = layer(x)
        return self.after(x).square().mean()


class Drawing(torch.nn.Linear):
    def __init__(self, draw):
        super().__init__(32, 32)
        self.draw = draw

    def forward(self, x):
        return x + self.draw(x, self.weight)


DRAWS = {
    "for each token": (lambda x, w: F.dropout(F.linear(x, w)), torch.tanh, 64),
    "for a weight": (lambda x, w: F.linear(x, F.dropout(w)), torch.tanh, 1),
    "after the layers": (F.linear, lambda x: F.rrelu(x - 9, training=True), 64),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_tokens_share_a_random_draw_exactly_where_they_do_in_eager(draw):
    def run(compiled):
        compiled.step({"text": torch.arange(64)[None]})
        return flat_gradients(compiled)["words.weight"].view(64, -1)

    *functions, distinct = DRAWS[draw]
    first, second = on_ranks(Noisy(*functions), CP, run)
    assert torch.equal(first, second)
    assert (torch.cdist(first, first, 1) < 1e-4 * first[0].abs().sum()).sum() == 64**2 / distinct


@pytest.mark.parametrize("lengths", [[4096], [3000, 700, 90, 5], [512] * 8, [1000] * 3])
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_get_as_many_tokens_and_as_much_attention(lengths, ranks):
    starts = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
    seen = Visibility(np.ones(len(starts), bool), starts, np.arange(len(starts)) + 1)
    owners = owners_of(seen.is_key, seen, ranks)
    for costs in (None, seen.end - seen.first):
        loads = np.bincount(owners, costs)
        assert len(loads) == ranks and loads.max() < 1.02 * loads.mean()


def test_the_planner_divides_a_sequence_that_does_not_fit():
    model = llava(layers=1, num_attention_heads=1, num_key_value_heads=1)
    batch = microbatch(0, samples=1, length=2048)
    whole = explain(model, Plan(recompute="full"), batch).peak_memory_bytes
    plan = explain(model, Plan(llm=None, memory_limit=int(0.8 * whole)), batch, world_size=2).plan
    assert plan.llm.cp == 2
