"""The cases that `test_torchrun.py` runs: one launch serves all those of its world size."""

import copy
import functools
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import habits
import pytest
import torch
import torch.distributed as dist
from faults import BeforeProducts
from mixtures import mixtral
from models import Plain, concatenated, llava, microbatch, plain_microbatch, steps_of, with_lora
from parity import assert_same_training, sgd, train_compiled, train_eager

import optimus_fx
from benchmarks.harness.peak_memory import peak_bytes
from optimus_fx import BatchError, CaptureError, Parallel, Plan, PlanError, RankError
from optimus_fx.runtime import balance
from optimus_fx.runtime.ranks import exchanges
from optimus_fx.runtime.ranks import world as transport
from optimus_fx.runtime.ranks.launch import join
from optimus_fx.runtime.ranks.world import World

RANK = int(os.environ.get("RANK", 0))


def matches_eager(plan, build=llava, make=microbatch, microbatches=4):
    steps = steps_of(make, microbatches, steps=3)
    compiled = optimus_fx.compile(build(), plan)
    as_one_batch = [[concatenated(step)] for step in steps]
    # At the usual rate, three steps amplify eager's own rounding past the tolerance.
    gently = functools.partial(sgd, lr=0.2)
    expected = train_eager(build(), as_one_batch, optimize=gently)
    assert_same_training(train_compiled(compiled, steps, gently), expected, RANK)


def plain_matches_eager(plan):
    matches_eager(plan, Plain, plain_microbatch)


def tied_llava():
    return llava(tie_word_embeddings=True)


def lora_llava():
    return with_lora(llava(layers=2))


def trains_with_no_encoder():
    plan = Plan(llm=Parallel(pp=2))
    matches_eager(plan, lambda: Plain(()), lambda seed: plain_microbatch(seed, senses=()))


def trains_two_encoders_with_one_frozen():
    def build():
        model = Plain(("sight", "sound"))
        model.senses["sound"].requires_grad_(False)
        return model

    encoder = {"senses.sight": Parallel(pp=2), "senses.sound": Parallel(tp=2)}
    plan = Plan(llm=Parallel(pp=2, tp=2), encoder=encoder, schedule="zero-bubble")
    matches_eager(plan, build, lambda seed: plain_microbatch(seed, ("sight", "sound")), 7)


def trades_microbatches():
    """The first replica is given both long ones."""
    steps = [[plain_microbatch(n, length=n) for n in (400, 8, 390, 9)]]
    compiled = optimus_fx.compile(Plain(), Plan())
    with mock.patch.object(balance, "_MOVE_SECONDS", 0.0):
        assert_same_training(train_compiled(compiled, steps), train_eager(Plain(), steps), RANK)
    assert (
        sum(any(700 < n < 900 for n in x.sizes) for x in compiled.explanation._step.microbatches)
        == 1
    )


def takes_rank_zeros_weights():
    model, steps = Plain(), steps_of(plain_microbatch)
    torch.nn.init.constant_(model.head.bias, RANK)
    expected = Plain()
    for own in (model, expected):
        own.register_buffer("repeated", torch.ones(1, dtype=torch.int16).expand(3))
    torch.nn.init.constant_(expected.head.bias, 0)
    actual = train_compiled(optimus_fx.compile(model), steps)
    assert_same_training(actual, train_eager(expected, steps), RANK)


def trains_on_varied_lengths_with_a_cached_encoder():
    model = Plain()
    model.senses["sight"][:2].requires_grad_(False)
    steps = [[plain_microbatch(n % 3, length=n), plain_microbatch(1)] for n in range(4, 64, 5)]
    expected = train_eager(copy.deepcopy(model), steps)
    compiled = optimus_fx.compile(model, Plan(llm=Parallel(pp=2, tp=2), encoder_cache=1 << 20))
    assert_same_training(train_compiled(compiled, steps), expected, RANK)
    # The shortest have a record of their own, since more of their tokens are unlabelled.
    assert compiled.table(view="traces").count("the record") <= 3


