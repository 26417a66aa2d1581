"""`optimus-fx simulate`: predicts a job's step."""

import argparse
import json
from pathlib import Path

from optimus_fx.api.commands.options import real
from optimus_fx.clock import collector_paused
from optimus_fx.report.jobs import job_summary
from optimus_fx.report.timelines import before_and_after, check_path, export
from optimus_fx.schedule.replay import seconds_with_noise
from optimus_fx.schedule.search import FILLS
from optimus_fx.simulator.job_file import read_job
from optimus_fx.simulator.simulation import SYSTEMS, simulate

HELP = "predict a job's step time and memory"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", type=Path, metavar="JOB", help="a job file")
    add("--json", action="store_true", help="print JSON")
    add("--profile", type=Path, metavar="FILE", help="measured rates, in place of the job's")
    add("--as", dest="system", type=str.lower, choices=SYSTEMS, default="optimus")
    add("--fill", type=str.lower, choices=FILLS, help="in place of the plan's")
    add("--plan", type=Path, metavar="FILE", help="a plan file, in place of the job's [plan]")
    noise = "also replay with encoder kernels this far off, such as 0.2"
    add("--noise", type=real(below=1), metavar="SHARE", help=noise)
    timeline = "write a Perfetto trace (.json) or a picture (.png, .svg, .pdf)"
    add("--timeline", type=_timeline, action="append", metavar="FILE", help=timeline)


def _timeline(text: str) -> Path:
    try:
        check_path(Path(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)


@collector_paused()
def run(options: argparse.Namespace) -> None:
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
    print(json.dumps(figures, indent=2) if options.json else job_summary(simulation, figures))
