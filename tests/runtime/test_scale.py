"""What a steady step sends among hosts, and what each rank holds and uploads."""

import math
from collections import Counter

import pytest
import torch
from models import llava, microbatch
from parity import assert_same_training, train_compiled, train_eager
from threads import ThreadWorld, run_ranks

from optimus_fx import BatchError, CompiledModel, Parallel, Plan
from optimus_fx.runtime import memory
from optimus_fx.runtime.ranks.exchanges import grid_of_groups
from optimus_fx.runtime.timing.learning import Learner
from optimus_fx.runtime.uploads import Uploader


def small():
    return llava(layers=2, vision_layers=2)


@pytest.mark.parametrize("size", [1, 2, 7, 12, 64, 88, 512, 3072])
def test_a_sum_along_each_axis_reaches_every_rank_once(size):
    held = [[rank] for rank in range(size)]
    for groups in grid_of_groups(size):
        joined = {ranks: [x for rank in ranks for x in held[rank]] for ranks in groups}
        held = {rank: joined[ranks] for ranks in groups for rank in ranks}
    assert all(held[rank] == list(range(size)) for rank in range(size))
    assert sum(len(groups[0]) - 1 for groups in grid_of_groups(size)) <= 8 * math.log2(size)


@pytest.mark.parametrize(("llm", "polls"), [(Parallel(), 3), (Parallel(pp=2), 4)])
def test_a_steady_clipped_step_gathers_no_object_over_the_world(llm, polls, monkeypatch):
    """Replicas have other seeds, counts of labels and numbers of microbatches."""
    sent = Counter()

    def counting(name):
        method = getattr(ThreadWorld, name)

        def counted(world, item, *ranks):
            sent[name] += world.rank == 0 and ranks in ((), (world.everyone,))
            return method(world, item, *ranks)

        monkeypatch.setattr(ThreadWorld, name, counted)

    counting("_sum_on_host")
    counting("_gather_objects")
    monkeypatch.setattr(Learner, "is_due", lambda *_: False)
    steps = [[microbatch(10 * step + index) for index in range(5)] for step in range(4)]
    for step in steps:
        for index, batch in enumerate(step):
            batch["labels"][:, -1 - index :] = -100

    def train(world):
        compiled = CompiledModel(small(), Plan(llm=llm), world, None)
        trained = train_compiled(compiled, steps)
        compiled.step(steps[0][compiled.dp_rank :: compiled.dp_size])  # it recurs, so is searched
        before = sent.copy()
        compiled.step(steps[0][compiled.dp_rank :: compiled.dp_size])
        compiled.clip_grad_norm_(1.0)
        return trained, sent - before

    trained, traffic = run_ranks(4, train)[0]
    assert_same_training(trained, train_eager(small(), steps))
    assert traffic == {"_sum_on_host": polls}


def test_batches_that_are_swapped_within_replicas_are_still_refused():
    def train(world):
        compiled = CompiledModel(small(), Plan(llm=Parallel(pp=2)), world, None)
        compiled.step(microbatch(0))
        with pytest.raises(BatchError, match="Ranks 0 and 1 are in one LLM replica"):
            compiled.step(microbatch([0, 1, 1, 0][world.rank]))

    run_ranks(4, train)


def test_pixels_go_only_to_the_rank_that_encodes_them(monkeypatch):
    start, uploaded = Uploader.start, []

    def noting(uploader, tensors):
        uploaded.extend(tensor for tensor in tensors.values() if tensor.dim() == 4)
        return start(uploader, tensors)

    monkeypatch.setattr(Uploader, "start", noting)
    plan, batch = Plan(llm=Parallel(pp=2), encoder=Parallel()), list(map(microbatch, range(4)))
    run_ranks(2, lambda world: CompiledModel(small(), plan, world, None).step(batch))
    for pixels in (own["pixel_values"] for own in batch):
        assert sum(torch.equal(tensor, pixels) for tensor in uploaded) == 1


def test_whole_weights_stay_equal_on_tp_ranks_whose_gradients_differ():
    """The noise stands for kernels that are not deterministic."""

    def train(world):
        plan = Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2))
        compiled = CompiledModel(small(), plan, world, None)
        store, optimizer = compiled._engine.store, torch.optim.AdamW(compiled.parameters())
        zero = store.zero_total
        store.zero_total = lambda *bucket: zero(*bucket) + 1e-3 * world.rank
        for seed in range(3):
            compiled.step(microbatch(seed))
            optimizer.step()
        compiled.evaluate(microbatch(0))
        placements = compiled._engine.layout.parameters
        return {name: x for name, x in store.weights.items() if placements[name].shard is None}

    first, second = run_ranks(2, train)
    assert len(first) > 10
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_usable_memory_leaves_out_what_others_hold(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (50 << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20 << 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10 << 30)
    device = torch.device("cuda")
    foreign = memory.foreign_bytes(torch.nn.Linear(2, 2), device)
    assert memory.usable_memory(device, foreign) == 57 << 30


def test_a_step_is_scheduled_within_the_memory_that_is_free():
    def peak(limit):
        def train(world):
            compiled = CompiledModel(small(), Plan(llm=Parallel(tp=2)), world, None)
            compiled._engine.compiler.use_memory(limit)
            compiled.step(list(map(microbatch, range(6))))
            return compiled.explanation.peak_memory_bytes

        return run_ranks(2, train)[0]

    assert peak(1) < peak(1 << 40)
