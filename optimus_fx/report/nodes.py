"""The graph node by node: as traced, and as one rank runs it."""

import functools
import itertools
from collections.abc import Collection, Sequence

from tabulate import tabulate

from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.graphs import is_layer, joined, kernel_name, operations, origin, site, value
from optimus_fx.ir.program import Task
from optimus_fx.partitioner.partition import locate
from optimus_fx.passes.place import place
from optimus_fx.report.measured import predicted_times
from optimus_fx.schedule.bubbles import Bubble, find_bubbles, overlaps

_HEADERS = "node", "part", "stage", "phase", "microbatch", "kernel or collective", "start ms", "ms"


def before_table(
    step: CompiledStep, rank: int | None, parts: Collection[str], microbatch: int
) -> str:
    """Lists the traced kernels, timed as if one device ran the unsharded microbatch."""
    layout, traced = step.layout, step.microbatches[microbatch]
    analysis = traced.analysis
    graph = place(analysis.trace.graph, locate(layout, analysis.flow, analysis.part_of))
    at_position = {analysis.flow.position[node]: inner for node, inner in traced.kernels().items()}
    seconds, rows, clock = functools.cache(step.costs.kernel_seconds), [], 0.0
    for outer in operations(graph):
        at, within = site(outer), origin(outer).module if is_layer(outer) else ""
        groups = layout.parts[at.part].grid.groups(layout.llm, at.stage)
        is_on_rank = rank is None or any(layout.position(rank) in group for group in groups)
        for node in at_position[outer.meta["position"]]:
            duration = 1e3 * seconds(node)
            if is_on_rank and at.part in parts:
                sizes = "x".join(map(str, getattr(value(node), "shape", ())))
                what = at.part, at.stage, "B" if at.backward else "F", microbatch, kernel_name(node)
                module = joined(within, origin(node).module)
                rows.append((node.name, *what, clock, duration, sizes, module))
            clock += duration
    return tabulate(rows, (*_HEADERS, "shape", "module"), floatfmt=".3f")


def after_table(
    step: CompiledStep,
    rank: int,
    parts: Collection[str],
    microbatch: int | None,
    measured: Sequence[float] = (),
) -> str:
    """Lists a rank's actions. A start shows the communication's time, a wait the rank's idling."""
    local = step.layout.position(rank)
    bubbles = find_bubbles(step.order, local // step.layout.llm.tp)
    nodes = (node for node in step.graph(rank).graph_module.graph.nodes if "action" in node.meta)
    rows = []
    for index, (node, span) in enumerate(zip(nodes, predicted_times(step, rank), strict=True)):
        verb, task = node.meta["action"]
        start, end = step.program.times[task] if verb == "start" else span
        if task.part in parts and microbatch in (None, task.microbatch):
            what = _kernels(step, task) if verb == "run" else _collective(verb, task, step, rank)
            where = task.part, task.stage, task.phase, task.microbatch
            spans = [(start, end), *itertools.pairwise(measured[index : index + 2])]
            times = [1e3 * time for first, last in spans for time in (first, last - first)]
            rows.append((node.name, *where, what, *times, _fills(task, bubbles, start, end)))
    beside = ("measured start", "measured ms") if measured else ()
    return tabulate(rows, (*_HEADERS, *beside, "fills"), floatfmt=".3f")


def _kernels(step: CompiledStep, task: Task) -> str:
    assert task.microbatch is not None
    label = step.order.work.microbatches[task.microbatch][task.index].label
    first, last, units = task.span
    return f"{label} ({last - first}/{units})" if task.is_slice else label


def _fills(task: Task, bubbles: list[Bubble], start: float, end: float) -> str | None:
    """Returns the kind of bubble in which an encoder kernel or weight gradient spends longest."""
    if not task.is_compute or (task.is_llm and task.phase != "W"):
        return None
    met = sorted(overlaps(bubbles, start, end), key=lambda overlap: overlap[1])
    return met[-1][0].kind if met else None


def _collective(verb: str, task: Task, step: CompiledStep, rank: int) -> str:
    if task.kind != "send":
        return f"{verb} {task.kind}"
    sender, receiver = (step.layout.rank_at(position, rank) for position in task.ranks)
    return f"{verb} send to {receiver}" if sender == rank else f"{verb} receive from {sender}"
