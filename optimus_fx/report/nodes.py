"""The graph node by node: as traced, and as one rank runs it."""

from collections.abc import Collection

from tabulate import tabulate
from torch.fx import Node

from optimus_fx.compiler import CompiledStep
from optimus_fx.cost.kernels import flops, traffic
from optimus_fx.graphs import kernel_name, operations, origin, site, value
from optimus_fx.partitioner.partition import locate
from optimus_fx.passes.place import place
from optimus_fx.schedule.bubbles import fillings, find_bubbles
from optimus_fx.schedule.program import Task

_HEADERS = (
    "node",
    "part",
    "stage",
    "phase",
    "microbatch",
    "kernel or collective",
    "start ms",
    "ms",
)
_KERNELS_SHOWN = 3


def before_table(
    step: CompiledStep, rank: int | None, parts: Collection[str], microbatch: int
) -> str:
    """Times are those of one device running the unsharded microbatch."""
    layout, analysis = step.layout, step.analyses[microbatch]
    graph = place(analysis.trace.graph, locate(layout, analysis.flow, analysis.part_of))
    rows, clock = [], 0.0
    for node in operations(graph):
        at, duration = site(node), 1e3 * step.costs.kernel_seconds(node)
        groups = layout.parts[at.part].grid.groups(layout.llm, at.stage)
        if at.part in parts and (rank is None or any(rank % layout.llm.size in g for g in groups)):
            sizes = "x".join(map(str, getattr(value(node), "shape", ())))
            what = at.part, at.stage, "B" if at.backward else "F", microbatch, kernel_name(node)
            rows.append((node.name, *what, clock, duration, sizes, origin(node).module))
        clock += duration
    return tabulate(rows, (*_HEADERS, "shape", "module"), floatfmt=".3f")


def after_table(
    step: CompiledStep, rank: int, parts: Collection[str], microbatch: int | None
) -> str:
    """A start shows the communication's own time; a wait, how long the rank idles in it."""
    program, local = step.program, rank % step.layout.llm.size
    overlaps = sorted(
        fillings(program, local, find_bubbles(program, local)), key=lambda item: item[2]
    )
    filled = {task: bubble.kind for task, bubble, _ in overlaps}
    rows, clock = [], 0.0
    for node in step.graph_module(rank).graph.nodes:
        if "action" not in node.meta:
            continue
        verb, task = node.meta["action"]
        start, end = program.times[task]
        if verb == "wait":
            start, end = clock, max(clock, end)
        clock = clock if verb == "start" else end
        if task.part in parts and microbatch in (None, task.microbatch):
            what = _kernels(step, task) if verb == "run" else _collective(verb, task, local, rank)
            where = task.part, task.stage, task.phase, task.microbatch
            rows.append(
                (node.name, *where, what, 1e3 * start, 1e3 * (end - start), filled.get(task))
            )
    return tabulate(rows, (*_HEADERS, "fills"), floatfmt=".3f")


def _kernels(step: CompiledStep, task: Task) -> str:
    """A segment's heaviest kernels."""
    assert task.microbatch is not None
    nodes = step.segments[task.microbatch][task.index].nodes

    def weight(node: Node) -> tuple[float, bool, int]:
        return flops(node), kernel_name(node).startswith("triton."), traffic(node)

    working = sorted(filter(traffic, nodes), key=weight, reverse=True) or nodes
    names = [kernel_name(node).replace("_scaled_dot_product_", "") for node in working]
    shown = list(dict.fromkeys(names))[:_KERNELS_SHOWN]
    others = sum(name not in shown for name in names)
    return ", ".join(shown) + (f" +{others}" if others else "")


def _collective(verb: str, task: Task, local: int, rank: int) -> str:
    if task.kind != "send":
        return f"{verb} {task.kind}"
    sender, receiver = (rank - local + member for member in task.ranks)
    return f"{verb} send to {receiver}" if sender == rank else f"{verb} receive from {sender}"
