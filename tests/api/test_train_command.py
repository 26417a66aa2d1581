"""`optimus-fx train`, from a model's folder and a data file to a folder that loads."""

import os
import re
import subprocess
import sys

import chats
import peft
import psutil
import pytest
import torch
import transformers as hf
from torchrun import ROOT

from optimus_fx import Parallel, Plan
from optimus_fx.api import cli
from optimus_fx.api.fine_tuning import run

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chats.save_model(tmp_path_factory.mktemp("model"))


def start(*words):
    command = [sys.executable, "-m", "optimus_fx", "train", *map(str, words)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, **pipes)


def killed_after(text, *words):
    """Returns the output up to the line with `text`, when it kills the launcher."""
    output = ""
    with start(*words) as command:
        while text not in output and (line := command.stdout.readline()):
            output += line
        assert text in output, output
        ranks = psutil.Process(command.pid).children()
        command.kill()
        output += command.stdout.read()  # until the ranks, which share the pipe, have ended too
    assert len(ranks) >= 2 and " is in " not in output
    return output


def train(capsys, *words):
    assert cli.main(["train", *map(str, words), "--workers", "0"]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def losses_in(output):
    return {int(x): float(y) for x, y in re.findall(r"step (\d+)/\d+  loss ([\d.]+)", output)}


def loaded(folder):
    model = hf.AutoModelForImageTextToText.from_pretrained(folder)
    return model, hf.AutoProcessor.from_pretrained(folder)


def test_two_ranks_are_killed_and_one_resumes_to_the_same_better_model(model, tmp_path, capsys):
    data = chats.save_data(tmp_path, 61)
    Plan(llm=Parallel(pp=2)).save(plan := tmp_path / "plan.toml")
    words = model, data, "--epochs", 3, "--batch-size", 6, "--microbatch-size", 2, "--lr", 1e-2
    whole = losses_in(train(capsys, *words, "--output", tmp_path / "whole"))

    words += "--output", tmp_path / "run", "--save-steps", 4, "--plan", plan
    first = killed_after("step 10/33", *words, "--ranks", 2, "--workers", 1)
    assert "Plan: dp=1 pp=2 tp=1" in first and re.search(
        r"[\d,]+ tokens/s  0:\d\d:\d\d left", first
    )
    rest = train(capsys, *words)
    assert "chosen again" in rest and "Plan: dp=1 pp=1 tp=1" in rest and "Resuming from" in rest
    assert min(losses_in(rest)) > 8
    assert losses_in(first) | losses_in(rest) == pytest.approx(whole, abs=5e-3)
    assert chats.accuracy(*loaded(model)) < 0.5 and chats.accuracy(*loaded(tmp_path / "run")) > 0.9
    assert len(list(tmp_path.glob("run/checkpoint-*"))) == 2

    assert not losses_in(train(capsys, *words))
    assert cli.main(["train", *map(str, words), "--seed", "1"]) == 2
    assert "holds another run: --seed is 42 there, and 1 here" in capsys.readouterr().err


def test_lora_ends_with_an_adapter_or_a_merged_model(model, tmp_path, capsys):
    words = model, chats.save_data(tmp_path, 8), "--lora", 2, "--steps", 2, "--lr", 0.1
    train(capsys, *words, "--warmup", 0, "--output", tmp_path / "adapter")
    train(capsys, *words, "--warmup", 0, "--output", tmp_path / "merged", "--merge")
    again = "train", *words, "--warmup", 0, "--output", tmp_path / "merged"
    assert cli.main(list(map(str, again))) == 2 and "with --merge" in capsys.readouterr().err
    base, _ = loaded(model)
    before = {name: weight.clone() for name, weight in base.state_dict().items()}
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), loaded(tmp_path / "merged")[0].state_dict())
    changed = [name for name, x in merged.state_dict().items() if not x.equal(before[name])]
    assert len(changed) == 14 and all("language_model.layers" in name for name in changed)
    assert hf.AutoProcessor.from_pretrained(tmp_path / "adapter").chat_template == chats.TEMPLATE


def test_the_caches_order_hits_more_than_a_shuffle(model, tmp_path, capsys, monkeypatch):
    def rates(name):
        words = "--freeze", "encoder", "--encoder-cache", "4KiB", "--output", tmp_path / name
        output = train(capsys, model, data, "--batch-size", 8, "--microbatch-size", 2, *words)
        return [int(rate) for rate in re.findall(r"(\d+)%", output)]

    data = chats.save_data(tmp_path, 64, repeats=4)
    ours, simulated = rates("ours")
    monkeypatch.delattr(run._FileTrainer, "_get_train_sampler")
    assert ours >= 70 and simulated < 20
    assert rates("shuffled")[0] == pytest.approx(simulated, abs=2)  # one of the 64 samples


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--freeze", "vision_towr"], "Did you mean 'model.vision_tower'"),
        (["--merge"], "--merge needs --lora"),
        (
            ["--max-length", "4"],
            "data.jsonl, line 2: it has 14 tokens, too many to keep its images",
        ),
        (["--processor", "do_resiz=false"], "Did you mean 'do_resize'"),
        (["--batch-size", "3", "--microbatch-size", "2"], "not a multiple"),
        (["--output", "MODEL"], "holds config.json, and no run to resume"),
    ],
)
def test_a_mistake_is_named_before_training(words, complaint, model, tmp_path, capsys):
    given = ["train", model, chats.save_data(tmp_path, 2), "--output", tmp_path / "run", *words]
    assert cli.main([str(model if x == "MODEL" else x) for x in [*given, "--workers", 0]]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.pretrained
def test_smolvlm_is_killed_resumes_and_names_held_out_shapes_better(tmp_path):
    def accuracy(folder):
        model, right = loaded(folder)[0], 0
        processor = hf.AutoProcessor.from_pretrained(tmp_path / "run")
        content = [{"type": "image"}, {"type": "text", "text": chats.SIGN_QUESTION}]
        turn = [{"role": "user", "content": content}]
        prompt = processor.apply_chat_template(turn, add_generation_prompt=True)
        for image, name in map(chats.sign, range(1000, 1012)):
            inputs = processor(text=prompt, images=[image], return_tensors="pt")
            answer = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
            right += name in processor.decode(answer).lower()
        return right / 12

    data = chats.save_data(tmp_path, 48, draw=chats.sign, question=chats.SIGN_QUESTION)
    words = [SMOLVLM, data, "--output", tmp_path / "run", "--ranks", 2, "--lora", 8, "--merge"]
    words += ["--batch-size", 4, "--lr", 2e-3, "--save-steps", 4, "--workers", 1]
    words += ["--processor", "do_image_splitting=false"]
    print(killed_after("step 5/12", *words))
    with start(*words) as command:
        print(output := command.communicate()[0])
    assert command.returncode == 0 and min(losses_in(output)) == 5
    before, after = accuracy(SMOLVLM), accuracy(tmp_path / "run")
    print(f"Held-out accuracy: {before:.0%} before, {after:.0%} after")
    assert after >= before + 0.3
