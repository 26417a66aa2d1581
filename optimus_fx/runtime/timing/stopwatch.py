"""Times each action of a step where it runs, without making the host wait for a GPU."""

import itertools
import time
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
    """Marks the end of each action. Under `torch.profiler`, it also names a range for each."""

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
        """Returns the seconds from creation to each mark, so the work between calls counts too."""
        first, *others = self._marks
        if self._device.type != "cuda":
            return [mark - first for mark in others]
        others[-1].synchronize()
        return [first.elapsed_time(mark) / 1e3 for mark in others]


def totals_of(step: CompiledStep, rank: int, times: Sequence[float]) -> Totals:
    """Sums a rank's kernels by signature. `times` has the first start, then each action's end."""
    calls = []
    for index, (verb, task) in enumerate(step.actions(rank)):
        if verb == "run":
            signature = step.signatures[task.microbatch or 0][task.index]
            start, end = step.program.times[task]
            calls.append({signature: (times[index + 1] - times[index], end - start)})
    return summed(calls)


def summed(several: Iterable[Totals]) -> Totals:
    totals: dict[int, tuple[float, float]] = {}
    for signature, (measured, predicted) in itertools.chain(*(t.items() for t in several)):
        before = totals.get(signature, (0.0, 0.0))
        totals[signature] = before[0] + measured, before[1] + predicted
    return totals
