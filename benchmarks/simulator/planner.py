"""Times the planner's batched estimate, and compares it with scheduling one plan at a time."""

import argparse
import random
import statistics
import time
from pathlib import Path

from tabulate import tabulate

from optimus_fx.planner.ranking import Ranker, request_of
from optimus_fx.schedule.search import schedule
from optimus_fx.simulator.job_file import read_job
from optimus_fx.simulator.planning import JobSubject, open_space

JOBS = Path(__file__).parents[2] / "examples" / "jobs"
HEADERS = (
    "job",
    "plans",
    "a minute",
    "against one schedule",
    "against the search",
    "median error",
    "9 in 10 within",
)


def compare(path: Path, samples: int) -> tuple[tuple, list[float]]:
    """The sample is drawn from all candidates that fit in memory, good or bad."""
    job = read_job(path)
    space, subject = open_space(job, keep=()), JobSubject(job)
    request = request_of(space.plan, job.cluster.memory)
    ranker = Ranker(subject, request)
    ranker.estimate(space)
    ranking = ranker.ranking([])
    each = ranking.estimate_seconds / len(ranking.estimates)
    fitting = [c for c, own in ranking.estimates.items() if own.least_bytes <= job.cluster.memory]
    seconds, errors = {0.0: 0.0, 1.0: 0.0}, []
    for candidate in random.Random(0).sample(fitting, samples):
        for effort in seconds:
            started = time.perf_counter()
            timeline = schedule(subject.work(candidate), request, effort)
            seconds[effort] += time.perf_counter() - started
        errors.append(abs(ranking.estimates[candidate].seconds / timeline.seconds - 1))
    ratios = (f"{total / samples / each:,.0f}x" for total in seconds.values())
    return (
        path.stem,
        f"{len(ranking.estimates):,}",
        f"{60 / each:,.0f}",
        *ratios,
        *spread(errors),
    ), errors


def spread(errors: list[float]) -> tuple[str, str]:
    return f"{statistics.median(errors):.1%}", f"{statistics.quantiles(errors, n=10)[-1]:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = [JOBS / f"{name}.toml" for name in ("strong-3072", "weak-64", "llava-7b")]
    parser.add_argument("jobs", type=Path, nargs="*", default=defaults)
    parser.add_argument("--samples", type=int, default=30)
    options = parser.parse_args()
    results = [compare(path, options.samples) for path in options.jobs]
    pooled = spread([error for _, errors in results for error in errors])
    print(tabulate([*(row for row, _ in results), ("all", "", "", "", "", *pooled)], HEADERS))


if __name__ == "__main__":
    main()
