"""Keeps each trace's analysis, segments and costs, for any mix of microbatches to reuse."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from optimus_fx.capture.cache import MAX_TRACES
from optimus_fx.capture.trace import Trace
from optimus_fx.compiler import analyse, lower_at_lengths, tries_kernels
from optimus_fx.cost.model import CostModel
from optimus_fx.lengths import NotGeneral
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.passes.segment import Segment
from optimus_fx.plan import Plan
from optimus_fx.runtime.ranks.agreement import fingerprint
from optimus_fx.schedule.work import Operation
from optimus_fx.workload import operations_at, operations_of

Operations = tuple[Operation, ...]
Costs = list[Operations]  # as well as they are known, then by formula at each of a trace's lengths

_LENGTH_BITS = 3


class Variant(NamedTuple):
    """All that a microbatch's place in a schedule depends on."""

    trace: Trace
    cached: frozenset[str]  # the encoders whose frozen work it skips
    length: int | None  # what it is costed at, if the trace is for any length


class NotLowered(Exception):
    """Why a trace for any length turned out not to lower as one."""

    def __init__(self, reason: str, trace: Trace) -> None:
        super().__init__(reason)
        self.trace = trace


def rounded_up(length: int | None) -> int | None:
    """By at most a quarter, so that costs recur and memory is never underestimated."""
    if length is None:
        return None
    step = 1 << max(length.bit_length() - _LENGTH_BITS, 0)
    return -(-length // step) * step


@dataclass(eq=False)
class Lowered:
    segments: Sequence[Segment]
    others: Sequence[Sequence[Segment]]  # at the rest of the `lengths`
    lengths: Sequence[int]
    costs: Costs = field(default_factory=list)
    _by_length: dict[int, Operations] = field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> int:
        return fingerprint(self.segments)

    def set_costs(self, costs: Costs) -> None:
        self.costs, self._by_length = costs, {}

    def operations(self, length: int | None) -> Operations:
        known, *by_formula = self.costs
        if length is None:
            return known
        if length not in self._by_length:
            self._by_length[length] = operations_at(length, known, by_formula, self.lengths)
        return self._by_length[length]


class Lowerings:
    """What it keeps stays right as the `layout` grows. Any other change needs `clear`."""

    def __init__(self, plan: Plan, layout: Layout, costs: CostModel, device: torch.device) -> None:
        self.layout = layout
        self.choices = KernelChoices(device) if tries_kernels(plan, device) else None
        self.analysis = functools.lru_cache(MAX_TRACES)(functools.partial(analyse, plan=plan))
        self._plan, self._costs, self._device = plan, costs, device
        self._kept: dict[object, Lowered] = {}  # the least recently used comes first

    def lowered(self, variants: Sequence[Variant]) -> list[Lowered]:
        found = []
        for trace, cached, _ in variants:
            known = self._kept.pop((trace, cached), None)
            found.append(known or self._lower(trace, cached))
            self._kept[trace, cached] = found[-1]
        while len(self._kept) > max(MAX_TRACES, len(variants)):
            del self._kept[next(iter(self._kept))]
        return found

    def measure(self, lowered: Sequence[Lowered]) -> list[Costs]:
        self._costs.calibrate(node for own in lowered for s in own.segments for node in s.nodes)
        formulas = CostModel(self._costs.hardware)
        return [
            [
                operations_of(own.segments, self.layout, self._costs),
                *(
                    operations_of(segments, self.layout, formulas)
                    for segments in ((own.segments, *own.others) if own.others else ())
                ),
            ]
            for own in lowered
        ]

    def clear(self) -> None:
        self._kept.clear()

    def clear_costs(self) -> None:
        for own in self._kept.values():
            own.set_costs([])

    def _lower(self, trace: Trace, cached: frozenset[str]) -> Lowered:
        context = self.layout, self._plan, self._device, self.choices
        try:
            segments, *others = lower_at_lengths(self.analysis(trace), *context, cached)
        except NotGeneral as reason:
            raise NotLowered(str(reason), trace) from None
        return Lowered(segments, others, trace.any_length.lengths if trace.any_length else ())
