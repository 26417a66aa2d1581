"""A trace computes what eager does, is never used when stale, and refuses what it cannot do."""

import copy
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity import assert_step_matches
from torch import nn
from torch.utils.checkpoint import checkpoint

import optimus_fx
from optimus_fx import CaptureError
from optimus_fx.capture import cache


class Custom(nn.Module):
    """`function(self, x, numbers)` between two linear layers."""

    def __init__(self, function, **members):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, numbers, power=2):
        return self.last(self.function(self, self.first(x), numbers)).abs().pow(power).mean()


def custom_batch(*numbers, **others):
    x = torch.randn(len(numbers), 4, generator=torch.Generator().manual_seed(sum(numbers)))
    return {"x": x, "numbers": torch.tensor(numbers), **others}


def pair(model):
    return optimus_fx.compile(copy.deepcopy(model)), model


def traces(compiled):
    return len(compiled.explanation._step.history)


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return -3 * gradient


def without_gradient(_, x, numbers):
    with torch.no_grad():
        scale = x.exp()
    return x * scale + x.detach().sin()


def in_place(_, x, numbers):
    y = x.clone()
    y[:, :2] *= 3
    y[numbers > 1] = 0.5
    y.t()[3].add_(x[:, 0])
    numbers += 1
    return y.relu_() * numbers[:, None]


def filled_then_read(_, x, numbers):
    weights = torch.zeros_like(x[:, 0])
    weights[1:] += numbers[1:]
    return x * weights.sum().item()


BEHAVIOURS = {
    "item": lambda _, x, numbers: x * numbers.max().item(),
    "branch": lambda _, x, numbers: x.sin() if numbers.sum() > 6 else x.cos(),
    "tolist": lambda _, x, numbers: torch.cat([x[:count] for count in numbers.tolist()]),
    "boolean index": lambda _, x, numbers: x[numbers > 1],
    "masked_select": lambda _, x, n: x.masked_select(n[:, None] > 1).view(-1, 4),
    "repeat_interleave": lambda _, x, numbers: x.repeat_interleave(numbers, 0),
    "unique": lambda _, x, numbers: x * numbers.unique().sum(),
    "equal": lambda _, x, n: x * (2 if torch.equal(n, torch.tensor([1, 2, 3])) else 5),
    "list of tensors": lambda _, x, n: x * torch.tensor([n[0], n[1], n[2], n[0]]),
    "attention mask": lambda _, x, n: F.scaled_dot_product_attention(
        *[x[None, None]] * 3, n[:, None] >= n[None]
    ),
    "custom backward": lambda _, x, numbers: ReversedGradient.apply(x) * x,
    "checkpoint": lambda self, x, _: checkpoint(self.first, x.tanh(), use_reentrant=False),
    "no_grad": without_gradient,
    "in place": in_place,
    "filled then read": filled_then_read,
}


@pytest.mark.parametrize("name", BEHAVIOURS)
def test_batches_of_one_shape_match_eager(name):
    compiled, eager = pair(Custom(BEHAVIOURS[name]))
    for numbers in [(1, 2, 3), (3, 3, 2), (2, 2, 2), (1, 2, 3), (2, 1, 1)]:
        assert_step_matches(compiled, eager, custom_batch(*numbers))


def test_each_path_is_traced_once_at_fixed_sizes_and_once_for_all():
    compiled, eager = pair(Custom(BEHAVIOURS["branch"]))
    for numbers in [(1, 2), (2, 2), (1, 2, 3), (1, 1, 1, 1), (5, 6), (5, 6, 7), (1,) * 6, (9,) * 7]:
        assert_step_matches(compiled, eager, custom_batch(*numbers))
    assert traces(compiled) <= 4


@pytest.mark.parametrize("name", ["item", "boolean index", "repeat_interleave", "filled then read"])
def test_values_that_forward_reads_cost_no_further_trace(name):
    compiled, eager = pair(Custom(BEHAVIOURS[name]))
    for count in range(3, 12):
        assert_step_matches(compiled, eager, custom_batch(*range(1, count + 1)))
    assert traces(compiled) <= 3


