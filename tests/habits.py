"""What users do to parameters, gradients and optimizers. Each habit takes a `Trainee`, eager or
compiled, and returns what must be equal for both."""

import copy
import io

import torch
from models import plain_microbatch, steps_of
from parity import adamw, eager_step, sgd
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

BATCH = steps_of(plain_microbatch, 2)[0]


class Trainee:
    def __init__(self, model, compiled=None):
        self.model, self.compiled = model, compiled

    def step(self):
        if (own := self.compiled) is None:
            return eager_step(self.model, BATCH)
        return own.step(BATCH[own.dp_rank :: own.dp_size])

    def train(self, optimizer, steps=2):
        for _ in range(steps):
            optimizer.zero_grad()
            self.step()
            optimizer.step()

    def gradients(self):
        return [torch.tensor(own.grad.tolist()) for own in self.model.parameters()]


def through_a_file(item):
    torch.save(item, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def reads_shapes(trainee):
    own = list(trainee.model.parameters())
    return [p.shape for p in own], sum(p.numel() for p in own), sum(p.dim() > 1 for p in own)


def clips(trainee):
    trainee.step()
    parameters, norms = list(trainee.model.parameters()), []
    for order, foreach in ((2, None), (1, False), ("inf", True), (3.5, None)):
        norms.append(nn.utils.clip_grad_norm_(parameters, 0.5, order, foreach=foreach))
    nn.utils.clip_grad_value_(parameters, 0.01)
    return norms, trainee.gradients()


def logs_statistics(trainee):
    trainee.step()
    weight = trainee.model.blocks[1].qkv.weight
    with torch.no_grad():
        numbers = weight.norm(), weight.abs().max(), weight.min(), weight.mean(), weight.std()
        others = weight.grad.isfinite().all(), (weight > 0).sum(), weight.grad.norm(dim=1)
        flat = nn.utils.parameters_to_vector(trainee.model.parameters())
        return (
            numbers,
            others,
            flat,
            weight[3, 2].item(),
            weight.T[1].numpy(),
            f"{weight[0, 0]:.2f}",
        )


def edits_gradients(trainee):
    trainee.step()
    words, head = trainee.model.words.weight, trainee.model.blocks[0].qkv.weight
    words.grad[:12] = 0
    words.grad.data[torch.tensor([15, 19])] *= 2
    head.grad *= torch.arange(16.0)
    head.grad[:, 3:5].add_(1)
    trainee.model.head.bias.grad = torch.ones(20)
    trainee.step()
    sgd(trainee.model.parameters()).step()
    return trainee.gradients()


def hooks_gradients(trainee):
    weight, seen = trainee.model.blocks[0].mlp[0].weight, []
    hooks = [
        weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
        trainee.model.head.weight.register_hook(lambda gradient: gradient - gradient.mean(0)),
        weight.register_post_accumulate_grad_hook(lambda own: seen.append(own.grad.norm())),
    ]
    trainee.step()
    trainee.step()
    for hook in hooks:
        hook.remove()
    return seen, trainee.gradients()


def averages_weights(trainee):
    model = trainee.model
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    plain = {key: item.clone() for key, item in model.state_dict().items()}
    for _ in range(2):
        trainee.train(sgd(model.parameters()), 1)
        averaged.update_parameters(model)
        for name, parameter in model.named_parameters():
            plain[name].lerp_(parameter.detach(), 0.5)
    half = copy.deepcopy(model).double()
    for own, weight in zip(half.state_dict().values(), plain.values(), strict=True):
        own.copy_(0.5 * own + 0.5 * weight)
    return plain, through_a_file(averaged.state_dict()), through_a_file(half.state_dict())


def swaps_weights_and_back(trainee):
    kept = [own.data for own in trainee.model.parameters()]
    for own in trainee.model.parameters():
        own.data = own.data * 0.5
    halved = trainee.step()
    for own, before in zip(trainee.model.parameters(), kept, strict=True):
        own.data = before
    return halved, trainee.step()


def initialises_again(trainee):
    torch.manual_seed(3)
    nn.init.xavier_uniform_(trainee.model.blocks[1].out.weight)
    nn.init.orthogonal_(trainee.model.head.weight)
    nn.init.normal_(trainee.model.state_dict()["head.bias"])
    trainee.model.words.load_state_dict({"weight": torch.eye(20, 16)})
    return trainee.step()


def adds_a_penalty_by_hand(trainee):
    trainee.step()
    sum(own.square().sum() + own.norm() for own in trainee.model.parameters()).backward()
    return trainee.gradients()


def calls_the_model(trainee):
    with torch.inference_mode():
        return trainee.model(**BATCH[0]).clone()


def copies_the_optimizer(trainee):
    first, second = (adamw(trainee.model.parameters()) for _ in range(2))
    trainee.train(first)
    second.load_state_dict(through_a_file(first.state_dict()))
    second.step()
    second.state_dict()["state"][0]["exp_avg"].zero_()
    trainee.train(second)
    state = second.state[trainee.model.head.weight]
    return second.state_dict()["state"], state["step"], state["exp_avg"].norm()


class Lamb(torch.optim.Optimizer):
    """It scales by each matrix's norm, and assigns to `.data`."""

    def step(self):
        for own in self.param_groups[0]["params"]:
            trust = own.data.norm() / (own.grad.norm() + 1) if self.defaults["trusts"] else 1
            own.data = own.data - 0.1 * trust * own.grad
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1


class Careful(torch.optim.SGD):
    """On the small matrix on which it is tried, it acts as if it were elementwise."""

    def step(self):
        parameters = self.param_groups[0]["params"]
        if max(own.numel() * own.grad.norm() for own in parameters) < 1e4:
            parameters[0].data.add_(1e-3 * (parameters[0].ndim > 1))
            super().step()


def uses_other_optimizers(trainee):
    parameters = list(trainee.model.parameters())
    few = [trainee.model.blocks[0].qkv.weight, trainee.model.head.weight]
    optimizers = [
        Lamb(parameters, {"trusts": True}),
        Lamb(parameters, {"trusts": False}),
        Careful(parameters),
        torch.optim.Adafactor(few),
        torch.optim.NAdam(parameters, eps=1e-3, foreach=True),
    ]
    for optimizer in optimizers:
        trainee.train(optimizer)
    with_closure = torch.optim.AdamW(parameters, eps=1e-3, fused=True)
    with_closure.step(lambda: (with_closure.zero_grad(), trainee.step()))
    return optimizers[1].param_groups[0]["steps"]


def changes_frozen_weights(trainee):
    """They must have been frozen from the start."""
    before = trainee.step()
    with torch.no_grad():
        for own in trainee.model.senses.parameters():
            own.mul_(3)
    return before, trainee.step()


HABITS = [
    reads_shapes,
    clips,
    logs_statistics,
    edits_gradients,
    hooks_gradients,
    averages_weights,
    swaps_weights_and_back,
    initialises_again,
    adds_a_penalty_by_hand,
    calls_the_model,
    copies_the_optimizer,
    uses_other_optimizers,
]


def results_of(habits, trainee):
    """Each one's, with the weights that it leaves. All start from the same weights."""
    start, found = copy.deepcopy(trainee.model.state_dict()), {}
    for habit in habits:
        trainee.model.load_state_dict(start)
        trainee.model.zero_grad()
        found[habit.__name__] = habit(trainee), through_a_file(trainee.model.state_dict())
    return found


def assert_same(actual, expected):
    """`assert_close` takes no text."""
    if isinstance(expected, str | torch.Size):
        assert actual == expected
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
