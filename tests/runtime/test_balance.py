"""Replicas trade microbatches where that pays, and the result does not depend on it."""

import random

import pytest
import torch
from models import Plain, plain_microbatch
from parity import assert_same_training, on_ranks, train_compiled

from optimus_fx import Parallel, Plan
from optimus_fx.runtime import balance
from optimus_fx.runtime.balance import Load, deal


@pytest.mark.parametrize("seed", range(20))
def test_a_deal_never_delays_the_step_and_leaves_no_replica_empty(seed):
    rng = random.Random(seed)
    counts = [rng.randint(1, 6) for _ in range(rng.randint(1, 8))]
    loads = [[Load(rng.uniform(0.1, 2), 0.01) for _ in range(count)] for count in counts]
    totals = [0.0] * len(loads)
    for own, owners in zip(loads, deal(loads), strict=True):
        for load, owner in zip(own, owners, strict=True):
            totals[owner] += load.seconds
    assert all(totals) and max(totals) <= max(sum(x.seconds for x in own) for own in loads)


def test_microbatches_move_only_if_that_saves_more_than_it_costs():
    def loads(price):
        return [[Load(seconds, price) for seconds in own] for own in ((3, 4), (1, 2))]

    assert deal(loads(0.1)) == [[1, 0], [0, 1]]
    assert deal(loads(2.5)) == [[0, 0], [1, 1]]
    assert deal([[Load(1, 0.1)] * 3, [Load(1, 0.1)]]) == [[1, 0, 0], [1]]


class Noisy(Plain):
    """It draws on the host, and its layers have dropout."""

    def forward(self, text, labels, sight):
        return super().forward(text, labels, sight=sight + torch.rand(sight.shape))


@pytest.mark.parametrize("llm", [Parallel(dp=2), Parallel(dp=2, pp=2)])
def test_training_with_dropout_is_the_same_wherever_a_microbatch_runs(llm, monkeypatch):
    """The first replica has the long microbatches, and each rank has a seed of its own."""
    steps = [
        [plain_microbatch(i, length=[400, 8][i % 2] + i + s) for i in range(5)] for s in (0, 9)
    ]

    def train(compiled):
        torch.manual_seed(compiled._engine.world.rank)
        result = train_compiled(compiled, steps)
        microbatches = compiled.explanation._step.microbatches
        return result, sum(any(400 < size < 420 for size in x.sizes) for x in microbatches)

    model, plan = Noisy(dropout=0.3), Plan(llm=llm, encoder=Parallel(), chunks=1)
    results = []
    for seconds in (1e3, 0.0):
        monkeypatch.setattr(balance, "_MOVE_SECONDS", seconds)
        results.append(on_ranks(model, plan, train))
    for rank, ((at_home, _), (moved, _)) in enumerate(zip(*results, strict=True)):
        assert_same_training(moved, at_home, rank)
    assert [[long for _, long in ranks[:: llm.pp]] for ranks in results] == [[3, 0], [2, 1]]
