"""A frozen encoder's features, kept by the content of its input."""

import copy
from dataclasses import replace

import families
import pytest
import torch
from models import Block, Plain, llava, plain_microbatch, with_images
from parity import assert_step_matches, check_plan

import optimus_fx
from optimus_fx import Parallel, Plan

CACHING = Plan(encoder_cache=1 << 20)
IMAGES = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def showing(*images, words=6):
    counts = len(images) // 2, len(images) - len(images) // 2
    return with_images(sum(images), counts, words) | {"pixel_values": IMAGES[list(images)]}


def frozen_llava(*also):
    model = llava(layers=2)
    for name in ("vision_tower", *also):
        model.model.get_submodule(name).requires_grad_(False)
    return model


def frozen_plain(*senses, **options):
    model = Plain(senses or ("sight",), **options)
    model.senses.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("llm", "encoder", "also"),
    [
        (Parallel(pp=2), Parallel(pp=2), ()),
        (Parallel(pp=2), Parallel(), ("multi_modal_projector",)),
        (Parallel(tp=2), Parallel(tp=2), ("multi_modal_projector",)),
        (Parallel(tp=2), Parallel(), ()),
    ],
)
def test_a_shuffled_epoch_skips_the_encoder_and_matches_eager(llm, encoder, also):
    first = [showing(0, 1), showing(2, 3, 4), showing(5, 7)]
    second = [showing(4, 0), showing(6, 1), showing(5, 3, 2), showing(3, 3)]
    plan = replace(CACHING, llm=llm, encoder=encoder)
    for compiled in check_plan(frozen_llava(*also), plan, [first, second]):
        assert compiled.encoder_cache_hit_rate == 7 / 16
    assert "44% of 16 inputs were hits" in compiled.table()
    ran = [
        "convolution" in str([n.target for call in own.calls for n in call.segment.nodes])
        for own in compiled.explanation._step.lowered
    ]
    assert ran == [False, True, False, False]


def test_replicas_keep_their_own_and_lengths_may_vary():
    steps = [[showing(0, 1, words=n), showing(n % 8, 7, words=n + 9)] for n in (5, 6, 7, 8, 13)]
    ranks = check_plan(frozen_llava(), replace(CACHING, llm=Parallel(dp=2)), steps)
    assert [compiled.encoder_cache_hit_rate for compiled in ranks] == [4 / 5, 2 / 5]


def test_an_encoder_of_packed_images_is_cached_by_microbatch_and_by_grid():
    model = families.qwen_vl()
    model.model.visual.requires_grad_(False)
    wide, tall = (families.qwen_vl_microbatch(0, [[1, *g], [1, 2, 4]]) for g in ((4, 6), (6, 4)))
    assert torch.equal(wide["pixel_values"], tall["pixel_values"])
    compiled = check_plan(model, CACHING, [[wide], [tall], [wide, tall]])[0]
    assert compiled.encoder_cache_hit_rate == 1 / 2


MIXES = {
    "a mean": lambda x: x - x.mean(0),
    "a row's number": lambda x: x + torch.arange(len(x)).view(-1, 1, 1),
    "a reversal": lambda x: x.flip(0),
    "attention": lambda x: x.transpose(0, 1).reshape(x.shape),
    "the count": lambda x: x * len(x),
}


class Mixing(Block):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x):
        return self.mlp(MIXES[self.name](x))


@pytest.mark.parametrize("name", MIXES)
def test_images_that_affect_each_other_are_never_taken_from_another_microbatch(name):
    eager = frozen_plain(block=Mixing, name=name)
    compiled, whole = optimus_fx.compile(copy.deepcopy(eager), CACHING), plain_microbatch(0)
    for rows in ([0, 1], [1, 0], [0, 0], [1], [0, 1]):
        assert_step_matches(compiled, eager, {key: item[rows] for key, item in whole.items()})
    assert compiled.encoder_cache_hit_rate


