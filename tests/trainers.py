"""Scripts for `transformers.Trainer`, which run alike with `optimus_fx.Trainer`.

Under torchrun, it compares the two on two ranks. The stock one uses DDP, or runs alone.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import llava, microbatch

import optimus_fx
from optimus_fx import Parallel, Plan


def samples(count, first=0):
    """Each has as many labels as any other."""
    batches = (microbatch(4 * seed, samples=1) for seed in range(first, first + count))
    return [{name: field[0] for name, field in batch.items()} for batch in batches]


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    is_right = (guesses % 4 == labels % 4)[labels != -100]
    return {"accuracy": is_right.mean(), "rows": len(labels)}


def guesses(outputs, labels):
    return (outputs[0] if isinstance(outputs, tuple) else outputs).argmax(-1)


def smoothed(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.2)
    return total / num_items_in_batch


def trainer_of(kind, folder, *, lora=False, given=(), count=14, **changes):
    model = llava(layers=2, vision_layers=2, use_cache=False)
    model.config.keys_to_ignore_at_inference = ["image_outputs"]  # the stock one fails on them
    if lora:
        config = peft.LoraConfig(r=2, target_modules=r".*language.*[qv]_proj")
        model = peft.get_peft_model(model, config)
    settings = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    arguments = hf.TrainingArguments(str(folder), **settings | changes)
    options = {
        "train_dataset": samples(count),
        "eval_dataset": samples(5, first=100),
        "compute_metrics": accuracy,
        "preprocess_logits_for_metrics": guesses,
    }
    trainer = kind(model, arguments, **options | dict(given))
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer, **options):
    trainer.train(**options)
    logs = [
        {name: log[name] for name in log if not any(x in name for x in ("time", "second", "flos"))}
        for log in trainer.state.log_history
    ]
    return logs, {name: torch.tensor(x.tolist()) for name, x in trainer.model.named_parameters()}


def assert_same(actual, expected):
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert ours == pytest.approx(theirs, rel=2e-4)
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=2e-5)


def ours(llm, **others):
    plan = llm and Plan(llm=llm, encoder=Parallel())
    return lambda *args, **kwargs: optimus_fx.Trainer(*args, plan=plan, **others, **kwargs)


EVALUATED = {"eval_strategy": "epoch", "include_num_input_tokens_seen": "all"}
SCRIPTS = {
    "plain": EVALUATED,
    "recipe": {
        "lora": True,
        "gradient_checkpointing": True,
        "given": {"compute_loss_func": smoothed},
        "optim": "adafactor",
    },
}


def compare_on_two_ranks(folder):
    """`folder` has the stock Trainer's outcomes in one process, which a replica must match."""
    plain = torch.load(folder / "plain.pt")
    for llm, name in ((Parallel(pp=2), "plain"), (Parallel(tp=2), "recipe")):
        trainer = trainer_of(ours(llm), folder / name, **SCRIPTS[name])
        assert_same(outcome(trainer), torch.load(folder / f"{name}.pt"))
    # With 14 samples, DDP's last round has two of the first again. It pads evaluation too.
    expected = outcome(trainer_of(hf.Trainer, folder / "stock"))
    trainer = trainer_of(ours(None), folder / "data")
    assert_same(outcome(trainer), expected)
    predicted = trainer.predict(samples(5, first=100))
    eager = llava(layers=2, vision_layers=2).eval()
    eager.load_state_dict(expected[1])
    output = eager(**hf.default_data_collator(samples(5, first=100)))
    assert np.array_equal(predicted.predictions, output.logits.argmax(-1))
    assert predicted.metrics["test_loss"] == pytest.approx(output.loss.item(), rel=1e-4)

    class Gathering(optimus_fx.Trainer):
        def prediction_step(self, *args):
            torch.distributed.barrier()
            return super().prediction_step(*args)

    class Uploader(hf.TrainerCallback):
        _log_model = True

        def on_train_end(self, args, state, control, model, **_):
            if state.is_world_process_zero:
                model.save_pretrained(folder / "uploaded")

    # DDP's checkpoint goes on as one replica, which drops the samples that DDP would have.
    dropping = {"save_strategy": "steps", "save_steps": 4, "dataloader_drop_last": True}
    weights = outcome(
        trainer_of(hf.Trainer, folder / "stock", count=11, **dropping | {"save_steps": 1})
    )[1]
    torch.distributed.barrier()
    given = {"callbacks": [Uploader()]}
    trainer = trainer_of(ours(Parallel(pp=2)), folder / "on", count=11, given=given, **dropping)
    resumed = outcome(trainer, resume_from_checkpoint=str(folder / "stock/checkpoint-1"))
    assert_same(([], resumed[1]), ([], weights))
    assert (folder / "uploaded/model.safetensors").exists()
    assert trainer_of(Gathering, folder / "on").evaluate()["eval_rows"] == 5

    # A run of one replica goes on as two, whose last step has no sample for the second.
    saving = {
        "save_strategy": "steps",
        "save_steps": 3,
        "accelerator_config": {"even_batches": False},
    }
    outcome(trainer_of(ours(Parallel(tp=2)), folder / "resumed", **saving, **EVALUATED))
    if os.environ["RANK"] == "0":
        shutil.rmtree(folder / "resumed/checkpoint-6")
        (folder / "resumed/checkpoint-8/trainer_state.json").write_text('{"cut short')
    torch.distributed.barrier()
    trainer = trainer_of(ours(Parallel()), folder / "resumed", **saving, **EVALUATED)
    logs, weights = outcome(trainer, resume_from_checkpoint=True)
    state = json.loads((folder / "resumed/checkpoint-8/trainer_state.json").read_text())
    assert state["global_step"] == 8 and trainer.args.gradient_accumulation_steps == 1
    losses = [[{"loss": x["loss"]} for x in own if "loss" in x] for own in (logs, plain[0])]
    assert_same((losses[0], weights), (losses[1], plain[1]))


if __name__ == "__main__":
    compare_on_two_ranks(Path(sys.argv[1]))
    print("compared")
