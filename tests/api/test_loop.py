"""A loss function with metrics, `predict` and `gathered`, against eager."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
from models import Plain, concatenated, llava, microbatch, plain_microbatch, steps_of, with_images
from parity import assert_same_training, on_ranks, sgd, train_compiled, train_eager
from threads import run_ranks

import optimus_fx
from optimus_fx import CaptureError, CompiledModel, Parallel, Plan, PlanError
from optimus_fx.capture.objective import Objective

LAYOUTS = {"DP": Parallel(dp=2), "PP": Parallel(pp=2), "TP": Parallel(tp=2)}
layouts = pytest.mark.parametrize("llm", LAYOUTS.values(), ids=LAYOUTS)
small = functools.partial(llava, layers=2, vision_layers=2)


def plan_of(llm, **others):
    return Plan(llm=llm, encoder=Parallel(), **others)


def unlabelled(batch):
    return {name: field for name, field in batch.items() if name != "labels"}


def with_accuracy(model, batch):
    output, labels = model(**batch), batch["labels"][:, 1:]
    mask = labels != -100
    is_right = (output.logits[:, :-1].argmax(-1) % 4 == labels % 4) & mask
    return {
        "loss": output.loss,
        "accuracy": is_right.sum() / mask.sum(),
        "labelled share": mask.float().mean(),
        "tokens": mask.sum(),
        "samples": len(labels),
        "constant": 0.25,
    }


def distillation():
    teacher = small()
    torch.nn.init.normal_(teacher.lm_head.weight)
    teacher.eval()

    def loss(model, batch):
        output, mask = model(**batch), batch["labels"][:, 1:] != -100
        with torch.no_grad():
            taught = teacher(**unlabelled(batch)).logits[:, :-1].softmax(-1)
        each = F.kl_div(output.logits[:, :-1].log_softmax(-1), taught, reduction="none").sum(-1)
        divergence = (each * mask).sum() / mask.sum()
        return {"loss": output.loss + divergence, "divergence": divergence}

    return loss


def preference(model, batch):
    """DPO, whose reference is the model without its adapters."""

    def margin():
        def score(tokens):
            logits = model(input_ids=tokens, pixel_values=batch["pixel_values"]).logits[:, 5:-1]
            return logits.log_softmax(-1).gather(-1, tokens[:, 6:, None]).sum((1, 2))

        return score(batch["chosen"]) - score(batch["rejected"])

    with torch.no_grad(), model.disable_adapter():
        reference = margin()
    margins = 0.5 * (margin() - reference)
    wins = (margins > 0).float().mean()
    return {"loss": -F.logsigmoid(margins).mean(), "margin": margins.mean(), "wins": wins}


def pair(seed):
    chosen, rejected = (microbatch(seed + 50 * at, samples=2 + seed % 2) for at in (0, 1))
    tokens = {"chosen": chosen["input_ids"], "rejected": rejected["input_ids"]}
    return tokens | {"pixel_values": chosen["pixel_values"]}


def adapted():
    config = peft.LoraConfig(r=2, target_modules=r".*language.*[qv]_proj", init_lora_weights=False)
    return peft.get_peft_model(small(), config)


RECIPES = {
    "accuracy": (small, lambda: with_accuracy, microbatch),
    "distillation": (small, distillation, microbatch),
    "DPO": (adapted, lambda: preference, pair),
}


@layouts
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loss_function_and_its_metrics_are_those_of_one_batch(recipe, llm):
    build, make_loss, make_batch = RECIPES[recipe]
    model, batches = build(), [make_batch(seed) for seed in range(3)]
    eager = copy.deepcopy(model)
    expected = make_loss()(eager, concatenated(batches))
    expected["loss"].backward()
    metrics = {name: float(torch.as_tensor(x).detach()) for name, x in expected.items()}

    def run(world):
        own = copy.deepcopy(model)
        compiled = CompiledModel(own, plan_of(llm), world, None, loss=make_loss())
        mine = batches[compiled.dp_rank :: compiled.dp_size]
        for call in (compiled.step, compiled.evaluate):
            loss = call(mine).item()
            assert {"loss": loss, **compiled.metrics} == pytest.approx(metrics, rel=1e-4)
        assert list(dict(compiled.named_parameters())) == list(dict(eager.named_parameters()))
        for ours, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.grad is not None:
                gradient = torch.tensor(ours.grad.tolist())
                torch.testing.assert_close(gradient, theirs.grad, rtol=1e-3, atol=1e-5)

    run_ranks(2, run)


def test_a_metric_leaves_the_head_on_labelled_tokens():
    def skipped(loss):
        batch = microbatch(3, length=12)
        return optimus_fx.explain(small(), Plan(), batch, loss=loss)._step.microbatches[0].skipped

    assert skipped(with_accuracy).products == skipped(None).products != ()


class Reporting(Plain):
    """It has a metric for some microbatches only, and one whose count depends on weights."""

    def forward(self, text, labels, **media):
        logits = self.logits(text, media)
        is_high = logits > 0.5
        output = {"loss": self.loss(logits, labels), "logits": logits, "size": logits.abs().mean()}
        output["high"] = (logits * is_high).sum() / is_high.sum()
        return output | ({"seen": len(text)} if media else {})


def test_a_models_own_scalars_are_metrics_if_they_can_be_pooled():
    batches = [plain_microbatch(0), plain_microbatch(1, senses=(), length=9), plain_microbatch(2)]
    model = Reporting()
    size = torch.cat([model(**batch)["logits"].flatten() for batch in batches]).abs().mean().item()

    def run(compiled):
        compiled.step(batches[compiled.dp_rank :: 2])
        return compiled.metrics

    assert on_ranks(model, Plan(), run, 2) == [pytest.approx({"seen": 4, "size": size})] * 2


@pytest.mark.parametrize(
    ("names", "complaint"),
    [(["high"], "The metric 'high' divides a sum by a count"), (["logits"], "'logits', which has")],
)
def test_a_loss_functions_metric_is_never_dropped(names, complaint):
    def loss(model, batch):
        return {name: x for name, x in model(**batch).items() if name in ("loss", *names)}

    with pytest.raises(CaptureError, match=complaint):
        optimus_fx.compile(Reporting(), loss=loss).step([plain_microbatch(0), plain_microbatch(1)])


def test_modules_are_found_wherever_a_loss_keeps_them():
    model, teacher, unused = (torch.nn.Linear(2, 2) for _ in range(3))

    class Recipe:
        def __init__(self):
            self.parts, self.other = {"teacher": teacher}, unused

        def taught(self, batch):
            return self.parts["teacher"](batch)

        def __call__(self, model, batch):
            return self.taught(batch)

    def of(model, batch, teacher):
        return teacher(batch)

    losses = Recipe(), Recipe().__call__, functools.partial(of, teacher=teacher)
    for loss in (*losses, lambda _, batch: of(model, batch, teacher)):
        assert Objective(model, loss).roots == {"": model, "teacher": teacher}


@layouts
def test_predicting_and_generating_are_eagers_and_leave_training_unchanged(llm):
    steps = steps_of(microbatch, microbatches=2)
    questions = [with_images(1, [1, 2], 4), with_images(2, [0], 5), microbatch(3, padded=True)]
    prompt = unlabelled(microbatch(9)) | {"max_new_tokens": 4, "do_sample": False}
    eager, expected = small(), []

    def look(predict, generate):
        return [{name: x[name] for name in ("loss", "logits")} for x in predict()], generate()

    def watching(parameters, look_now):
        optimizer = sgd(parameters)
        step = optimizer.step
        optimizer.step = lambda: (look_now(), step())
        return optimizer

    @torch.no_grad()
    def look_at_eager():
        eager.eval()
        expected.append(
            look(lambda: (eager(**x) for x in questions), lambda: eager.generate(**prompt))
        )
        eager.train()

    trained = train_eager(eager, steps, optimize=lambda x: watching(x, look_at_eager))

    def run(compiled):
        mine, seen = slice(compiled.dp_rank, None, compiled.dp_size), []

        def generate():
            with compiled.gathered() as model:
                assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())
                return model.generate(**prompt)

        def look_now():
            seen.append(
                look(lambda: compiled.predict(questions[mine], ["logits", "loss"]), generate)
            )

        outcome = train_compiled(compiled, steps, lambda x: watching(x, look_now))
        torch.testing.assert_close(seen, [(x[mine], y) for x, y in expected], rtol=1e-3, atol=1e-4)
        return outcome

    for rank, outcome in enumerate(on_ranks(small(), plan_of(llm), run)):
        assert_same_training(outcome, trained, rank)


def test_predict_may_come_first_and_takes_a_dict_or_nothing():
    batch = unlabelled(concatenated([microbatch(0), microbatch(1)]))
    expected = small().eval()(**batch, output_hidden_states=True)

    def run(compiled):
        own = [] if compiled.dp_rank else batch | {"output_hidden_states": True}
        outputs = compiled.predict(own)
        with pytest.raises(CaptureError, match="Did you mean 'logits'"):
            compiled.predict(batch, ["logit"])
        assert compiled.step([microbatch(0)]) > 0
        return outputs

    outputs, nothing = on_ranks(small(), Plan(microbatch_size=2), run, 2)
    assert nothing == [] and len(outputs) == 2
    torch.testing.assert_close(torch.cat([x["logits"] for x in outputs]), expected.logits)
    torch.testing.assert_close(outputs[1]["hidden_states"][1], expected.hidden_states[1][2:])


def test_gathered_keeps_changes_and_refuses_what_it_cannot_do():
    eager, batch = Plain(), plain_microbatch(0)
    eager.head.weight.data[0] += 1

    def run(compiled):
        optimizer = sgd(compiled.parameters())
        compiled.step(batch)
        with compiled.gathered() as model:
            model.head.weight.data[0] += 1
            for call in (optimizer.step, lambda: compiled.step(batch)):
                with pytest.raises(PlanError, match="inside `with compiled"):
                    call()
        torch.testing.assert_close(compiled.evaluate(batch), eager(**batch).detach())
        compiled._plan = Plan(memory_limit=1000)
        with pytest.raises(PlanError, match="The whole model needs"), compiled.gathered():
            pytest.fail("it has gathered")

    on_ranks(Plain(), Plan(llm=Parallel(pp=2)), run)


def test_reading_a_value_in_the_loss_function_points_to_metrics():
    def loss(model, batch):
        print((loss := model(**batch)).item())
        return loss

    with pytest.raises(CaptureError, match="metric"):
        optimus_fx.compile(Plain(), loss=loss).step(plain_microbatch(0))