class Framed(Block):
    def __init__(self):
        super().__init__()
        self.before = 1

    def forward(self, x):
        edges = [
            self.out.bias.expand(len(x), count, 16) for count in (self.before, 4 - self.before)
        ]
        return self.mlp(torch.cat([edges[0], x, edges[1]], 1))


def test_a_change_that_only_moves_constant_rows_is_a_miss():
    eager, model = frozen_plain(block=Framed), frozen_plain(block=Framed)
    compiled = optimus_fx.compile(model, CACHING)
    for before in (1, 2, 3, 1):
        for own in (eager, model):
            own.senses["sight"][1].before = before
        assert_step_matches(compiled, eager, plain_microbatch(0))
    assert compiled.encoder_cache_hit_rate == 1 / 4


def test_each_encoder_hits_by_itself():
    first, other = (plain_microbatch(seed, ("sight", "sound")) for seed in (0, 1))
    steps = [[first], [first | {"sound": other["sound"]}]]
    compiled = check_plan(frozen_plain("sight", "sound"), CACHING, steps)[0]
    assert compiled.encoder_cache_hit_rate == 2 / 8


def test_the_least_recently_used_go_once_it_is_full():
    microbatch_bytes = 2 * 3 * 16 * 4
    steps = [[plain_microbatch(seed)] for seed in (0, 1, 0, 2, 0, 1)]
    compiled = check_plan(frozen_plain(), Plan(encoder_cache=2 * microbatch_bytes), steps)[0]
    assert compiled.encoder_cache_hit_rate == 2 / 6
    assert compiled._engine.features._entries.currsize == 2 * microbatch_bytes


@pytest.mark.parametrize("change", ["in place", "through .data", "assigned", "loaded", "trained"])
def test_a_change_to_a_frozen_weight_empties_it(change, tmp_path):
    eager, model, batch = frozen_plain(), frozen_plain(), plain_microbatch(0)
    compiled = optimus_fx.compile(model, CACHING)
    assert_step_matches(compiled, eager, batch)
    theirs, own = (one.senses["sight"][0].weight for one in (eager, model))
    theirs.mul_(2)
    if change == "in place":
        own.mul_(2)
    elif change == "through .data":
        own.data.mul_(2)
    elif change == "assigned":
        own.data = 2 * own
    elif change == "loaded":
        optimus_fx.compile(copy.deepcopy(eager)).save(tmp_path / "checkpoint")
        compiled.load(tmp_path / "checkpoint")
    else:
        own.requires_grad_(True)
        compiled.evaluate(batch)
        own.data.mul_(2)
        own.requires_grad_(False)
    assert_step_matches(compiled, eager, batch)
    assert compiled.encoder_cache_hit_rate == 0


def test_a_change_empties_it_though_the_batch_is_prepared_twice():
    class Comparing(Plain):  # its samples meet, so a dict is cut and then taken whole
        def loss(self, logits, labels):
            means = logits.mean(1)
            return (means @ means.T).logsumexp(1).mean()

    eager, model, batch = Comparing(), Comparing(), plain_microbatch(0)
    model.senses.requires_grad_(False)
    eager.senses.requires_grad_(False)
    compiled = optimus_fx.compile(model, replace(CACHING, microbatches=2))
    compiled.step(batch)
    model.zero_grad()
    for one in (eager, model):
        one.senses["sight"][0].weight.mul_(3)
    assert_step_matches(compiled, eager, batch)


def test_dropout_and_trained_weights_are_never_cached():
    compiled = optimus_fx.compile(Plain(), CACHING)
    compiled.step(plain_microbatch(0))
    assert "The encoder cache is unused" in compiled.table()
    model = frozen_plain(dropout=0.5)
    model.blocks.eval()
    compiled = optimus_fx.compile(model, CACHING)
    assert len({compiled.step(plain_microbatch(0)).item() for _ in range(3)}) == 3


def test_its_size_is_saved_with_the_plan(tmp_path):
    CACHING.save(tmp_path / "plan.toml")
    assert Plan.load(tmp_path / "plan.toml") == CACHING
