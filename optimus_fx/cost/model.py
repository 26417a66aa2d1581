"""Predicts durations: from a kernel's measured time if there is one, else from its formula."""

import time
from collections import Counter
from collections.abc import Hashable, Iterable

import torch
from torch.fx import Node
from torch.fx.node import Argument, map_arg

from optimus_fx.cost.hardware import Hardware
from optimus_fx.cost.kernels import flops, traffic
from optimus_fx.cost.measure import can_measure, time_kernel
from optimus_fx.graphs import is_view, value

_CALIBRATION_SECONDS = 1.5


class CostModel:
    """With a `device`, `calibrate` times kernels on it. Without, it does nothing."""

    def __init__(self, hardware: Hardware, device: torch.device | None = None) -> None:
        self.hardware = hardware
        self.profile: dict[Hashable, float] = {}  # whole segments, as timed in a step
        self._device = device
        self._measured: dict[Hashable, float] = {}
        # Measured and predicted totals, for kernels with and without FLOPs.
        self._totals = {True: [0.0, 0.0], False: [0.0, 0.0]}

    @property
    def basis(self) -> str:
        if self._device is None:
            return f"formulas with assumed rates for {self.hardware.name}"
        if self.profile:
            return f"a measured profile of segments and links on {self._device.type}"
        return f"formulas corrected by timing kernels and links on {self._device.type}"

    def kernel_seconds(self, node: Node) -> float:
        if is_view(node):
            return self.hardware.launch_seconds / 2
        if (seconds := self._measured.get(_key(node))) is not None:
            return seconds
        measured, predicted = self._totals[flops(node) > 0]
        return self._formula_seconds(node) * (measured / predicted if predicted else 1.0)

    def segment_seconds(self, signature: Hashable, nodes: Iterable[Node]) -> float:
        return self.profile.get(signature) or sum(map(self.kernel_seconds, nodes))

    def calibrate(self, nodes: Iterable[Node]) -> None:
        """Time the distinct kernels that matter most, for a second or two."""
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
        return self.hardware.kernel_seconds(flops(node), traffic(node))


def _key(node: Node) -> Hashable:
    def describe(item: Node) -> Argument:
        return value(item).shape, value(item).stride(), value(item).dtype

    return node.target, repr(map_arg((node.args, node.kwargs), describe))