def resumes_under_another_plan():
    path, batches = Path(sys.argv[1]) / "checkpoint", steps_of(plain_microbatch, 2)
    losses = []
    for llm in (Parallel(cp=2, fsdp=True), Parallel(pp=2)):
        compiled = optimus_fx.compile(Plain(), Plan(llm=llm))
        optimizer = torch.optim.AdamW(compiled.parameters(), lr=1e-2)
        if llm.pp > 1:
            assert compiled.load(path, optimizer) == {"step": 1}
        for index in range(llm.pp > 1, 3):
            loss = compiled.step(batches[index % 2])
            optimizer.step()
            optimizer.zero_grad()
            if index == 0:
                compiled.save(path, optimizer, {"step": 1}, background=True)
        compiled.wait_for_save()
        losses.append(loss)
    torch.testing.assert_close(*losses)


def holds_only_a_window_of_80_microbatches():
    """The encoder's activations are most of this model's memory. Two microbatches are in flight
    and two run ahead; how many of the four one rank takes depends on measured times."""

    def peak(fill, count):
        plan = Plan(llm=Parallel(pp=2), encoder=Parallel(), fill=fill, schedule="1f1b")
        compiled = optimus_fx.compile(Summarising(), plan)
        batch = [{**plain_microbatch(0), "sight": torch.ones(2, 256, 6)}] * count
        optimizer = torch.optim.Adam(compiled.parameters())
        compiled.step(batch)
        optimizer.step()
        measured = peak_bytes(compiled, optimizer, batch)
        assert compiled.explanation.peak_memory_bytes == pytest.approx(measured, rel=0.15)
        return measured

    assert peak("full", 80) < 4 * peak("full", 1)
    assert peak("coarse", 80) > 5 * peak("coarse", 8)


class Summarising(Plain):
    def logits(self, text, media):
        x = self.words(text) + self.senses["sight"](media["sight"]).mean(1, keepdim=True)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def refuses_on_every_rank():
    def refused(kind, text, plan, batch, model=None):
        start = time.perf_counter()
        with pytest.raises(kind, match=text):
            optimus_fx.compile(model or Plain(), plan).step([batch])
        assert time.perf_counter() - start < 60  # a hang would last until gloo's 30 minutes

    batch, pipeline = plain_microbatch(0), Plan(llm=Parallel(pp=2))
    refused(PlanError, "world size is 2", Plan(llm=Parallel(pp=4)), batch)
    refused(PlanError, "Plan.fill is full on rank 0", Plan(fill=["full", "none"][RANK]), batch)
    refused(BatchError, "differ in text", pipeline, plain_microbatch(RANK))
    refused(CaptureError, "senses.sight.0", Plan(), {**batch, "sight": torch.ones(2, 3, 6 + RANK)})
    refused(PlanError, "runs 1 layers", pipeline, microbatch(0), llava(layers=1))
    odd_heads = llava(layers=1, hidden_size=24, num_attention_heads=3, num_key_value_heads=3)
    refused(PlanError, r"tp in \[1, 3\]", Plan(llm=Parallel(tp=2)), microbatch(0), odd_heads)
    unlabelled = {key: item for key, item in microbatch(0).items() if key != "labels"}
    refused(CaptureError, "no loss", pipeline, unlabelled, llava(layers=2))


def ends_a_failed_step_quickly_on_every_rank():
    def fail_or_dawdle():
        if RANK == 3:
            raise torch.OutOfMemoryError("made up")
        time.sleep(0.1)

    steps = steps_of(plain_microbatch, 4)
    compiled = optimus_fx.compile(Plain(), Plan(llm=Parallel(dp=2, tp=2), sequence_parallel=True))
    compiled.step(long := steps[0] * 8)
    compiled._engine.model.zero_grad()
    start = time.perf_counter()
    with pytest.raises(RuntimeError, match="made up"), BeforeProducts(fail_or_dawdle):
        compiled.step(long)
    assert time.perf_counter() - start < 60  # the other replica's whole step takes minutes
    assert_same_training(train_compiled(compiled, steps), train_eager(Plain(), steps), RANK)


