"""Knows which kernels a rank has launched. On a GPU, a kernel's first launch loads it, and that can
block behind a receive that is still waiting. So new kernels first run with no communication."""

import weakref

from optimus_fx.compiler.step import CompiledStep
from optimus_fx.passes.segment import Segment
from optimus_fx.runtime.ranks.world import World


class LaunchedKernels:
    """Sizes within a power of two are taken to launch the same kernels."""

    def __init__(self, world: World) -> None:
        self.matters = world.device.type == "cuda" and world.size > 1
        self._rank = world.rank
        self._ranges: weakref.WeakKeyDictionary[Segment, set[object]] = weakref.WeakKeyDictionary()

    def are_all_in(self, step: CompiledStep) -> bool:
        return all(sizes in self._ranges.get(segment, ()) for segment, sizes in self._of(step))

    def add(self, step: CompiledStep) -> None:
        for segment, sizes in self._of(step):
            self._ranges.setdefault(segment, set()).add(sizes)

    def _of(self, step: CompiledStep) -> set[tuple[Segment, object]]:
        if not self.matters:
            return set()
        ranges = [[tuple(n.bit_length() for n in sizes) for sizes in bound] for bound in step.sizes]
        runs = (task for verb, task in step.actions(self._rank) if verb == "run")
        calls = ((ranges[task.microbatch or 0], step.call(task)) for task in runs)
        return {(call.segment, by_binding[call.scope.binding]) for by_binding, call in calls}
