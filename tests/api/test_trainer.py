"""`optimus_fx.Trainer` against the stock one."""

import random

import datasets
import peft
import pytest
import torch
import torchrun
import transformers as hf
import trl
from chats import processor
from hypothesis import given
from hypothesis import strategies as st
from models import concatenated, decoder_settings, llava, microbatch
from trainers import SCRIPTS, assert_same, ours, outcome, samples, smoothed, trainer_of

import optimus_fx
from optimus_fx import CheckpointError, Plan, PlanError
from optimus_fx.api.trainer.dealing import Deal, DealtStream

Ours = ours(None)


def test_it_ends_with_the_stock_weights_under_dp_pp_and_tp_and_resumes_on_more_replicas(tmp_path):
    for name, script in SCRIPTS.items():
        torch.save(outcome(trainer_of(hf.Trainer, tmp_path, **script)), tmp_path / f"{name}.pt")
    assert torchrun.run(2, "tests/trainers.py", tmp_path).count("compared") == 2


class Recorder(hf.TrainerCallback):
    def __init__(self):
        self.events = []
        for name in (name for name in dir(hf.TrainerCallback) if name.startswith("on_")):
            setattr(self, name, lambda args, state, *_, name=name, **__: self.note(name, state))

    def note(self, name, state):
        self.events.append((name, state.global_step))


def test_callbacks_checkpoints_and_the_best_model_are_the_stock_ones(tmp_path):
    def run(kind, folder):
        recorder = Recorder()
        every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2}
        best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
        options = {"save_steps": 2, "save_total_limit": 2, "given": {"callbacks": [recorder]}}
        trainer = trainer_of(
            kind, folder, lora=True, greater_is_better=True, **every, **best, **options
        )
        result = outcome(trainer)
        kept = sorted(path.name for path in folder.glob("checkpoint-*"))
        trainer.save_model(folder / "final")
        adapter = peft.load_peft_weights(folder / "final")
        return result, adapter, (recorder.events, kept, trainer.state.best_global_step)

    actual, expected = run(Ours, tmp_path / "ours"), run(hf.Trainer, tmp_path / "stock")
    assert_same(actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=2e-5)
    assert actual[2] == expected[2] and actual[2][2] < 8


def test_it_resumes_a_stock_checkpoint_and_refuses_to_lose_its_place(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 3}
    expected = outcome(trainer_of(hf.Trainer, tmp_path, **saving))
    trainer = trainer_of(Ours, tmp_path, **saving)
    weights = outcome(trainer, resume_from_checkpoint=str(tmp_path / "checkpoint-3"))[1]
    assert_same(([], weights), ([], expected[1]))
    with pytest.raises(CheckpointError, match="steps of 4 samples, and these arguments make 6"):
        trainer_of(Ours, tmp_path, gradient_accumulation_steps=3).train(True)


def test_unequal_label_counts_are_pooled_and_a_subclass_may_add_a_teacher_and_metrics(tmp_path):
    batches = [microbatch(seed, samples=1) for seed in range(4)]
    rows = [{name: field[0] for name, field in batch.items()} for batch in batches]

    class Distilling(optimus_fx.Trainer):
        teacher = llava(layers=1).requires_grad_(False)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            distance = F.mse_loss(outputs.logits, self.teacher(**inputs).logits)
            return {"loss": outputs.loss + distance, "distance": distance}

    F, eager = torch.nn.functional, llava(layers=2, vision_layers=2)
    expected = Distilling.compute_loss(Distilling, eager, concatenated(batches))
    expected["loss"].backward()
    norm = torch.nn.utils.clip_grad_norm_(eager.parameters(), 1)
    given = {"train_dataset": rows}
    log = outcome(trainer_of(Distilling, tmp_path, given=given, max_steps=1))[0][0]
    for name, scalar in (expected | {"grad_norm": norm}).items():
        assert log[name] == pytest.approx(scalar.item(), rel=1e-4)


class Pair(torch.nn.Module):
    """It returns a tuple."""

    def __init__(self):
        super().__init__()
        self.inner = llava(layers=1, vision_layers=2)

    def forward(self, input_ids, pixel_values, labels):
        return self.inner(input_ids, pixel_values, labels=labels).to_tuple()[:2]


def test_a_subclasss_inputs_outputs_and_files_are_the_stock_ones(tmp_path):
    def run(kind, folder):
        class Own(kind):
            def _prepare_inputs(self, inputs):
                inputs = super()._prepare_inputs(inputs)
                return inputs | {"labels": inputs["labels"].clamp(max=30)}

            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, logits = model(**inputs)
                return (loss, (loss, -logits)) if return_outputs else loss

            def _save(self, output_dir=None, state_dict=None):
                super()._save(output_dir, state_dict)
                torch.save(self.model.inner.lm_head.weight, f"{output_dir}/head.pt")

        def build(_, *args, **kwargs):
            return Own(Pair(), *args, **kwargs)

        trainer = trainer_of(build, folder, max_steps=2, eval_strategy="epoch")
        result = outcome(trainer)
        trainer.save_model()
        assert torch.load(folder / "head.pt").equal(trainer.model.inner.lm_head.weight)
        return result

    assert_same(run(optimus_fx.Trainer, tmp_path / "ours"), run(hf.Trainer, tmp_path / "stock"))


