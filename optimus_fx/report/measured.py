"""A real step beside its prediction."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from tabulate import tabulate

from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.program import Task
from optimus_fx.passes.interleave import node_name
from optimus_fx.report.spans import COMPUTE, WAITS, Chart, Span, compute_category
from optimus_fx.runtime.timing.profiling import Measured
from optimus_fx.schedule.bubbles import KINDS

_FOR_ENCODER, _FOR_OTHERS = "for an encoder", "for other ranks to end"


def predicted_times(step: CompiledStep, rank: int) -> Iterator[tuple[float, float]]:
    """Yields each action's start and end. Starts take no time, and a wait is the rank's idling."""
    clock = 0.0
    for verb, task in step.actions(rank):
        start, end = step.program.times[task]
        if verb != "run":
            start, end = clock, max(clock, end) if verb == "wait" else clock
        clock = end
        yield start, end


def profile_summary(measured: Measured, rank: int | None) -> str:
    step, ranks = measured.step, list(measured.times) if rank is None else [rank]
    heading = (
        f"Measured step: {measured.seconds * 1e3:,.1f} ms on {step.device.type}, "
        f"predicted {step.timeline.seconds * 1e3:,.1f} ms.\n"
        f"{measured.tokens / measured.seconds:,.0f} tokens a second. MFU {measured.mfu:.1%}, of "
        f"{measured.peak[0] / 1e12:.3g} TFLOP/s a rank, {measured.peak[1]}."
    )
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for shown in ranks:
        columns = (
            (list(predicted_times(step, shown)), step.timeline.seconds),
            (list(itertools.pairwise(measured.times[shown])), measured.seconds),
        )
        for column, (times, total) in enumerate(columns):
            for category, (start, end) in zip(_categories(step, shown), times, strict=True):
                sums[category][column] += end - start
            sums[_FOR_OTHERS][column] += total - max((end for _, end in times), default=0.0)
    waits = (*KINDS, _FOR_ENCODER, _FOR_OTHERS)
    order = [*sorted(sums.keys() - waits), *(kind for kind in waits if kind in sums)]
    rows = [
        (f"idle: {name}" if name in waits else name, *(1e3 * s / len(ranks) for s in sums[name]))
        for name in order
    ]
    title = "mean a rank" if rank is None else f"rank {rank}"
    table = tabulate(rows, (title, "predicted ms", "measured ms"), floatfmt=".1f")
    reasons = [straggler.reason for straggler in measured.stragglers]
    return "\n\n".join([heading, table, "\n".join(reasons) or "No rank or link is slow."])


def measured_chart(measured: Measured) -> Chart:
    step, spans = measured.step, []
    for row, (rank, times) in enumerate(measured.times.items()):
        columns = step.actions(rank), _categories(step, rank), itertools.pairwise(times)
        for action, category, (start, end) in zip(*columns, strict=True):
            if action.verb != "start":
                track = COMPUTE if action.verb == "run" else WAITS
                spans.append(Span(row, track, category, node_name(*action), start, end))
    return Chart([f"rank {rank}" for rank in measured.times], spans, measured.seconds)


def _categories(step: CompiledStep, rank: int) -> Iterator[str]:
    """Yields what each action computes, or the kind of bubble that it waits in."""
    tasks = [task for _, task in step.actions(rank)]
    of_llm = [i for i, t in enumerate(tasks) if t.is_compute and t.is_llm and t.phase != "W"]
    first, last = (of_llm[0], of_llm[-1]) if of_llm else (0, 0)
    for index, task in enumerate(tasks):
        if task.is_compute:
            yield compute_category(task.is_llm, task.phase)
        else:
            yield _bubble(task, is_before=index < first, is_after=index > last)


def _bubble(task: Task, is_before: bool, is_after: bool) -> str:
    if task.microbatch is None:
        return f"DP {task.kind}"
    if not task.is_llm:
        return _FOR_ENCODER
    if task.axis:
        return task.axis
    return "PP warm-up" if is_before else "PP cool-down" if is_after else "PP wait"