def test_a_change_to_the_model_is_traced_again():
    def function(self, x, _):
        x = self.gate(x * self.config.gain + self.config.offsets[0] + self.table.tolist()[1])
        return x * self.scale * self.table * (2 if self.training else 3)

    members = {"config": SimpleNamespace(gain=1, offsets=[0]), "gate": nn.Tanh()}
    model = Custom(function, scale=1.0, table=torch.ones(4), **members)
    eager = copy.deepcopy(model)
    compiled = optimus_fx.compile(model)
    changes = [
        lambda m: None,
        lambda m: setattr(m, "scale", 0.5),
        lambda m: m.eval(),
        lambda m: setattr(m.config, "gain", 2),
        lambda m: m.config.offsets.insert(0, 1),
        lambda m: setattr(m, "scale", np.float64(0.25)),
        lambda m: setattr(m, "scale", np.float64(0.75)),
        lambda m: setattr(m, "gate", nn.Sigmoid()),
        lambda m: m.gate.register_forward_hook(lambda _, inputs, output: -output),
        lambda m: setattr(m, "function", lambda self, x, _: function(self, x.sin(), _)),
        lambda m: setattr(m.first.weight, "data", m.first.weight.data * 2),
        lambda m: m.table.mul_(3),
        lambda m: setattr(m, "table", torch.arange(4.0)),
        lambda m: m.first.requires_grad_(False),
        lambda m: m.first.requires_grad_(True),
    ]
    for change in changes:
        for one in (model, eager):
            change(one)
            one.zero_grad()
        assert_step_matches(compiled, eager, custom_batch(1, 2))


