"""A sharded parameter gives eager's result, or says what to do."""

import copy
import functools

import pytest
import torch
import transformers as hf
from habits import BATCH, HABITS, Trainee, assert_same, changes_frozen_weights, results_of
from models import Plain, llava, microbatch
from parity import eager_step, on_ranks, sgd
from threads import run_ranks

import optimus_fx
from optimus_fx import CaptureError, CompiledModel, Parallel, Plan, PlanError, RankError

LAYOUTS = {
    "one rank": Parallel(),
    "DP": Parallel(dp=2),
    "PP": Parallel(pp=2),
    "DP and TP": Parallel(dp=2, tp=2),
}


def compiled_results(model, layout, habits):
    def run(compiled):
        return results_of(habits, Trainee(compiled._engine.model, compiled))

    return on_ranks(model, Plan(llm=LAYOUTS[layout]), run, example=BATCH[:1])


@functools.cache
def expected():
    return results_of(HABITS, Trainee(Plain()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_habit_gives_eagers_result_on_every_rank(layout, subtests):
    of_ranks = compiled_results(Plain(), layout, HABITS)
    for name, result in expected().items():
        with subtests.test(name):
            for own in of_ranks:
                assert_same(own[name], result)


@pytest.mark.parametrize("layout", ["DP", "PP"])
def test_a_change_to_frozen_weights_reaches_every_rank(layout):
    model = Plain()
    model.senses.requires_grad_(False)
    of_ranks = compiled_results(model, layout, [changes_frozen_weights])
    (eager,) = results_of([changes_frozen_weights], Trainee(model)).values()
    for (own,) in map(dict.values, of_ranks):
        assert_same(own, eager)


def test_save_pretrained_and_generate_see_the_whole_model(tmp_path):
    model, batch = llava(layers=2, tie_word_embeddings=True), microbatch(0)
    prompt = {key: item for key, item in microbatch(9).items() if key != "labels"}

    def run(compiled):
        compiled.step(batch)
        sgd(compiled.parameters()).step()
        own = compiled._engine.model.eval()
        own.save_pretrained(tmp_path / str(compiled._engine.world.rank))
        return own.generate(**prompt, max_new_tokens=3)

    answers = on_ranks(model, Plan(llm=Parallel(pp=2)), run)
    eager_step(model, [batch])
    sgd(model.parameters()).step()
    saved = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "0")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())
    assert all(
        torch.equal(own, model.eval().generate(**prompt, max_new_tokens=3)) for own in answers
    )


@pytest.mark.parametrize(("trains", "size"), [(False, 2), (True, 2), (True, 1)])
def test_two_compiled_models_share_a_module(trains, size):
    def pair():
        first, second = Plain(), Plain(style="split")
        second.senses = first.senses.requires_grad_(trains)
        return first, second

    def train(trainees):
        losses = []
        for trainee in 2 * trainees:
            losses.append(trainee.step())
            sgd(trainee.model.parameters()).step()
            trainee.model.zero_grad()
            trainee.model.senses["sight"][0].bias.data += 0.1
        return losses

    def run(world):
        plans = Plan(), Plan(llm=Parallel(pp=size))
        models = zip(pair(), plans, strict=True)
        return train([Trainee(own, CompiledModel(own, plan, world, None)) for own, plan in models])

    assert_same(run_ranks(size, run)[-1], train(list(map(Trainee, pair()))))


def test_what_cannot_be_eagers_result_says_what_to_do():
    def run(compiled):
        model, rank = compiled._engine.model, compiled.dp_rank
        compiled.step(BATCH[rank])
        with pytest.raises(PlanError, match=r"Use step, or call the model under torch\.no_grad"):
            model(**BATCH[rank])
        old = model.state_dict()
        model.head.bias.data += 1
        with pytest.raises(PlanError, match="older than the last change"):
            old["head.bias"][:3].zero_()
        with pytest.raises(PlanError, match="cannot be another tensor's"):
            torch.zeros(20).data = model.head.bias.data
        with pytest.raises(CaptureError, match="Cast or resize the model before compile"):
            model.double()
        with pytest.raises(
            RankError, match=r"rank 0 called .* whole of senses.*rank 1 called step"
        ):
            compiled.step(BATCH[rank]) if rank else model.state_dict()
        if rank == 0:
            model.head.bias.data.zero_()
        with pytest.raises(PlanError, match=r"have changed head\.bias differently"):
            compiled.step(BATCH[rank])

    on_ranks(Plain(), Plan(), run, size=2)


@pytest.mark.parametrize(("size", "fused"), [(1, False), (1, True), (2, False)])
def test_a_gradient_scaler_is_refused(size, fused):
    def run(compiled):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(compiled.step(BATCH[0]))
        with pytest.raises(PlanError, match=r"Call optimizer\.step\(\) itself"):
            scaler.step(torch.optim.AdamW(compiled.parameters(), fused=fused))
        return compiled.full_state_dict()

    torch.testing.assert_close(on_ranks(Plain(), Plan(), run, size)[0], Plain().state_dict())


@pytest.mark.parametrize("layout", ["one rank", "DP and TP"])
def test_what_was_taken_before_the_first_step_goes_on_as_in_eager(layout):
    def train(trainee):
        model = trainee.model
        average, live = copy.deepcopy(model), [own.data for own in model.parameters()]
        rows, model.head.bias.grad = model.blocks[0].qkv.weight.data[5:9], torch.ones(20)
        trainee.step()
        sgd(model.parameters()).step()
        for own, weight in zip(average.parameters(), live, strict=True):
            own.data = 0.9 * own.data + 0.1 * weight
        return average(**BATCH[0]).detach(), rows.tolist(), model.head.bias.tolist()

    actual = on_ranks(
        Plain(), Plan(llm=LAYOUTS[layout]), lambda c: train(Trainee(c._engine.model, c))
    )
    assert_same(actual[-1], train(Trainee(Plain())))


def test_a_model_that_eager_has_used_can_be_sharded():
    model = Plain()
    model.memory = torch.nn.LSTM(4, 4)  # it keeps weak references to its weights

    def run(world):
        loss = (own := copy.deepcopy(model))(**BATCH[0])  # its graph refers to the weights
        return loss.detach(), CompiledModel(own, Plan(), world, None).step(BATCH[0])

    torch.testing.assert_close(*run_ranks(2, run)[0])


def test_a_meta_model_cannot_be_compiled_without_weights():
    with pytest.raises(PlanError, match="meta device"):
        optimus_fx.compile(Plain().to("meta"))
