"""`optimus-fx plan`: searches for the best plans of a job, or of a model by its name."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from optimus_fx.api.commands.options import new_file, whole
from optimus_fx.clock import collector_paused
from optimus_fx.cost.hardware import GPUS
from optimus_fx.errors import JobError, PlanError
from optimus_fx.files.plans import MAX_RANKS
from optimus_fx.planner.ranking import Ranking
from optimus_fx.planner.table import ranking_table
from optimus_fx.schedule.memory import check_memory
from optimus_fx.simulator.job import Job
from optimus_fx.simulator.job_file import job_of_model, read_job
from optimus_fx.simulator.planning import SEARCHED, plan_job, settled
from optimus_fx.simulator.simulation import Simulation
from optimus_fx.words import in_bytes

HELP = "search for the best plans of a job, or of a model"
_MAX_FINALISTS = 100
_OF_MODELS: dict[str, Any] = {
    "gpu": "h100-80gb",
    "batch_size": 128,
    "sequence": 2048,
    "image_tokens": None,
    "lora": 0,
    "freeze": (),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="JOB|MODEL", help="a job file, or a model's hub name or folder")
    add("--gpus", type=whole(most=MAX_RANKS), nargs="+", metavar="N", help="one count, or several")
    add("--json", action="store_true", help="print JSON")
    add("--profile", type=Path, metavar="FILE", help="measured rates, in place of the job's")
    top = "how many to schedule and show (default: 5)"
    add("--top", type=whole(most=_MAX_FINALISTS), default=5, metavar="N", help=top)
    keep, fields = "take these from the job instead of searching them", (*SEARCHED, "microbatch")
    add("--keep", type=str.lower, nargs="+", default=(), choices=fields, help=keep)
    add("--save", type=new_file, metavar="FILE", help="write the best as a plan file")
    add = parser.add_argument_group("for a model").add_argument
    add("--gpu", type=str.lower, choices=GPUS, help="(default: h100-80gb)")
    add("--batch-size", type=whole(), metavar="N", help="samples a step (default: 128)")
    add("--sequence", type=whole(), metavar="N", help="the LLM's tokens a sample (default: 2048)")
    add("--image-tokens", type=whole(), metavar="N", help="the encoder's tokens a sample")
    add("--lora", type=whole(), metavar="RANK", help="train only adapters, in the LLM's layers")
    add("--freeze", type=str.lower, nargs="+", choices=("encoder", "llm"))


@collector_paused()
def run(options: argparse.Namespace) -> None:
    jobs = _jobs(options)
    if len(jobs) > 1:
        return _compare(jobs, options)
    ranking = _ranking(job := jobs[0], options)
    if options.save:
        _save(job, ranking, options)
    if options.json:
        return print(json.dumps(_figures(job, ranking), indent=2))
    print(
        f"{job.cluster.gpus:,} x {job.cluster.gpu}; all figures are simulated. Estimated "
        f"{len(ranking.estimates):,} plans in {ranking.estimate_seconds:.1f} s, "
        "and scheduled these:\n"
    )
    print(ranking_table(ranking, job.cluster.gpus, job.memory_limit, job.mfu))


def _jobs(options: argparse.Namespace) -> list[Job]:
    path, counts = Path(options.job), sorted(set(options.gpus or ()))
    given = {name: x for name in _OF_MODELS if (x := getattr(options, name)) is not None}
    if options.save and len(counts) > 1:
        raise PlanError("--save writes one plan. Give --gpus one count.")
    for kind, read in (("job", path), ("profile", options.profile)):
        exist = read and read.exists() and options.save and options.save.exists()
        if exist and options.save.samefile(read):
            raise PlanError(
                f"--save would replace the {kind}, {read}, with a plan. Name another file."
            )
    if path.is_file() or path.suffix.lower() == ".toml":
        for name in given:
            raise JobError(f"--{name.replace('_', '-')} is for a model. Set it in the job file.")
        job = read_job(path, profile=options.profile)
        if not counts:
            return [job]
        job = job.with_plan(llm=None, encoder=None)
    elif counts:
        job = job_of_model(options.job, options.profile, **_OF_MODELS | given)
    else:
        raise JobError(f"{path} is no job file. For a model, say how many GPUs: --gpus 16.")
    return [replace(job, cluster=replace(job.cluster, gpus=count)) for count in counts]


def _ranking(job: Job, options: argparse.Namespace) -> Ranking:
    ranking = plan_job(job, options.keep, options.top, shows_progress=True)
    called = "memory_limit" if job.plan.memory_limit else "the GPU's memory"
    try:
        check_memory(ranking.finalists[0].timeline, job.memory_limit, called)
    except PlanError as error:
        raise PlanError(f"No plan fits. In the one that comes nearest: {error}") from None
    return ranking


def _save(job: Job, ranking: Ranking, options: argparse.Namespace) -> None:
    """The file has all that the simulation assumed, so that a run gets the same schedule."""
    best, timeline = ranking.finalists[0]
    has_room = timeline.fullest.peak <= job.memory_aim
    settled(job, best).with_plan(
        schedule=job.plan.schedule if "schedule" in options.keep else "auto",
        dtype=torch.bfloat16,
        memory_limit=job.memory_aim if has_room else job.plan.memory_limit,
    ).plan.save(options.save)


def _figures(job: Job, ranking: Ranking) -> dict[str, Any]:
    plans = [
        Simulation(settled(job, candidate), "optimus", candidate, timeline, 0.0).figures()
        for candidate, timeline in ranking.finalists
    ]
    for plan in plans:
        del plan["scheduling_seconds"]
    return {
        "gpus": job.cluster.gpus,
        "plans": plans,
        "estimated": len(ranking.estimates),
        "estimate_seconds": ranking.estimate_seconds,
        "dropped": {why: len(group) for why, group in ranking.dropped.items()},
    }


def _compare(jobs: list[Job], options: argparse.Namespace) -> None:
    results: list[dict[str, Any]] = []
    for job in jobs:
        try:
            results.append(_figures(job, _ranking(job, options)))
        except PlanError as error:
            results.append({"gpus": job.cluster.gpus, "plans": [], "error": str(error)})
    refusals = [f"{x['gpus']:,} GPUs: {x['error']}" for x in results if "error" in x]
    if len(refusals) == len(results):
        raise PlanError(refusals[-1])
    if options.json:
        return print(json.dumps(results, indent=2))
    rows = [_row(x["gpus"], x["plans"][0], jobs[0].batch) for x in results if x["plans"]]
    print(f"The best plan for each number of {jobs[0].cluster.gpu}; all figures are simulated.\n")
    print("\n".join([tabulate(rows, "keys", disable_numparse=True), *refusals]))


def _row(gpus: int, figures: dict[str, Any], samples: int) -> dict[str, Any]:
    plan, seconds = figures["plan"], figures["step_seconds"]
    return {
        "GPUs": gpus,
        **plan["llm"],
        **{name: plan[name] for name in ("microbatch", "recompute")},
        "seconds": f"{seconds:.4g}",
        "samples a GPU-hour": f"{3600 * samples / seconds / gpus:,.0f}",
        "MFU": f"{figures['mfu']:.1%}",
        "memory": in_bytes(figures["peak_memory_bytes"]),
    }
