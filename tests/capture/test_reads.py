"""Whatever `forward` reads takes effect at the next step, and what it ignores costs no trace."""

import copy
import types

import models
import numpy as np
import pytest
import torch
from models import Block, Plain, llava, microbatch, plain_microbatch
from parity import assert_step_matches, check_plan
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan

SCALE = 1.0
PLACES = ["inside a layer", "outside the layers"]
PLANS = {"one rank": Plan(), "PP": Plan(llm=Parallel(pp=2))}


class Reader(nn.Module):
    """Scales by a number that each subclass keeps in another place. `set` changes it."""

    def forward(self, x):
        return x * self.read()


class Global(Reader):
    def set(self, value):
        global SCALE
        SCALE = value

    def read(self):
        return SCALE


class GlobalOfAnotherModule(Reader):
    def set(self, value):
        models.SCALE = value

    def read(self):
        return models.SCALE


class Closure(Reader):
    def __init__(self):
        super().__init__()
        scale = 1.0

        def set_scale(value):
            nonlocal scale
            scale = value

        self.set, self.read = set_scale, lambda: scale


class Constant:
    def __call__(self):
        return self.value


class FieldOfACallable(Reader):
    def __init__(self):
        super().__init__()
        self.read = Constant()

    def set(self, value):
        self.read.value = value


class DeepAttribute(Reader):
    def __init__(self):
        super().__init__()
        box = types.SimpleNamespace
        self.a = box(b=box(c=box(d=box(e=1.0))))

    def set(self, value):
        self.a.b.c.d.e = value

    def read(self):
        return self.a.b.c.d.e


class DictEntry(Reader):
    def __init__(self):
        super().__init__()
        self.settings = {}

    def set(self, value):
        self.settings["scale"] = value

    def read(self):
        return self.settings["scale"]


class ClassAttribute(Reader):
    def set(self, value):
        type(self).scale = value

    def read(self):
        return self.scale


class ArrayChangedInPlace(Reader):
    def __init__(self):
        super().__init__()
        self.scales = np.ones(16, np.float32)

    def set(self, value):
        self.scales[::2] = value

    def read(self):
        return torch.from_numpy(self.scales)


class TensorReplaced(Reader):
    """The tensor is neither a parameter nor a buffer."""

    def set(self, value):
        self.scales = torch.full((16,), value)

    def read(self):
        return self.scales


class TensorChangedInPlace(TensorReplaced):
    def __init__(self):
        super().__init__()
        self.scales = torch.ones(16)

    def set(self, value):
        self.scales[::2] = value


class MethodOfTheClass(Reader):
    def set(self, value):
        type(self).read = lambda self: value


class MethodOfTheInstance(Reader):
    def set(self, value):
        self.forward = types.MethodType(lambda self, x: x * value, self)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * SCALE


class GlobalInBackward(Global):
    def forward(self, x):
        return ScaledGradient.apply(x)


class TensorHook(Global):
    def forward(self, x):
        x = x.tanh()
        x.register_hook(lambda gradient: gradient * SCALE)
        return x


READERS = [
    Global,
    GlobalOfAnotherModule,
    Closure,
    FieldOfACallable,
    DeepAttribute,
    DictEntry,
    ClassAttribute,
    ArrayChangedInPlace,
    TensorReplaced,
    TensorChangedInPlace,
    MethodOfTheClass,
    MethodOfTheInstance,
    GlobalInBackward,
    TensorHook,
]


class Reading(Plain):
    """It has a reader in each layer, or one after the embedding."""

    def __init__(self, reader, place):
        super().__init__(senses=())
        self.reader = reader() if place == "outside the layers" else nn.Identity()
        if place == "inside a layer":
            for block in self.blocks:
                block.mlp.append(reader())

    def logits(self, text, media):
        x = self.reader(self.words(text))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def assert_changes_take_effect(build, changes):
    """Each change is made to the compiled model and to an eager one, and then both take a step."""
    model, eager = build(), build()
    for own in (model, eager):
        changes[0](own)
    compiled, previous = optimus_fx.compile(model, Plan()), None
    for change in changes:
        for own in (model, eager):
            change(own)
        assert_step_matches(compiled, eager, plain_microbatch(0, senses=()))
        gradient = eager.words.weight.grad
        assert previous is None or not torch.allclose(gradient, previous, rtol=0, atol=1e-4)
        previous = gradient
        for parameter in (*compiled.parameters(), *eager.parameters()):
            parameter.grad = None


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("reader", READERS)
def test_a_changed_number_takes_effect_at_the_next_step(reader, place, monkeypatch):
    monkeypatch.setattr(models, "SCALE", 1.0, raising=False)

    def setting(value):
        return lambda model: [own.set(value) for own in model.modules() if isinstance(own, Reader)]

    assert_changes_take_effect(lambda: Reading(reader, place), [*map(setting, (2.0, 0.5, 2.0))])