def names_a_slow_rank_and_a_slow_link():
    def stragglers():
        compiled.step(batch, profile=True)
        return [straggler.ranks for straggler in compiled.profile.stragglers]

    def slow_send(world, tensor, to, channel):
        time.sleep(tensor.nbytes / 4e6 * ({RANK, to} == {2, 3}))
        return send(world, tensor, to, channel)

    batch, send = steps_of(plain_microbatch, 2)[0], World.send
    compiled = optimus_fx.compile(Plain(), Plan(llm=Parallel(dp=2, pp=2)), example=batch)
    with (
        BeforeProducts(lambda: time.sleep(0.03 * (RANK == 1))),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(World, "send", slow_send)
        found = stragglers()
    assert found[0] == (1,) and next(ranks for ranks in found if len(ranks) == 2) == (2, 3)
    assert "The link between ranks 2 and 3" in repr(compiled.profile)


def keeps_users_habits():
    model = Plain()
    compiled = optimus_fx.compile(model, Plan(llm=Parallel(tp=2)), example=habits.BATCH)
    actual = habits.results_of(habits.HABITS, habits.Trainee(model, compiled))
    for name, expected in habits.results_of(habits.HABITS, habits.Trainee(Plain())).items():
        habits.assert_same(actual[name], expected)
    with pytest.raises(PlanError, match="already summed"):
        dist.all_reduce(model.head.weight.grad)


def names_a_barrier_that_the_others_wait_in():
    compiled, steps = optimus_fx.compile(Plain()), [[plain_microbatch(0)], [plain_microbatch(1)]]
    message = r"rank 0 called save, and rank 1 called torch\.distributed\.barrier at .*_cases\.py"
    if RANK == 0:
        with pytest.raises(RankError, match=message):
            compiled.save(Path(sys.argv[1]) / "alone")
    dist.barrier()
    assert_same_training(train_compiled(compiled, steps), train_eager(Plain(), steps), RANK)


def names_a_late_rank():
    compiled = optimus_fx.compile(Plain(), example=(batch := plain_microbatch(0)))
    compiled.step(batch)
    time.sleep(3 * RANK)
    compiled.step(batch, profile=True)
    assert any(own.ranks == (1,) and "s late" in own.reason for own in compiled.profile.stragglers)


def pools_a_masked_mean_and_takes_an_empty_list():
    def loss(logits, labels):
        mask = (labels >= 0)[..., None]
        return (logits.square() * mask).sum() / mask.sum() + logits.abs().sum() / len(logits) / 100

    model, parts = Plain(), steps_of(plain_microbatch)[0]
    model.loss = loss
    steps = [parts, parts[:1]]
    expected = train_eager(copy.deepcopy(model), [[concatenated(step)] for step in steps])
    assert_same_training(train_compiled(optimus_fx.compile(model), steps), expected, RANK)


def until_the_others_have_reported(ranks):
    while len(list(Path(sys.argv[1]).glob("timeout on rank *"))) < ranks:
        time.sleep(0.1)


def reports_where_each_rank_waits():
    """It breaks the process groups, so it comes last."""
    compiled = optimus_fx.compile(Plain(), Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel()))
    compiled.step(batch := [plain_microbatch(0)])
    compiled._timeout = 5
    hang = BeforeProducts(lambda: RANK == 3 and until_the_others_have_reported(3))
    with pytest.raises(RankError) as caught, hang:
        compiled.step(batch)
    if RANK != 3:
        assert re.search(r"in wait_\w+_(llm|sight)_[FB]0_\d+, for rank", str(caught.value))
    if RANK == 2:
        assert f"Rank 3: busy in step at {__file__}" in str(caught.value)


def reports_a_call_that_the_others_never_make():
    """It breaks the process groups, so it comes last."""
    compiled = optimus_fx.compile(Plain())
    compiled._timeout = 3
    if RANK:
        until_the_others_have_reported(1)
        return
    message = "called save, which is collective, and rank 1 did not.*not in a call, at .*_cases.py"
    with pytest.raises(RankError, match=message):
        compiled.save(Path(sys.argv[1]) / "alone")


def makes_the_calls_that_nccl_needs():
    """gloo stands in. No collective takes a list, and the channels run none."""
    world, groups = join(), set()
    scatter = getattr(dist, transport._REDUCE_SCATTER)

    def noting(*args, group, **options):
        groups.add(group)
        return scatter(*args, group=group, **options)

    with (
        mock.patch.multiple(world, is_nccl=True, _groups=dict(world._groups)),
        mock.patch.multiple(dist, all_gather=None, reduce_scatter=None, all_to_all_single=None),
        mock.patch.object(dist, transport._REDUCE_SCATTER, noting),
        mock.patch.object(transport, "_WARM_UP_BYTES", (1024,)),
    ):
        world._groups.pop(("tensor", world.everyone), None)
        world.connect_groups("tensor", [world.everyone])
        assert groups == {world._groups["tensor", world.everyone]}
        matches_eager(Plan(llm=Parallel(tp=2), sequence_parallel=True))
        assert {key[0] for key, x in world._groups.items() if x in groups} == {"tensor", "data"}


