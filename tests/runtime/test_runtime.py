"""The public interface around a step: batches, gradients and optimizers."""

import copy

import pytest
import torch
from models import Block, Plain, concatenated, llava, microbatch, plain_microbatch, steps_of
from parity import (
    adamw,
    assert_same_training,
    check_plan,
    eager_step,
    on_ranks,
    train_compiled,
    train_eager,
)
from torch import nn

import optimus_fx
from optimus_fx import (
    BatchError,
    CaptureError,
    Parallel,
    Plan,
    RankError,
)
from optimus_fx.capture.batch import split
from optimus_fx.runtime.records import Mode

STEPS = steps_of(plain_microbatch, 4)


def test_optimizer_state_is_sharded_over_replicas():
    def state_size(compiled):
        optimizer = adamw(compiled.parameters())
        compiled.step(STEPS[0][compiled.dp_rank])
        optimizer.step()
        return sum(state["exp_avg"].cell.piece.numel() for state in optimizer.state.values())

    sizes = on_ranks(Plain(), Plan(), state_size, size=4)
    assert sum(sizes) == sum(parameter.numel() for parameter in Plain().parameters())
    assert max(sizes) < 0.35 * sum(sizes)


@pytest.mark.parametrize(
    "optimize",
    [
        adamw,
        lambda parameters: torch.optim.AdamW(parameters, eps=1e-3, fused=True),
        lambda parameters: torch.optim.Adagrad(parameters, eps=1e-3),  # has state from the start
    ],
)
def test_an_optimizer_built_before_the_first_step_matches_eager(optimize):
    check_plan(Plain(), Plan(llm=Parallel(dp=2, tp=2)), STEPS, optimize=optimize)


@pytest.mark.parametrize("llm", [Parallel(dp=3), Parallel(dp=2, pp=2)])
def test_a_replica_with_no_data_passes_an_empty_list(llm):
    check_plan(Plain(), Plan(llm=llm), [STEPS[0][:1], STEPS[1], STEPS[0][:1]])


def test_steps_add_up_and_evaluate_leaves_no_trace():
    eager = Plain()
    for step in STEPS:
        eager_step(eager, step)
    norm = nn.utils.clip_grad_norm_(eager.parameters(), 1.0)

    def run(compiled):
        loss = compiled.evaluate(STEPS[0])
        assert all(parameter.grad is None for parameter in compiled.parameters())
        torch.testing.assert_close(compiled.step(STEPS[0]), loss)
        compiled.evaluate(STEPS[0])
        compiled.step(STEPS[1])
        torch.testing.assert_close(compiled.clip_grad_norm_(1.0), norm)

    on_ranks(Plain(), Plan(llm=Parallel(pp=2, tp=2)), run)


def test_a_frozen_encoder_has_no_backward_and_can_be_unfrozen():
    def train(model, trainer):
        model.senses.requires_grad_(False)
        trainer(STEPS[:1])
        frozen = trainer(STEPS[1:])
        model.senses.requires_grad_(True)
        return frozen, trainer(STEPS)

    def run(compiled):
        tables = []

        def trainer(steps):
            trained = train_compiled(compiled, steps)
            tables.append(compiled.table(part="encoder"))
            return trained

        outcome = train(compiled._engine.model, trainer)
        assert " B " not in tables[0] and " B " in tables[-1]
        return outcome

    eager = Plain()
    expected = train(eager, lambda steps: copy.deepcopy(train_eager(eager, steps)))
    actual = on_ranks(Plain(), Plan(llm=Parallel(dp=2, pp=2)), run)[0]
    for own, theirs in zip(actual, expected, strict=True):
        assert_same_training(own, theirs)


def test_microbatches_may_differ_in_shape_padding_and_images():
    text = microbatch(0, images=False)
    steps = [[text, text], [microbatch(1), text, microbatch(2, length=12, padded=True)], [text] * 2]
    check_plan(llava(), Plan(llm=Parallel(dp=2, pp=2)), steps)


def train_with_dropout(plan, seed=1, inside_mlp=0.3):
    model = Plain(dropout=0.3)
    for block in (module for module in model.modules() if isinstance(module, Block)):
        block.mlp[2].p = inside_mlp
    torch.manual_seed(seed)
    return on_ranks(model, plan, lambda compiled: train_compiled(compiled, STEPS))[0]


def test_dropout_depends_on_the_seed_and_not_on_the_pipeline():
    alone = train_with_dropout(Plan())
    assert_same_training(train_with_dropout(Plan(llm=Parallel(pp=2), fill="none")), alone)
    assert train_with_dropout(Plan(), seed=2)[0][0] != alone[0][0]


