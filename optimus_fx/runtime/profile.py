"""Times a step's segments where they run: in order, on real weights, with every rank at work."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch.fx import GraphModule

from optimus_fx.compiler import CompiledStep


def time_segments(
    step: CompiledStep, module: GraphModule, run: Callable[[], object]
) -> dict[Hashable, float]:
    """Mean seconds by segment signature. `run()` calls `module`, which must have no slices."""
    synchronize = torch.get_device_module(step.device).synchronize
    marks: list[float] = []

    def mark(*_: object) -> None:
        synchronize()
        marks.append(time.perf_counter())

    def begin(*_: object) -> None:
        if not marks:
            mark()

    hooks = [
        hook
        for segment in module.children()
        for hook in (segment.register_forward_pre_hook(begin), segment.register_forward_hook(mark))
    ]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    # From end to end, so that the graph's own work between segments counts too.
    tasks = (node.meta["action"].task for node in module.graph.nodes if node.op == "call_module")
    times = defaultdict(list)
    for task, start, end in zip(tasks, marks, marks[1:], strict=False):
        times[step.segments[task.microbatch][task.index].signature].append(end - start)
    return {signature: statistics.fmean(own) for signature, own in times.items()}
