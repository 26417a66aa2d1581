"""Runs the manual's examples, with a tiny LLaVA for the reader's model."""

import re
import shlex

import chats
import pytest
import torch
import trainers
import transformers
import trl
from models import concatenated, llava, microbatch
from threads import run_ranks
from torchrun import ROOT

import optimus_fx
from optimus_fx import CompiledModel, Parallel, Plan
from optimus_fx.api import cli
from optimus_fx.simulator.job_file import read_job

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRETRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem} {index}")
        for page in PAGES
        for index, code in enumerate(re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S))
    ]


def run_with_a_trainer(code, folder, monkeypatch):
    """On one rank; `test_trainer.py` has the plans."""
    monkeypatch.chdir(folder)
    arguments = transformers.TrainingArguments("run", use_cpu=True, max_steps=1)
    names = {"model": llava(layers=2), "arguments": arguments, "dataset": trainers.samples(2)}
    modules = {module.__name__: module for module in (optimus_fx, transformers, trl)}
    exec(code.replace("pp=2", ""), names | modules | {"Plan": Plan, "Parallel": Parallel})


@pytest.mark.parametrize("code", blocks("python"))
def test_python(code, tmp_path, monkeypatch):
    if "optimus_fx.Trainer" in code:
        return run_with_a_trainer(code, tmp_path, monkeypatch)

    def build():
        return llava(layers=4 if "chunks" in code else 2, vision_layers=2)

    def run(world):
        def compile_here(model, plan, example=None, **options):
            return CompiledModel(model, plan, world, example, **options)

        plan, batch = Plan(llm=Parallel(pp=2), encoder=Parallel()), microbatch(0)
        names = {"torch": torch, "Plan": Plan, "Parallel": Parallel, "plan": plan, "model": build()}
        names |= {"batch": batch, "example": batch, "loader": [concatenated([batch] * 4)]}
        if "compiled." in code and "compiled =" not in code:
            names["compiled"] = compile_here(build(), plan, batch)
            names["optimizer"] = torch.optim.AdamW(names["compiled"].parameters())
        own = code.replace("optimus_fx.compile(", "compile_here(").replace(PRETRAINED, "pretrained")
        exec(own, names | {"optimus_fx": optimus_fx, "compile_here": compile_here})

    monkeypatch.chdir(tmp_path)
    if PRETRAINED in code:
        build().save_pretrained("pretrained")
        code = code.replace("loss = compiled.step(batch)", "assert compiled.step(batch) > 0")
    uses_ranks = "compiled" in code
    run_ranks((4 if "tp=2" in code else 2) if uses_ranks else 1, run)


@pytest.mark.parametrize("text", blocks("toml"))
def test_toml(text, tmp_path):
    (path := tmp_path / "example.toml").write_text(text)
    plan = read_job(path).plan if "[cluster]" in text else Plan.load(path)
    assert plan.llm.pp > 1


def test_commands(tmp_path, monkeypatch, capsys):
    """A smaller job and model stand in for the examples'; `test_jobs.py` runs those jobs."""
    small = (ROOT / "examples/jobs/llava-7b.toml").read_text()
    small = re.sub(r"layers = \d+", "layers = 4", small).replace("gpus = 16", "gpus = 2")
    (tmp_path / "job.toml").write_text(small.replace("global = 128", "global = 4"))
    monkeypatch.chdir(tmp_path)
    chats.save_model(tmp_path / "model")
    chats.save_data(tmp_path, 2)
    stand_ins = {PRETRAINED: "model", "16": "2", "32": "2"}
    targets = re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)
    for line in (line for block in blocks("sh") for line in block.values[0].splitlines()):
        program, *words = shlex.split(line, comments=True)
        assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))
        if program == "make":
            assert words[0] in " ".join(targets).split()
        elif program == "optimus-fx":
            words = ["job.toml" if "examples/" in x else stand_ins.get(x, x) for x in words]
            assert not cli.main(words + ["--top", "1"] * ("--gpus" in words))
            assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
