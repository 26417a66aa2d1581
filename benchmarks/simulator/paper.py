"""Sets published results beside the simulator's. docs/simulator.md explains the differences."""

import argparse
import statistics
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from tabulate import tabulate

from optimus_fx import Parallel, Plan
from optimus_fx.cost.hardware import GPUS
from optimus_fx.schedule.replay import seconds_with_noise
from optimus_fx.simulator.job import Job, Transformer
from optimus_fx.simulator.job_file import read_job
from optimus_fx.simulator.simulation import Simulation, simulate

HERE = Path(__file__).parent
PUBLISHED = tomllib.loads((HERE / "published.toml").read_text())
NOISE = 0.2


def example(name: str) -> Job:
    return read_job(HERE.parents[1] / "examples" / "jobs" / f"{name}.toml")


def as_megatron(job: Job, system: str) -> Simulation:
    """At the job's chunks or with none, whichever is faster."""
    options = (simulate(one, system) for one in (job, job.with_plan(chunks=1)))
    return min(options, key=lambda simulation: simulation.timeline.seconds)


def all_systems(job: Job, fills: tuple[str, ...]) -> dict[str, Simulation]:
    baselines = {"megatron": "megatron", "balanced": "megatron-balanced"}
    runs = {name: as_megatron(job, system) for name, system in baselines.items()}
    return runs | {fill: simulate(job.with_plan(fill=fill)) for fill in fills}


def strong_scaling() -> str:
    columns = {}
    for name, paper in PUBLISHED["strong"].items():
        runs = all_systems(example(name), ("none", "coarse", "fine", "full"))
        own = {system: run.timeline.seconds for system, run in runs.items()}
        full = runs["full"].figures()
        noisy = {f: seconds_with_noise(runs[f].timeline, NOISE) for f in ("none", "full")}
        kept = (noisy["none"] - noisy["full"]) / (own["none"] - own["full"])
        columns[name] = {
            "megatron, s": f"{own['megatron']:.2f} ({paper['megatron']})",
            "megatron-balanced, s": f"{own['balanced']:.2f} ({paper['balanced']})",
            "none, s": f"{own['none']:.2f}",
            "coarse, s": f"{own['coarse']:.2f}",
            "fine, s": f"{own['fine']:.2f} ({paper['optimus']})",
            "full, s": f"{own['full']:.2f}",
            "fine against balanced": f"{own['balanced'] / own['fine']:.2f}x "
            f"({paper['balanced'] / paper['optimus']:.2f}x)",
            "full against balanced": f"{own['balanced'] / own['full']:.2f}x",
            "full against fine": f"{own['fine'] / own['full']:.2f}x",
            **{
                f"hidden by {fill}": f"{runs[fill].encoder_hidden:.0%} "
                f"({paper[f'hidden_{fill}']:.0%})"
                for fill in ("coarse", "fine")
            },
            "hidden by full": f"{full['encoder_hidden']:.1%}",
            "in bubbles under fine": f"{runs['fine'].figures()['encoder_in_bubbles']:.0%}",
            "in bubbles under full": f"{full['encoder_in_bubbles']:.0%}",
            "full over bound": f"{own['full'] / full['lower_bound_seconds'] - 1:.1%}",
            f"gain kept at {NOISE:.0%} noise": f"{kept:.0%}",
            "peak GiB: balanced, fine, full": ", ".join(
                f"{runs[one].timeline.fullest.peak / 2**30:.0f}"
                for one in ("balanced", "fine", "full")
            ),
            "scheduling full, measured s": f"{full['scheduling_seconds']:.1f} "
            f"({paper['scheduling']})",
        }
    labels = next(iter(columns.values()))
    rows = [(label, *(column[label] for column in columns.values())) for label in labels]
    return tabulate(rows, ("ours (the paper's)", *columns), disable_numparse=True)


def weak_scaling() -> str:
    paper, rows = PUBLISHED["weak"], []
    for name in paper["jobs"]:
        runs = all_systems(example(name), ("fine", "full"))
        memory = [
            runs[f].timeline.fullest.peak / runs["balanced"].timeline.fullest.peak - 1
            for f in ("fine", "full")
        ]
        rows.append((name, *_speed_ups(runs), ", ".join(f"{more:+.0%}" for more in memory)))
    best = (f"up to {paper[f'best_over_{system}']}x" for system in ("megatron", "balanced"))
    rows.append(("the paper", *best, f"up to {paper['worst_memory_overhead']:+.0%}"))
    return tabulate(
        rows, ("fine, full", "against megatron", "against balanced", "memory over balanced")
    )


def two_encoders() -> str:
    rows = [
        (name, f"{paper}x", *_speed_ups(all_systems(example(name), ("fine", "full"))))
        for name, paper in PUBLISHED["two_encoders"].items()
    ]
    return tabulate(
        rows, ("fine, full", "the paper, against megatron", "against megatron", "against balanced")
    )


