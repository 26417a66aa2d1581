"""Optimizers that need whole matrices: exact, and each update computed once."""

import collections
import functools

import pytest
import torch
import transformers
from models import Plain, plain_microbatch, steps_of
from parity import assert_same_training, on_ranks, train_compiled, train_eager

from optimus_fx import Parallel, Plan
from optimus_fx.runtime.weights import elementwise, matrices

STEPS = steps_of(plain_microbatch, microbatches=2, steps=3)


class Normalised(torch.optim.Optimizer):
    """Its step size follows the whole model's gradient, so no matrix can be updated alone."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        weights = [weight for group in self.param_groups for weight in group["params"]]
        norm = sum(weight.grad.norm() for weight in weights)
        for weight in weights:
            weight -= 0.1 * weight.grad / norm


def matrices_of(parameters):
    return [parameter for parameter in parameters if parameter.dim() == 2]


OPTIMIZERS = {
    "Adafactor": lambda x: torch.optim.Adafactor(x, lr=0.05, eps=(1e-4, 1e-3)),
    "transformers' Adafactor": lambda x: transformers.Adafactor(x, beta1=0.9, eps=(1e-6, 1e-3)),
}


@pytest.mark.parametrize("llm", [Parallel(dp=3), Parallel(pp=2, tp=2)], ids=["DP", "PP and TP"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_eager_through_a_checkpoint(name, llm, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "_ROUND_ELEMENTS", 2000)
    optimize = OPTIMIZERS[name]
    history, weights = train_eager(Plain(), STEPS, optimize=optimize)

    def first(compiled):
        optimizer = optimize(compiled.parameters())
        train_compiled(compiled, STEPS[:2], lambda _: optimizer)
        compiled.save(tmp_path, optimizer)

    def rest(compiled):
        compiled.load(tmp_path, optimizer := optimize(compiled.parameters()))
        return train_compiled(compiled, STEPS[2:], lambda _: optimizer)

    on_ranks(Plain(), Plan(llm=llm), first)
    assert_same_training(on_ranks(Plain(), Plan(), rest, 2)[0], (history[2:], weights))


@pytest.mark.parametrize("llm", [Parallel(dp=2), Parallel(pp=2), Parallel(tp=2)], ids=str)
def test_muon_is_eagers_bit_for_bit_and_updates_each_matrix_once(llm, monkeypatch):
    """It rounds to bfloat16, so it is compared on the same gradients."""
    muon, updated = functools.partial(torch.optim.Muon, lr=0.05), collections.Counter()
    orthogonalise = torch.optim._muon._zeropower_via_newtonschulz

    def counted(matrix, *args):
        updated[matrix.shape] += 1
        return orthogonalise(matrix, *args)

    def run(compiled):
        optimizer, gradients = muon(matrices_of(compiled.parameters())), []
        for batches in STEPS:
            compiled.step(batches[compiled.dp_rank :: compiled.dp_size])
            gradients.append([x.grad.tolist() for x in matrices_of(compiled.parameters())])
            optimizer.step()
            optimizer.zero_grad()
        return gradients, compiled.full_state_dict()

    monkeypatch.setattr(torch.optim._muon, "_zeropower_via_newtonschulz", counted)
    gradients, weights = on_ranks(Plain(), Plan(llm=llm), run)[0]
    del updated[elementwise._SIZES]
    eager = Plain()
    optimizer = muon(own := matrices_of(eager.parameters()))
    assert updated.total() == len(STEPS) * len(own)
    for of_step in gradients:
        for weight, gradient in zip(own, of_step, strict=True):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
    torch.testing.assert_close(weights, dict(eager.state_dict()), rtol=0, atol=0)


def test_an_optimizer_that_looks_across_matrices_is_not_divided():
    weights = [torch.nn.Parameter(torch.ones(2, 2))]
    assert not elementwise.is_matrixwise(Normalised(weights), torch.device("cpu"))
    assert elementwise.is_matrixwise(torch.optim.Muon(weights), torch.device("cpu"))
