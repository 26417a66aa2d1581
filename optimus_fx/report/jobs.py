"""A simulated job on one screen."""

from typing import Any

from tabulate import tabulate

from optimus_fx.planner.candidates import parallel_of
from optimus_fx.report.bubbles import bubble_table, schedule_name
from optimus_fx.simulator.simulation import Simulation
from optimus_fx.words import in_bytes


def job_summary(simulation: Simulation, figures: dict[str, Any]) -> str:
    job, timeline, plan = simulation.job, simulation.timeline, figures["plan"]
    gpus = job.cluster.gpus
    heading = (
        f"{gpus:,} x {job.cluster.gpu} as {simulation.system}; all figures are simulated.\n"
        f"{plan['microbatches']} microbatches of {job.microbatch} a replica, "
        f"{schedule_name(timeline)}, fill={plan['fill']!r}, recompute={plan['recompute']!r}."
    )
    grids, columns = (
        timeline.work.grids,
        ["part", "dp", "pp", "tp", *["ep"] * bool(job.llm.experts)],
    )
    columns += ["cp"] * (timeline.work.llm.cp > 1) + ["fsdp"] * any(x.fsdp for x in grids.values())
    parallels = {name: parallel_of(x, timeline.work.llm, gpus) for name, x in grids.items()}
    parts = [(name, *map(vars(x).get, columns[1:])) for name, x in parallels.items()]
    seconds, bound = figures["step_seconds"], figures["lower_bound_seconds"]
    verdict = "" if figures["fits"] else f", MORE THAN the GPU's {in_bytes(job.cluster.memory)}"
    lines = [
        ("step", f"{seconds:.4g} s"),
        ("lower bound", f"{bound:.4g} s (the step is {seconds / bound - 1:.1%} longer)"),
        ("MFU", f"{figures['mfu']:.1%}"),
        *[("encoder hidden", f"{figures['encoder_hidden']:.1%}")] * bool(job.encoders),
        ("peak memory", in_bytes(figures["peak_memory_bytes"]) + verdict),
        *((f"  {name}", in_bytes(size)) for name, size in figures["peak_memory"].items() if size),
        ("scheduled in", f"{figures['scheduling_seconds']:.1f} s"),
    ]
    if "noisy_step_seconds" in figures:
        lines.insert(1, ("step with noise", f"{figures['noisy_step_seconds']:.4g} s"))
    sections = (
        heading,
        tabulate(parts, columns),
        "\n".join(f"{name:<24}{text}" for name, text in lines),
        bubble_table(timeline, range(len(timeline.by_pp_rank))),
    )
    return "\n\n".join(sections)