@pytest.mark.parametrize("path", ["blocks.1", "blocks.1.mlp.0", "head"])
@pytest.mark.parametrize("kind", ["hook", "pre-hook"])
def test_a_hook_takes_effect_when_it_is_added_and_when_it_is_removed(kind, path):
    handles = []

    def add(model):
        module = model.get_submodule(path)
        if kind == "hook":
            handles.append(module.register_forward_hook(lambda _, args, output: 3 * output))
        else:
            handles.append(module.register_forward_pre_hook(lambda _, args: (3 * args[0],)))

    changes = [lambda _: None, add, lambda _: handles.pop().remove()]
    assert_changes_take_effect(lambda: Plain(senses=()), changes)


class Scaled(Block):
    scale = 1.0

    def forward(self, x):
        return x + self.scale * (super().forward(x) - x)


def test_one_layer_may_come_to_differ_from_its_siblings():
    def setting(*scales):
        def change(model):
            for block, scale in zip(model.blocks, scales, strict=True):
                block.scale = scale

        return change

    changes = [setting(1.0, 1.0), setting(1.0, 3.0), setting(3.0, 1.0)]
    assert_changes_take_effect(lambda: Plain(senses=(), block=Scaled), changes)


def differing_layers():
    model = Plain(block=Scaled)
    model.blocks[1].scale = 3.0
    return model


class SettingANumber(Plain):
    def __init__(self):
        super().__init__(block=Scaled)

    def scale_of(self, text):
        return 1 + int(text[0, 0]) % 2

    def forward(self, text, labels, **media):
        for index, block in enumerate(self.blocks):
            block.scale = self.scale_of(text) / (1 + index)
        return super().forward(text, labels, **media)


class SettingATensor(SettingANumber):
    def scale_of(self, text):
        return text.float().mean(1)[:, None, None] / 10


class Storing(Block):
    def forward(self, x):
        hidden = self.mlp(self.norm2(x))
        self.stored.append(hidden)
        return super().forward(x + hidden)


class Penalised(Plain):
    """The loss has a term for what each layer has stored."""

    def __init__(self):
        super().__init__(block=Storing)
        self.stored = []
        for module in self.modules():
            if isinstance(module, Storing):
                module.stored = self.stored

    def forward(self, text, labels, **media):
        self.stored.clear()
        loss = super().forward(text, labels, **media)
        return loss + sum(hidden.pow(2).mean() for hidden in self.stored)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("build", [differing_layers, SettingANumber, SettingATensor, Penalised])
def test_layers_may_read_and_write_more_than_their_arguments(build, plan):
    # These seeds give equal numbers of labels, so every term of the loss has eager's weights.
    steps = [[plain_microbatch(seed) for seed in seeds] for seeds in ((0, 6), (9, 12))]
    assert {int(one["text"][0, 0]) % 2 for step in steps for one in step} == {0, 1}
    check_plan(build(), PLANS[plan], steps)


class Ignoring(Plain):
    def forward(self, text, labels, names=None, sample_id=None, **media):
        return super().forward(text, labels, **media)


@pytest.mark.parametrize(("build", "make"), [(Ignoring, plain_microbatch), (llava, microbatch)])
def test_a_field_that_the_model_ignores_costs_no_trace(build, make):
    """LLaVA hands the fields that it does not know to each of its layers."""
    model = build()
    eager, compiled, rows = copy.deepcopy(model), optimus_fx.compile(model, Plan()), []
    for step in range(4):
        batch = {**make(0), "names": [f"left {step}", f"right {step}"], "sample_id": 100 + step}
        expected = eager(**batch)
        expected = expected if torch.is_tensor(expected) else expected.loss
        torch.testing.assert_close(compiled.step([batch]), expected.detach())
        rows.append(len(compiled.table(view="traces").splitlines()))
    assert rows == rows[:1] * 4