def encoder_memory() -> str:
    jobs = {
        "weak-64": example("weak-64"),
        "llava-7b, PP 2, TP 2": example("llava-7b").with_plan(llm=Parallel(pp=2, tp=2), chunks=1),
    }
    counts = 8, 80, 160

    def peak(job: Job, count: int) -> float:
        replicas = job.cluster.gpus // job.plan.llm.replica_size
        run = simulate(replace(job, batch=count * replicas * job.microbatch))
        return run.figures()["peak_encoder_activation_bytes"] / 2**30

    rows = [
        (name, fill, *(peak(job.with_plan(fill=fill), count) for count in counts))
        for name, job in jobs.items()
        for fill in ("coarse", "fine", "full")
    ]
    headers = "encoder GiB", "fill", *(f"{count} microbatches" for count in counts)
    return tabulate(rows, headers, floatfmt=".1f")


def _speed_ups(runs: dict[str, Simulation]) -> Iterator[str]:
    for baseline in ("megatron", "balanced"):
        slow = runs[baseline].timeline.seconds
        yield ", ".join(f"{slow / runs[fill].timeline.seconds:.2f}x" for fill in ("fine", "full"))


def other_jobs() -> str:
    rows = []
    for name in ("qwen3-vl-30b-a3b", "qwen3-vl-235b-a22b", "long-video"):
        job = example(name)
        none, full = (simulate(job.with_plan(fill=fill)).figures() for fill in ("none", "full"))
        seconds = none["step_seconds"], full["step_seconds"], full["lower_bound_seconds"]
        rows.append((name, *seconds, seconds[0] / seconds[1], f"{full['mfu']:.1%}"))
    return tabulate(rows, ("job", "none, s", "full, s", "bound, s", "gain", "MFU"), floatfmt=".2f")


def korthikanti_runs() -> Iterator[tuple[str, float, float]]:
    """Each run's name, published seconds and simulated seconds."""
    for name, run in PUBLISHED["korthikanti"].items():
        hidden, heads = run["hidden"], run["heads"]
        llm = Transformer(
            run["layers"], hidden, heads, heads, 4 * hidden, 2048, 51200, attention="unfused"
        )
        cluster = replace(GPUS["a100-80gb"], gpus=8 * run["pp"])
        for recompute in ("full", "selective"):
            plan = Plan(
                llm=Parallel(pp=run["pp"], tp=8),
                chunks=run["chunks"],
                recompute=recompute,
                sequence_parallel=recompute == "selective",
            )
            job = Job(cluster, llm, {}, run["batch"], run["microbatch"], plan)
            yield f"{name}, {recompute}", run[recompute], simulate(job, "megatron").timeline.seconds


def automodel_jobs() -> Iterator[tuple[str, float, Job]]:
    """Each run's name, published seconds and job."""
    models = PUBLISHED["automodel"]["models"]
    for name, run in PUBLISHED["automodel"]["runs"].items():
        given = {"tokens": run["sequence"], "lora": run.get("lora", 0), "gated": True}
        options = {key: run[key] for key in ("recompute", "sequence_parallel") if key in run}
        plan = Plan(llm=Parallel(**run.get("llm", {})), **options)
        cluster = replace(GPUS["h100-80gb"], gpus=run["gpus"])
        llm = Transformer(**models[run["model"]], **given)
        yield name, run["seconds"], Job(cluster, llm, {}, run["batch"], run["microbatch"], plan)


def automodel_runs(fill: str) -> Iterator[tuple[str, float, float]]:
    for name, seconds, job in automodel_jobs():
        yield name, seconds, simulate(job.with_plan(fill=fill)).timeline.seconds


def errors(runs: Iterable[tuple[str, float, float]]) -> str:
    rows = [(name, theirs, own, f"{own / theirs - 1:+.1%}") for name, theirs, own in runs]
    mean = statistics.fmean(abs(own / theirs - 1) for _, theirs, own, _ in rows)
    table = tabulate(rows, ("run", "published s", "simulated s", "error"), floatfmt=".2f")
    return f"{table}\nMean absolute error: {mean:.1%}."


def assumptions() -> str:
    rates = [asdict(GPUS[name]) for name in ("h100-80gb", "a100-80gb")]
    rows = [
        (key, *(f"{own[key]:g}" for own in rates))
        for key in rates[0]
        if not key.endswith(("gpu", "gpus"))
    ]
    return (
        f"{tabulate(rows, ('', 'h100-80gb', 'a100-80gb'), disable_numparse=True)}\n"
        "The Optimus jobs: H100s, 2,048 encoder tokens a sample, a vocabulary of 51,200 (32,000\n"
        "for LLaMA), flash attention, sequence parallelism and no recomputation. All but `none`\n"
        "overlap DP collectives with the LLM's compute. `megatron` splits the LLM evenly."
    )


SECTIONS = {
    "assumptions": assumptions,
    "strong": strong_scaling,
    "weak": weak_scaling,
    "two-encoders": two_encoders,
    "memory": encoder_memory,
    "other-jobs": other_jobs,
    "korthikanti": lambda: errors(korthikanti_runs()),
    "automodel": lambda: errors(automodel_runs("full")),
    "automodel-unfilled": lambda: errors(automodel_runs("none")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, nargs="+", default=SECTIONS)
    print("Our figures are simulated.")
    for name in parser.parse_args().only:
        print(f"\n{name}\n\n{SECTIONS[name]()}", flush=True)


if __name__ == "__main__":
    main()
