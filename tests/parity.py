"""Compares compiled training with eager training on all replicas' microbatches."""

import contextlib
import copy

import torch
from threads import run_ranks
from torch.overrides import TorchFunctionMode

from optimus_fx import CompiledModel, Parallel
from optimus_fx.runtime.weights.standins import whole

MAX_NORM = 0.5
# A result may be off by this many times eager's own error, and this many epsilons of its scale.
ERROR_MULTIPLE, FLOOR_EPSILONS = 4, 64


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


def assert_step_matches(compiled, eager, batch, microbatches=None, **tolerances):
    """The compiled model takes the `microbatches` in place of the batch, if there are any."""
    untouched = copy.deepcopy(batch)
    loss, expected = compiled.step(microbatches or batch), eager(**copy.deepcopy(batch))
    expected.backward()
    torch.testing.assert_close(batch, untouched)
    torch.testing.assert_close(loss, expected.detach(), **tolerances)
    for own, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(own.grad, theirs.grad, **tolerances)


def results_of(model, batches, run=None):
    """Each batch's loss, the summed gradients and the buffers, by name. No gradient counts as 0."""
    results = {}
    for index, batch in enumerate(batches):
        loss = loss_of((model if run is None else run)(**batch))
        loss.backward()
        results[f"loss {index}"] = loss.detach()
    for name, parameter in model.named_parameters():
        results[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return results | dict(model.named_buffers())


def flat_gradients(model):
    """Those that exist, whole, of an eager or a compiled model."""
    return {
        name: whole(x.grad).flatten() for name, x in model.named_parameters() if x.grad is not None
    }


def eager_gradients_in(dtype, model, batches):
    """Those of the batches' mean loss, computed in `dtype` and returned in float32."""
    model = copy.deepcopy(model).to(dtype)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss = sum(loss_of(model(**batch)) for batch in batches) / len(batches)
    loss.backward()
    return {name: x.float() for name, x in flat_gradients(model).items()}


def widened(batch):
    def widen(item):
        return item.double() if torch.is_tensor(item) and item.is_floating_point() else item

    return {name: widen(item) for name, item in batch.items()}


class _Float64(TorchFunctionMode):
    """Hugging Face casts norms and losses to float32, which would round the reference too."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(item):
            return torch.float64 if item is torch.float32 else item

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@contextlib.contextmanager
def float64_copy(model):
    """Inside, the copy computes in float64 throughout."""
    model = copy.deepcopy(model).double()
    with _Float64():
        yield model


def float64_results_of(model, batches):
    batches = list(map(widened, batches))
    with float64_copy(model) as wide:
        return results_of(wide, batches)


def assert_as_accurate(actual, eager, exact):
    """Each tensor in `actual` is about as near to its float64 value in `exact` as `eager`'s is.

    The order of a sum follows the processor, so no fixed distance from eager holds on all of them.
    """
    assert actual.keys() == eager.keys() == exact.keys()
    scales = {
        name: own.abs().max().item() for name, own in exact.items() if own.is_floating_point()
    }
    for name, own in actual.items():
        assert (own.shape, own.dtype) == (eager[name].shape, eager[name].dtype), name
        if name not in scales:
            assert torch.equal(own, eager[name]), name
            continue
        error, eager_error = ((x - exact[name]).abs().max().item() for x in (own, eager[name]))
        floor = FLOOR_EPSILONS * scales[name]
        if scales[name] < eager_error:
            # Its terms cancel, as for the bias of attention's keys, so it has no scale of its own.
            floor = max(scales.values())
        allowed = ERROR_MULTIPLE * eager_error + floor * torch.finfo(own.dtype).eps
        assert error <= allowed, (
            f"{name} is {error:.1e} from float64, where eager is {eager_error:.1e} from it and "
            f"{allowed:.1e} is allowed."
        )


def on_ranks(model, plan, function, size=None, example=None, **options):
    """`function(compiled)` on each rank of an in-process world."""
    llm = plan.llm or Parallel()

    def run(world):
        return function(CompiledModel(copy.deepcopy(model), plan, world, example, **options))

    return run_ranks(size or llm.least_ranks, run)


def check_plan(model, plan, steps, weight=label_count, optimize=sgd):
    """Returns each rank's compiled model."""
    expected = train_eager(copy.deepcopy(model), steps, weight, optimize)
    results = on_ranks(model, plan, lambda c: (c, train_compiled(c, steps, optimize)))
    for rank, (_, actual) in enumerate(results):
        assert_same_training(actual, expected, rank)
    return [compiled for compiled, _ in results]
