"""Keeps each trace's analysis, segments and costs, for any mix of microbatches to reuse."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from optimus_fx.capture.cache import MAX_TRACES
from optimus_fx.capture.trace import Trace
from optimus_fx.compiler import analyse, lower_at_lengths, tries_kernels
from optimus_fx.cost.model import CostModel
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.passes.segment import Segment
from optimus_fx.plan import Plan
from optimus_fx.runtime.agreement import fingerprint
from optimus_fx.schedule.work import Operation
from optimus_fx.workload import operations_at, operations_of

_LENGTH_BITS = 3


class Variant(NamedTuple):
    """All that a microbatch's place in a schedule depends on."""

    trace: Trace
    cached: frozenset[str]  # the encoders whose frozen work it skips
    length: int | None  # what it is costed at, if the trace is for any length


def rounded_up(length: int | None) -> int | None:
    """By at most a quarter, so that schedules recur and memory is never underestimated."""
    if length is None:
        return None
    step = 1 << max(length.bit_length() - _LENGTH_BITS, 0)
    return -(-length // step) * step


@dataclass(eq=False)
class Lowered:
    segments: Sequence[Segment]
    others: Sequence[Sequence[Segment]]  # at the trace's other lengths
    is_timed: bool = False

    @functools.cached_property
    def fingerprint(self) -> int:
        return fingerprint(self.segments)


class Lowerings:
    """What it keeps stays right as the `layout` grows. Any other change needs `clear`."""

    def __init__(self, plan: Plan, layout: Layout, costs: CostModel, device: torch.device) -> None:
        self.layout = layout
        self.choices = KernelChoices(device) if tries_kernels(plan, device) else None
        self.analysis = functools.lru_cache(MAX_TRACES)(functools.partial(analyse, plan=plan))
        self._plan, self._costs, self._device = plan, costs, device
        self._lowered = functools.lru_cache(2 * MAX_TRACES)(self._lower)
        self._costed = functools.lru_cache(2 * MAX_TRACES)(self._cost)
        self._operations = functools.lru_cache(4 * MAX_TRACES)(self._at_length)

    def lowered(self, variant: Variant) -> Lowered:
        return self._lowered(variant.trace, variant.cached)

    def operations(self, variants: Sequence[Variant]) -> list[tuple[Operation, ...]]:
        new = [own for own in dict.fromkeys(map(self.lowered, variants)) if not own.is_timed]
        self._costs.calibrate(node for own in new for s in own.segments for node in s.nodes)
        for own in new:
            own.is_timed = True
        return [self._operations(self.lowered(variant), variant) for variant in variants]

    def clear(self) -> None:
        self._lowered.cache_clear()
        self.clear_costs()

    def clear_costs(self) -> None:
        self._costed.cache_clear()
        self._operations.cache_clear()

    def _lower(self, trace: Trace, cached: frozenset[str]) -> Lowered:
        context = self.layout, self._plan, self._device, self.choices
        segments, *others = lower_at_lengths(self.analysis(trace), *context, cached)
        return Lowered(segments, others)

    def _cost(self, lowered: Lowered) -> list[tuple[Operation, ...]]:
        """As well as is known, then by formula at each of the trace's lengths."""
        formulas = CostModel(self._costs.hardware)
        at_lengths = (lowered.segments, *lowered.others) if lowered.others else ()
        return [
            operations_of(lowered.segments, self.layout, self._costs),
            *(operations_of(segments, self.layout, formulas) for segments in at_lengths),
        ]

    def _at_length(self, lowered: Lowered, variant: Variant) -> tuple[Operation, ...]:
        known, *by_formula = self._costed(lowered)
        if variant.length is None or variant.trace.any_length is None:
            return known
        return operations_at(variant.length, known, by_formula, variant.trace.any_length.lengths)
