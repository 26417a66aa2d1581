"""Predicts durations: from a kernel's measured time if there is one, else from its formula."""

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node
from torch.fx.node import Argument, map_arg

from optimus_fx.cost.hardware import Hardware, Links
from optimus_fx.cost.kernels import demands, flops
from optimus_fx.cost.measure import can_measure, time_kernel
from optimus_fx.ir.graphs import is_view, value

_CALIBRATION_SECONDS = 1.5


@dataclass(frozen=True)
class Correction:
    """Ratios of measured to predicted time: for each segment's signature, and over all segments."""

    ratios: Mapping[int, float] = field(default_factory=dict)
    overall: float = 1.0

    @staticmethod
    def of(totals: Mapping[int, tuple[float, float]]) -> "Correction":
        """`totals` maps each signature to its measured and its predicted seconds."""
        known = {key: pair for key, pair in totals.items() if all(pair)}
        measured, predicted = (sum(pair[side] for pair in known.values()) for side in (0, 1))
        ratios = {key: pair[0] / pair[1] for key, pair in known.items()}
        return Correction(ratios, measured / predicted if known else 1.0)

    def __getitem__(self, signature: int) -> float:
        return self.ratios.get(signature, self.overall)

    def distance(self, other: "Correction", totals: Mapping[int, tuple[float, float]]) -> float:
        """The share of the measured time on which two corrections disagree."""
        apart = sum(abs(self[key] - other[key]) * pair[1] for key, pair in totals.items())
        return apart / (sum(pair[0] for pair in totals.values()) or 1.0)


@dataclass(frozen=True)
class Timings:
    """Everything measured that a schedule depends on. A segment that is not listed is taken to
    last `scale` times the sum of its kernels."""

    links: Links
    segments: Mapping[int, float]  # seconds, by signature
    scale: float

    def corrected(self, correction: Correction) -> "Timings":
        segments = {key: seconds * correction[key] for key, seconds in self.segments.items()}
        return Timings(self.links, segments, self.scale * correction.overall)


class CostModel:
    """Times kernels on its `device` in `calibrate`. With no device it uses formulas alone."""

    def __init__(self, hardware: Hardware, device: torch.device | None = None) -> None:
        self.hardware = hardware
        self.is_profiled = False
        self._segments: dict[int, float] = {}  # each keeps its first estimate, until corrected
        self._scale = 1.0
        self._device = device
        self._measured: dict[Hashable, float] = {}
        # Measured and predicted totals, for kernels with and without FLOPs.
        self._totals = {True: [0.0, 0.0], False: [0.0, 0.0]}

    @property
    def timings(self) -> Timings:
        return Timings(self.hardware.links, dict(self._segments), self._scale)

    @timings.setter
    def timings(self, timings: Timings) -> None:
        self.hardware = replace(self.hardware, links=timings.links)
        self._segments, self._scale = dict(timings.segments), timings.scale
        self.is_profiled = timings.scale != 1.0

    @property
    def basis(self) -> str:
        if self.is_profiled:
            return "a measured profile of segments and links"
        if self._device is None:
            return f"formulas with assumed rates for {self.hardware.name}"
        return f"formulas corrected by timing kernels and links on {self._device.type}"

    def kernel_seconds(self, node: Node) -> float:
        if is_view(node):
            return self.hardware.view_seconds
        if (seconds := self._measured.get(_key(node))) is not None:
            return seconds
        measured, predicted = self._totals[flops(node) > 0]
        return self._formula_seconds(node) * (measured / predicted if predicted else 1.0)

    def segment_seconds(self, signature: int, nodes: Iterable[Node]) -> float:
        if signature not in self._segments:
            self._segments[signature] = self._scale * sum(map(self.kernel_seconds, nodes))
        return self._segments[signature]

    def learn_segments(self, seconds: Mapping[int, float]) -> None:
        """Adopts another rank's estimates, so that both schedule alike."""
        self._segments.update(seconds)

    def calibrate(self, nodes: Iterable[Node]) -> None:
        """Times the distinct kernels that matter most, for a second or two."""
        if self._device is None:
            return
        examples: dict[Hashable, Node] = {}
        counts: Counter[Hashable] = Counter()
        for node in nodes:
            if can_measure(node, self._device) and (key := _key(node)) not in self._measured:
                examples[key] = node
                counts[key] += 1
        weight = {key: counts[key] * self._formula_seconds(node) for key, node in examples.items()}
        deadline = time.perf_counter() + _CALIBRATION_SECONDS
        for key in sorted(examples, key=weight.__getitem__, reverse=True):
            node = examples[key]
            if self.kernel_seconds(node) > deadline - time.perf_counter():
                continue
            if (seconds := time_kernel(node, self._device)) is not None:
                self._measured[key] = seconds
                totals = self._totals[flops(node) > 0]
                totals[0] += counts[key] * seconds
                totals[1] += weight[key]

    def _formula_seconds(self, node: Node) -> float:
        return self.hardware.kernel_seconds(*demands(node))


def _key(node: Node) -> Hashable:
    def describe(arg: Node) -> Argument:
        return value(arg).shape, value(arg).stride(), value(arg).dtype

    return node.target, repr(map_arg((node.args, node.kwargs), describe))