def test_autocast_is_part_of_the_signature():
    compiled, eager = pair(Custom(lambda _, x, numbers: x.float().tanh()))
    batch = custom_batch(1, 2)
    plain = compiled.evaluate(batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled.evaluate(batch) != plain
        assert_step_matches(compiled, eager, batch)


def test_the_trace_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_TRACES", 2)
    compiled, eager = pair(Custom(lambda _, x, n: functools.reduce(torch.mul, [x] * int(n[0]))))
    for count in (1, 2, 3, 3, 2, 1):
        assert_step_matches(compiled, eager, custom_batch(count))
    assert traces(compiled) == 4


def counting(self, x, _):
    self.calls += 1
    return x


def test_a_counter_goes_on_as_in_eager():
    def warming_up(self, x, _):
        return counting(self, x, _) * (1 if self.calls < 4 else 3)

    compiled, eager = pair(Custom(warming_up, calls=0))
    for _ in range(5):
        assert_step_matches(compiled, eager, custom_batch(1))


def table(length):
    return torch.arange(length).cos()[:, None]


def cached_by_length(self, x, _):
    if len(x) != self.length:
        self.length, self.cosines = len(x), table(len(x))
    return x * self.cosines


def cached_in_a_dict(self, x, _):
    return x * self.tables.setdefault(len(x), table(len(x)))


@pytest.mark.parametrize("function", [cached_by_length, cached_in_a_dict])
def test_a_table_that_the_model_caches_is_right_and_leaves_no_fake_tensor(function):
    model = Custom(function, length=None, cosines=None, tables={})
    compiled, eager = optimus_fx.compile(model), copy.deepcopy(model)
    for batch in (custom_batch(1, 2), custom_batch(1, 2, power=3), custom_batch(1, 2, 3)):
        assert_step_matches(compiled, eager, batch)
    assert (model.length, model.cosines, model.tables) == (None, None, {})


def test_a_table_in_a_global_cache_is_right_in_later_traces():
    cached = functools.cache(table)
    compiled = optimus_fx.compile(Custom(lambda _, x, n: x * cached(len(x))))
    eager = Custom(lambda _, x, n: x * table(len(x)))
    for power in (2, 3):
        assert_step_matches(compiled, eager, custom_batch(1, 2, power=power))


def test_a_module_may_have_two_names():
    model = Custom(lambda self, x, _: self.again(x.tanh()))
    model.again = model.first
    compiled, eager = pair(model)
    for batch in (custom_batch(1), custom_batch(1, 2)):
        assert_step_matches(compiled, eager, batch)


def test_a_recurrent_layer_matches_eager():
    model = Custom(lambda self, x, _: self.memory(x)[0], memory=nn.LSTM(4, 4))
    assert_step_matches(*pair(model), custom_batch(1, 2, 3))


def averaging(self, x, _):
    self.average = 0.9 * self.average + 0.1 * x.detach().mean()
    return x - self.average


def remembering(self, x, numbers):
    self.seen = numbers * 2 if self.seen is None else self.seen
    return x * self.seen[:, None]


def ticking(self, x, _):
    self.clock = self.clock + 1
    return x * self.clock


def rounding(_, x, numbers):
    x.data = x.data.round()
    return x


class Halving(nn.Module):
    def __init__(self, assigns):
        super().__init__()
        self.assigns = assigns
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        self.level = self.level / 2 if self.assigns else self.level.div_(2)
        return x * self.level


class Routing(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def inner(self, x, _):
    return self.inner(x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Custom(lambda _, x, n: Routing.forward(_, x)), "computed from weights.*torch.where"),
        (Custom(inner, inner=nn.Linear(5, 4)), "module 'inner'.*If that fails too"),
        (Custom(inner, inner=nn.BatchNorm1d(4)), "module 'inner'.*eval mode"),
        (Custom(inner, inner=Halving(assigns=False)), "changes inner.level in place"),
        (Custom(inner, inner=Halving(assigns=True)), "the buffer inner.level"),
        (Custom(lambda _, x, n: x * float(x.detach().numpy().sum())), "numpy"),
        (Custom(lambda _, x, n: x * random.random()), "draws from `random`"),
        (Custom(lambda s, x, n: s.hidden[0](x), hidden=[nn.Linear(4, 4)]), "plain list"),
        (Custom(lambda s, x, n: counting(s, x, n) * s.calls, calls=0), "changes calls"),
        (Custom(averaging, average=torch.zeros(())), "an earlier call computed"),
        (Custom(remembering, seen=None), "an earlier call computed"),
        (Custom(ticking, clock=torch.zeros(())), "changes clock"),
        (Custom(rounding), "assigning to `.data`"),
        (Custom(lambda s, x, n: x * s.inner(n), inner=nn.Embedding(3, 4, sparse=True)), "sparse"),
    ],
)
def test_what_cannot_be_exact_is_refused(model, message):
    with pytest.raises(CaptureError, match=f"(?s){message}"):
        optimus_fx.compile(model).step(custom_batch(1, 2))


def test_a_branch_on_a_random_draw_takes_both_ways():
    model = Custom(lambda _, x, n: x if torch.rand(()) > 0.5 else 2 * x)
    compiled, batch = optimus_fx.compile(copy.deepcopy(model)), custom_batch(1, 2)
    expected = {model(**batch).item() for _ in range(40)}
    found = {compiled.step(batch).item() for _ in range(40)}
    assert sorted(found) == pytest.approx(sorted(expected)) and len(found) == 2


def test_a_kept_activation_raises_when_it_is_read():
    kept = []
    optimus_fx.compile(Custom(lambda _, x, n: kept.append(x) or x)).step(custom_batch(1, 2))
    with pytest.raises(CaptureError, match="no values"):
        kept[0].sum()
    with pytest.raises(RuntimeError):
        kept[0].numpy()


def test_a_cast_after_sharding_is_refused():
    compiled = optimus_fx.compile(model := Custom(BEHAVIOURS["item"]), example=custom_batch(1))
    model.double()
    with pytest.raises(CaptureError, match="Cast or resize the model before compile"):
        compiled.step(custom_batch(1))


def test_late_parameters_are_refused():
    compiled = optimus_fx.compile(model := Custom(BEHAVIOURS["item"]))
    model.first = nn.Linear(4, 4)
    with pytest.raises(CaptureError, match=r"first\.weight was added, removed or replaced"):
        compiled.step(custom_batch(1))