def test_tensor_parallel_ranks_drop_the_same_elements_of_a_replicated_tensor():
    plan = Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel(tp=2))
    assert_same_training(*(train_with_dropout(own, inside_mlp=0.0) for own in (plan, Plan())))


def test_dropout_on_shards_does_not_depend_on_fill():
    plans = (Plan(llm=Parallel(tp=2), encoder=Parallel(tp=2), fill=f) for f in ("none", "full"))
    assert_same_training(*map(train_with_dropout, plans))


def test_dropout_masks_differ_between_steps_and_microbatches_but_not_in_evaluate():
    compiled, batch = optimus_fx.compile(model := Plain(dropout=0.3)), plain_microbatch(0)
    generator_state = torch.get_rng_state()
    losses = [compiled.step(batch), compiled.step(batch)]
    assert torch.equal(torch.get_rng_state(), generator_state)
    twice = optimus_fx.compile(Plain(dropout=0.3)).step([batch, batch])
    assert len({loss.item() for loss in (*losses, twice)}) == 3
    torch.testing.assert_close(compiled.evaluate(batch), Plain(dropout=0.3).eval()(**batch))
    assert model.training


def test_a_dry_run_changes_nothing():
    def run(compiled):
        engine = compiled._engine
        own = STEPS[0][compiled.dp_rank :: 2]
        engine.dry_run(engine.prepare(lambda: split(own, 1), Mode(backward=True)))
        return train_compiled(compiled, STEPS)

    actual = on_ranks(Plain(), Plan(llm=Parallel(2, 2, 2)), run)[0]
    assert_same_training(actual, train_eager(Plain(), STEPS))


def test_a_dict_is_cut_by_sample():
    batch = {"x": torch.arange(5), "names": list("abcde"), "flag": True, "scale": torch.ones(())}
    pieces = [piece.arguments({}) for piece in split(batch, 3)]
    assert [piece["x"].tolist() for piece in pieces] == [[0, 1], [2, 3], [4]]
    assert [piece["names"] for piece in pieces] == [["a", "b"], ["c", "d"], ["e"]]
    assert all(piece["flag"] and piece["scale"] == 1 for piece in pieces)
    assert len(split(batch, 8)) == 5


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([], "empty list"),
        ({}, "empty dict"),
        (torch.ones(2), "must be a dict"),
        ([torch.ones(2)], "must be a dict"),
        ({"x": torch.ones(4), "images": torch.ones(3)}, "not all indexed by sample.*Pass a list"),
        ({"x": torch.ones(4, requires_grad=True)}, "x requires a gradient"),
        ({"x": torch.ones(4), "image": object()}, "image is a object"),
    ],
)
def test_a_bad_batch_is_refused(batch, message):
    with pytest.raises(BatchError, match=message):
        optimus_fx.compile(Plain(), Plan(microbatches=2)).step(batch)


def test_images_that_would_land_on_the_wrong_sample_are_refused():
    batch = concatenated([microbatch(0, samples=1, length=12)] * 2)
    batch["input_ids"][0, 6:10], batch["input_ids"][1, 1:5] = batch["input_ids"][0, 1], 5
    with pytest.raises(CaptureError, match="Pass a list of microbatch dicts"):
        optimus_fx.compile(llava(layers=1), Plan(microbatches=2)).step(batch)


def test_ranks_that_disagree_are_told_how():
    def run(compiled):
        with pytest.raises(RankError, match="rank 0 called step, and rank 1 called evaluate"):
            (compiled.evaluate if compiled.dp_rank else compiled.step)(STEPS[0])
        return train_compiled(compiled, STEPS)

    assert_same_training(on_ranks(Plain(), Plan(), run, size=2)[0], train_eager(Plain(), STEPS))


class Moody(Plain):
    def train(self, mode=True):
        self.scale = 1 if mode else 2
        return super().train(mode)

    def loss(self, logits, labels):
        return super().loss(logits, labels) * self.scale


def test_evaluate_may_come_first_in_inference_mode_and_restores_each_modules_mode():
    def train(compiled):
        with torch.inference_mode():
            compiled.evaluate(STEPS[0])
        return train_compiled(compiled, STEPS)

    model = Moody(dropout=0.5).train()
    for part in (model.senses, model.blocks):
        part.eval()
    assert_same_training(on_ranks(model, Plan(), train, size=2)[0], train_eager(model, STEPS))
