"""Times each action of a step where it runs, without making the host wait for a GPU."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.profiler import record_function

from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.program import Action
from optimus_fx.passes.interleave import node_name
from optimus_fx.torch_private import is_profiler_running

# By segment signature, the measured and the predicted seconds of all its calls.
Totals = Mapping[int, tuple[float, float]]


class Stopwatch:
    """Under `torch.profiler`, it also gives each action a range with its node's name."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_ranges = device, is_profiler_running()
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self._device.type != "cuda":
            self._marks.append(time.perf_counter())
            return
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record()

    def __call__(self, action: Action, function: Callable[..., Any], args: list[Any]) -> Any:
        if self._has_ranges:
            with record_function(node_name(*action)):
                result = function(*args)
        else:
            result = function(*args)
        self.mark()
        return result

    def times(self) -> list[float]:
        """Of each mark since its making. From end to end, so that the work between calls counts."""
        first, *others = self._marks
        if self._device.type != "cuda":
            return [mark - first for mark in others]
        others[-1].synchronize()
        return [first.elapsed_time(mark) / 1e3 for mark in others]


def totals_of(step: CompiledStep, rank: int, times: Sequence[float]) -> Totals:
    """`times` has the start of the rank's first action, and the end of each."""
    totals: dict[int, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for (verb, task), (start, end) in zip(
        step.actions(rank), itertools.pairwise(times), strict=True
    ):
        if verb == "run":
            signature = step.signatures[task.microbatch or 0][task.index]
            first, last = step.program.times[task]
            totals[signature] = (
                totals[signature][0] + end - start,
                totals[signature][1] + last - first,
            )
    return dict(totals)


def summed(several: Iterable[Totals]) -> Totals:
    totals: dict[int, tuple[float, float]] = {}
    for signature, (measured, predicted) in itertools.chain(*(one.items() for one in several)):
        before = totals.get(signature, (0.0, 0.0))
        totals[signature] = before[0] + measured, before[1] + predicted
    return totals
