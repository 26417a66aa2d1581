"""Compares compiled training with eager training on all replicas' microbatches."""

import copy

import torch
from threads import run_ranks

from optimus_fx import CompiledModel, Parallel

MAX_NORM = 0.5


def label_count(microbatch):
    return int((microbatch["labels"][:, 1:] != -100).sum())


def loss_of(output):
    return output if torch.is_tensor(output) else output["loss"]


def eager_step(model, microbatches, weight=label_count):
    total = sum(map(weight, microbatches))
    losses = [loss_of(model(**m)) * weight(m) / total for m in microbatches if weight(m)]
    sum(losses).backward()
    return sum(losses).detach()


def sgd(parameters, lr=0.5):
    """Weight decay moves a parameter whose gradient is zero, but not one that has none."""
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-3)


def train_eager(model, steps, weight=label_count, optimize=sgd):
    optimizer, history = optimize(model.parameters()), []
    for microbatches in steps:
        loss = eager_step(model, microbatches, weight)
        history.append((loss, torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)))
        optimizer.step()
        optimizer.zero_grad()
    return history, model.state_dict()


def train_compiled(compiled, steps, optimize=sgd):
    optimizer, history = optimize(compiled.parameters()), []
    for microbatches in steps:
        loss = compiled.step(microbatches[compiled.dp_rank :: compiled.dp_size])
        history.append((loss, compiled.clip_grad_norm_(MAX_NORM)))
        optimizer.step()
        optimizer.zero_grad()
    return history, compiled.full_state_dict()


def assert_same_training(actual, expected, rank=0):
    """Losses and norms on every rank; every parameter and buffer on rank 0."""
    torch.testing.assert_close(actual[0], expected[0], rtol=2e-5, atol=0)
    if rank == 0:
        assert list(actual[1]) == list(expected[1])
        torch.testing.assert_close(actual[1], dict(expected[1]), rtol=1e-4, atol=2e-6)


def assert_step_matches(compiled, eager, batch, **tolerances):
    untouched = copy.deepcopy(batch)
    loss, expected = compiled.step(batch), eager(**copy.deepcopy(batch))
    expected.backward()
    torch.testing.assert_close(batch, untouched)
    torch.testing.assert_close(loss, expected.detach(), **tolerances)
    for own, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(own.grad, theirs.grad, **tolerances)


def on_ranks(model, plan, function, size=None, example=None, **options):
    """`function(compiled)` on each rank of an in-process world."""
    llm = plan.llm or Parallel()

    def run(world):
        return function(CompiledModel(copy.deepcopy(model), plan, world, example, **options))

    return run_ranks(size or (llm.dp or 1) * llm.pp * llm.tp, run)


def check_plan(model, plan, steps, weight=label_count, optimize=sgd):
    """Returns each rank's compiled model."""
    expected = train_eager(copy.deepcopy(model), steps, weight, optimize)
    results = on_ranks(model, plan, lambda c: (c, train_compiled(c, steps, optimize)))
    for rank, (_, actual) in enumerate(results):
        assert_same_training(actual, expected, rank)
    return [compiled for compiled, _ in results]