def test_a_later_runs_checkpoint_replaces_an_earlier_ones_whole(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1, "warmup_steps": 0}
    trainer_of(Ours, tmp_path, **saving).train()
    expected = outcome(trainer_of(Ours, tmp_path, **saving, save_only_model=True, learning_rate=1))
    resumed = outcome(trainer_of(Ours, tmp_path, **saving), resume_from_checkpoint=True)
    torch.testing.assert_close(resumed[1], expected[1])


def test_a_stream_that_shuffles_is_divided_whatever_else_draws():
    class Shuffled:
        def __iter__(self):
            return (random.choice(pair) for pair in torch.randperm(24).view(-1, 2).tolist())

    def dealt(replica, replicas):
        for rows in DealtStream(Shuffled(), Deal(4, 2, replica, replicas), seed=0):
            torch.rand(replica + random.randint(1, 9))
            yield from rows

    assert sorted([*dealt(0, 2), *dealt(1, 2)]) == sorted(dealt(0, 1))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(7))


@pytest.mark.parametrize(
    "script",
    [
        {"given": {"train_dataset": Stream()}, "max_steps": 3},
        {"label_smoothing_factor": 0.1, "dataloader_drop_last": True, "eval_strategy": "epoch"},
        {"given": {"compute_loss_func": smoothed}, "eval_strategy": "epoch", "max_grad_norm": 0},
    ],
    ids=["a stream", "label smoothing", "a loss function"],
)
def test_other_scripts_match(script, tmp_path):
    runs = (outcome(trainer_of(kind, tmp_path, count=7, **script)) for kind in (Ours, hf.Trainer))
    assert_same(*runs)


def test_bf16_keeps_float32_masters_and_a_subclass_may_generate(tmp_path):
    def run(kind):
        class Generating(kind):
            def prediction_step(self, model, inputs, *args, **kwargs):
                loss, _, labels = super().prediction_step(model, inputs, *args, **kwargs)
                return loss, model.generate(inputs["input_ids"][:, 6:], max_length=10), labels

        given = {"preprocess_logits_for_metrics": None}
        trainer = trainer_of(Generating, tmp_path, given=given, bf16=True, max_steps=2)
        loss, predicted = trainer.train().training_loss, trainer.predict(samples(3))
        assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
        return loss, predicted.metrics["test_loss"], len(predicted.predictions)

    assert run(optimus_fx.Trainer) == pytest.approx(run(hf.Trainer), rel=0.02)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fp16", True),
        ("torch_compile", True),
        ("auto_find_batch_size", True),
        ("optim", "lomo"),
        ("train_sampling_strategy", "batch_rebalance"),
        ("accelerator_config", {"split_batches": True}),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(name, value, tmp_path):
    with pytest.raises(PlanError, match=f"cannot honour {name}"):
        trainer_of(Ours, tmp_path, **{name: value})


def test_trl_prepares_the_data_and_adapters_for_the_models_own_loss(tmp_path):
    class SFTTrainer(optimus_fx.Trainer, trl.SFTTrainer):
        compute_loss = hf.Trainer.compute_loss
        prediction_step = hf.Trainer.prediction_step

    class Stock(trl.SFTTrainer):
        compute_loss = hf.Trainer.compute_loss

    def run(kind, **options):
        torch.manual_seed(0)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**decoder_settings(2)))
        colours = ["red", "green and blue", "blue", "red and green and blue"]
        data = datasets.Dataset.from_dict({"prompt": ["what is it "] * 4, "completion": colours})
        settings = {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 2}
        arguments = trl.SFTConfig(str(tmp_path), save_strategy="no", logging_steps=1, **settings)
        options |= {"processing_class": processor().tokenizer, "peft_config": peft.LoraConfig(r=2)}
        logs, weights = outcome(kind(model, arguments, train_dataset=data, **options))
        return [{"loss": log.get("loss", 0)} for log in logs], weights

    assert_same(run(SFTTrainer, plan=Plan()), run(Stock))


@given(*(st.integers(1, most) for most in (40, 12, 3, 4)), st.booleans())
def test_each_step_has_the_same_samples_on_any_number_of_replicas(count, step, size, ranks, drops):
    deals = [
        Deal(step, size, rank, ranks, unit=size * ranks if drops else 1) for rank in range(ranks)
    ]
    dealt = [list(deal.microbatches(range(count))) for deal in deals]
    assert {len(own) for own in dealt} == {deals[0].rounds(count)}
    rounds = [sum(microbatches, []) for microbatches in zip(*dealt, strict=True)]  # noqa: RUF017
    accumulated = -(-step // (size * ranks))
    for at in range(count // step):
        taken = [x for own in rounds[at * accumulated : (at + 1) * accumulated] for x in own]
        assert taken == list(range(at * step, (at + 1) * step))
    assert drops or sum(map(len, rounds)) == count