CASES = {
    2: {
        "pipeline": lambda: matches_eager(Plan(llm=Parallel(pp=2)), tied_llava),
        "tensor": lambda: matches_eager(Plan(llm=Parallel(tp=2), fill="fine")),
        "interleaved": lambda: matches_eager(
            Plan(llm=Parallel(pp=2), schedule="interleaved", chunks=2, fill="fine"), microbatches=5
        ),
        "zero-bubble": lambda: matches_eager(
            Plan(llm=Parallel(pp=2), schedule="zero-bubble", recompute="full"), microbatches=6
        ),
        "bounded memory": holds_only_a_window_of_80_microbatches,
        "data": lambda: matches_eager(Plan()),
        "triton": lambda: plain_matches_eager(Plan(llm=Parallel(pp=2), kernels="triton")),
        "as on NCCL": makes_the_calls_that_nccl_needs,
        "trade": trades_microbatches,
        "experts": lambda: matches_eager(Plan(llm=Parallel(ep=2)), mixtral, microbatches=5),
        "sharded weights": lambda: matches_eager(Plan(llm=Parallel(fsdp=True)), microbatches=5),
        "divided sequences": lambda: matches_eager(Plan(llm=Parallel(cp=2)), lora_llava),
        "no encoder": trains_with_no_encoder,
        "broadcast": takes_rank_zeros_weights,
        "resume": resumes_under_another_plan,
        "habits": keeps_users_habits,
        "barrier": names_a_barrier_that_the_others_wait_in,
        "late rank": names_a_late_rank,
        "pooling": pools_a_masked_mean_and_takes_an_empty_list,
        "refusals": refuses_on_every_rank,
        "timeout": reports_a_call_that_the_others_never_make,
    },
    4: {
        "pipeline and tensor": lambda: matches_eager(
            Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel(dp=4), sequence_parallel=True)
        ),
        "data and pipeline": lambda: matches_eager(
            Plan(llm=Parallel(dp=2, pp=2), fill="coarse"), tied_llava, microbatches=5
        ),
        "experts and pipeline": lambda: matches_eager(
            Plan(llm=Parallel(pp=2, ep=2), chunks=1), mixtral, microbatches=5
        ),
        "sharded in pairs": lambda: matches_eager(Plan(llm=Parallel(fsdp=2)), lora_llava),
        "sharded experts, divided sequences": lambda: matches_eager(
            Plan(llm=Parallel(ep=2, cp=2, fsdp=True)), mixtral, microbatches=3
        ),
        "varied lengths": trains_on_varied_lengths_with_a_cached_encoder,
        "two encoders, one frozen": trains_two_encoders_with_one_frozen,
        "data and tensor": lambda: plain_matches_eager(
            Plan(llm=Parallel(dp=2, tp=2), encoder=Parallel(tp=2), fill="none")
        ),
        "failure": ends_a_failed_step_quickly_on_every_rank,
        "stragglers": names_a_slow_rank_and_a_slow_link,
        "timeout": reports_where_each_rank_waits,
    },
    8: {
        "the paper's layout": lambda: matches_eager(
            Plan(llm=Parallel(1, 4, 2), encoder=Parallel(2, 2, 2), fill="fine"), microbatches=8
        ),
        "sharded and divided": lambda: plain_matches_eager(
            Plan(llm=Parallel(pp=2, tp=2, cp=2, fsdp=True), encoder=Parallel(fsdp=True))
        ),
        "all three in chunks": lambda: matches_eager(
            Plan(llm=Parallel(2, 2, 2), chunks=2), microbatches=8
        ),
    },
}

if __name__ == "__main__":
    if os.environ["WORLD_SIZE"] == "8":  # so that the hosts form a grid, as in a large world
        exchanges._LONGEST_AXIS = 4
    for name, case in CASES[int(os.environ["WORLD_SIZE"])].items():
        if sys.argv[2:] and name not in sys.argv[2:]:
            continue
        case()
        (Path(sys.argv[1]) / f"{name} on rank {RANK}").touch()
