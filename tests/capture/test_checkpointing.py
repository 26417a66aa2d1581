"""Activation checkpointing in the model means recomputation, and changes no result."""

import functools

import peft
import pytest
import torch
from models import Block, Plain, llava, microbatch, plain_microbatch, steps_of
from parity import assert_same_training, check_plan, on_ranks, train_compiled
from torch import nn
from torch.utils.checkpoint import checkpoint

from optimus_fx import Parallel, Plan, explain

PLACES = ["transformers", "around a layer", "inside a layer", "outside the layers"]
KINDS = {"reentrant": True, "not reentrant": False}
PP, TP = Plan(llm=Parallel(pp=2)), Plan(llm=Parallel(tp=2))


def call(module, x, reentrant):
    """With `reentrant=None`, nothing is checkpointed."""
    return module(x) if reentrant is None else checkpoint(module, x, use_reentrant=reentrant)


class Layer(Block):
    def __init__(self, reentrant, dropout):
        super().__init__(dropout=dropout)
        self.reentrant = reentrant

    def forward(self, x):
        x = x + self.dropout(self.attend(self.norm1(x)))
        return x + call(self.mlp, self.norm2(x), self.reentrant)


class Checkpointing(Plain):
    def __init__(self, place, reentrant, dropout):
        inside, self.around, self.outside = (
            reentrant if place == own else None
            for own in ("inside a layer", "around a layer", "outside the layers")
        )
        super().__init__(senses=(), block=functools.partial(Layer, inside, dropout))
        self.stem = nn.Sequential(
            nn.Linear(16, 48), nn.GELU(), nn.Dropout(dropout), nn.Linear(48, 16)
        )

    def logits(self, text, media):
        x = call(self.stem, self.words(text), self.outside)
        for block in self.blocks:
            x = call(block, x, self.around)
        return self.head(x)


def enable(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def build(place, reentrant, dropout=0.0):
    if place == "transformers":
        return enable(llava(layers=2, vision_layers=2, attention_dropout=dropout), reentrant)
    return Checkpointing(place, reentrant, dropout)


def maker(place):
    return microbatch if place == "transformers" else functools.partial(plain_microbatch, senses=())


def train_seeded(model, plan, steps):
    torch.manual_seed(1)
    return on_ranks(model, plan, lambda compiled: train_compiled(compiled, steps))[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("place", PLACES)
def test_checkpointing_matches_eager(place, kind):
    # Each place meets both plans, and so does each kind, at half the cost of every pair.
    plan = (PP, TP)[(PLACES.index(place) + KINDS[kind]) % 2]
    check_plan(build(place, KINDS[kind]), plan, steps_of(maker(place), 2))


@pytest.mark.parametrize("place", PLACES)
def test_checkpointing_lowers_the_peak_memory(place):
    def peak(reentrant):
        example = maker(place)(0, length=256)
        return explain(build(place, reentrant), Plan(), example).peak_memory_bytes

    assert max(map(peak, KINDS.values())) < peak(None)


@pytest.mark.parametrize("place", PLACES)
def test_recomputed_dropout_draws_the_same_masks(place):
    steps = steps_of(maker(place), 2)
    expected = train_seeded(build(place, None, dropout=0.3), Plan(), steps)
    for reentrant in KINDS.values():
        actual = train_seeded(build(place, reentrant, dropout=0.3), Plan(), steps)
        assert_same_training(actual, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_lora_with_dropout_trains_under_checkpointing(kind):
    def lora(reentrant):
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
        model = enable(llava(layers=2, vision_layers=2), reentrant)
        return peft.get_peft_model(model, config).train()

    steps = steps_of(microbatch, 2)
    actual = train_seeded(lora(KINDS[kind]), PP, steps)
    assert_same_training(actual, train_seeded(lora(None), PP, steps))
    # These start at zero, and the two of the dead last vision layer stay there.
    trained = [weight.any() for name, weight in actual[1].items() if "lora_B" in name]
    assert (len(trained), sum(trained)) == (8, 6)
