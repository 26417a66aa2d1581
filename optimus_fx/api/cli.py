"""The `optimus-fx` command: simulate a job, or search for its best plans."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from optimus_fx.clock import collector_paused
from optimus_fx.errors import OptimusError, PlanError
from optimus_fx.planner.table import ranking_table
from optimus_fx.report.jobs import job_summary
from optimus_fx.report.timelines import before_and_after, check_path, export
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.replay import seconds_with_noise
from optimus_fx.schedule.search import FILLS
from optimus_fx.simulator.job_file import read_job
from optimus_fx.simulator.planning import SEARCHED, plan_job, settled
from optimus_fx.simulator.simulation import SYSTEMS, Simulation, simulate

_MAX_FINALISTS = 100


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with collector_paused():
            print(options.run(options))
    except BrokenPipeError:  # as from `| head`
        return 0
    except (OptimusError, OSError) as error:
        print(f"optimus-fx: {error}", file=sys.stderr)
        return 2
    return 0


def _simulate(options: argparse.Namespace) -> str:
    job = read_job(options.job, options.plan, options.profile)
    job = job.with_plan(fill=options.fill) if options.fill else job
    simulation = simulate(job, options.system, is_drawn=bool(options.timeline))
    figures = simulation.figures()
    if options.noise:
        figures["noisy_step_seconds"] = seconds_with_noise(simulation.timeline, options.noise)
    if options.timeline:
        timelines = {options.system: simulation.timeline}
        if options.system == "optimus":
            timelines = before_and_after(simulation.timeline, job.plan.fill)
        for path in options.timeline:
            export(timelines, path)
    return json.dumps(figures, indent=2) if options.json else job_summary(simulation, figures)


def _plan(options: argparse.Namespace) -> str:
    job = read_job(options.job, profile=options.profile)
    for kind, path in (("job", options.job), ("profile", options.profile)):
        if path and options.save and options.save.exists() and options.save.samefile(path):
            raise PlanError(
                f"--save would replace the {kind}, {path}, with a plan. Name another file."
            )
    ranking = plan_job(job, options.keep, options.top, shows_progress=True)
    (best, timeline), limit = ranking.finalists[0], job.memory_limit
    try:
        check_memory(
            timeline, limit, "memory_limit" if job.plan.memory_limit else "the GPU's memory"
        )
    except PlanError as error:
        raise PlanError(f"No plan fits. In the one that comes nearest: {error}") from None
    if options.save:
        schedule = job.plan.schedule if "schedule" in options.keep else "auto"
        settled(job, best).with_plan(schedule=schedule).plan.save(options.save)
    if not options.json:
        heading = (
            f"{job.cluster.gpus:,} x {job.cluster.gpu}; all figures are simulated. Estimated "
            f"{len(ranking.estimates):,} plans in {ranking.estimate_seconds:.1f} s, "
            "and scheduled these:"
        )
        return f"{heading}\n\n{ranking_table(ranking, job.cluster.gpus, limit, job.mfu)}"
    finalists = (
        Simulation(settled(job, candidate), "optimus", candidate, timeline, 0.0)
        for candidate, timeline in ranking.finalists
    )
    plans = [finalist.figures() for finalist in finalists]
    for plan in plans:
        del plan["scheduling_seconds"]
    result = {
        "plans": plans,
        "estimated": len(ranking.estimates),
        "estimate_seconds": ranking.estimate_seconds,
        "dropped": {why: len(group) for why, group in ranking.dropped.items()},
    }
    return json.dumps(result, indent=2)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="optimus-fx", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    simulate = commands.add_parser("simulate", help="predict a job's step time and memory")
    plan = commands.add_parser("plan", help="search for a job's best plans")
    for command, run in ((simulate, _simulate), (plan, _plan)):
        command.set_defaults(run=run)
        command.add_argument("job", type=Path, metavar="JOB", help="a job file")
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument(
            "--profile", type=Path, metavar="FILE", help="measured rates, in place of the job's"
        )

    add = simulate.add_argument
    add("--as", dest="system", type=str.lower, choices=SYSTEMS, default="optimus")
    add("--fill", type=str.lower, choices=FILLS, help="in place of the plan's")
    add("--plan", type=Path, metavar="FILE", help="a plan file, in place of the job's [plan]")
    add(
        "--noise",
        type=_noise,
        metavar="SHARE",
        help="also replay with encoder kernels this far off, such as 0.2",
    )
    add(
        "--timeline",
        type=_timeline,
        action="append",
        metavar="FILE",
        help="write a Perfetto trace (.json) or a picture (.png, .svg, .pdf)",
    )
    add = plan.add_argument
    add(
        "--top",
        type=_top,
        default=5,
        metavar="N",
        help="how many to schedule and show (default: 5)",
    )
    add(
        "--keep",
        type=str.lower,
        nargs="+",
        default=(),
        choices=(*SEARCHED, "microbatch"),
        help="take these from the job instead of searching them",
    )
    add("--save", type=_new_file, metavar="FILE", help="write the best as a plan file")
    return parser


def _noise(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to below 1, not {text}")
    return float(text)


def _top(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_FINALISTS:
        raise argparse.ArgumentTypeError(f"must be from 1 to {_MAX_FINALISTS}, not {text}")
    return int(text)


def _new_file(text: str) -> Path:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return Path(text)


def _timeline(text: str) -> Path:
    try:
        check_path(Path(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)
