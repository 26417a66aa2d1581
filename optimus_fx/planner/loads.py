"""What the estimate knows of a model: totals for each layer, and so for each stage."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from optimus_fx.cost.hardware import Links
from optimus_fx.ir.grid import Grid
from optimus_fx.partitioner.balance import cuts
from optimus_fx.schedule.work import Operation


class Load(NamedTuple):
    """One microbatch through some layers, on one rank: seconds, and then bytes."""

    forward: float
    forward_link: float
    backward: float
    weight_gradients: float
    backward_link: float
    backward_waits: float  # the part of `backward_link` that weight gradients do not hide
    backward_blocks: float  # the part that is exposed if weight gradients are deferred
    kept: float
    owed: float  # what weight gradients hold while they are deferred
    growth: float  # the most that backward adds before it frees
    output: float
    gathered: float
    reduced: float
    resident: float
    optimizer: float  # before it is sharded
    swept: float  # what FSDP moves for each microbatch
    experts: float  # the part of `resident` that EP has divided

    @staticmethod
    def of(operations: Iterable[tuple[int, Operation]], **sizes: float) -> "Load":
        """Sums a layer's operations, given with their indices. `sizes` has the other fields."""
        ops = list(operations)
        seconds = dict.fromkeys(itertools.product("FBW", (False, True)), 0.0)
        kept = dict.fromkeys("FBW", 0)
        for _, op in ops:
            seconds[op.phase, op.is_collective] += op.seconds
            kept[op.phase] += op.kept
        return Load(
            forward=seconds["F", False],
            forward_link=seconds["F", True],
            backward=seconds["B", False],
            weight_gradients=seconds["W", False],
            backward_link=seconds["B", True],
            backward_waits=_waits(ops, "BW"),
            backward_blocks=_waits(ops, "B"),
            kept=kept["F"],
            owed=-kept["W"],
            growth=max(itertools.accumulate((o.kept for _, o in ops if o.phase != "F"), initial=0)),
            **sizes,
        )


def _waits(operations: list[tuple[int, Operation]], phases: str) -> float:
    """Returns how long a rank that runs these phases in order waits for their collectives."""
    ends: dict[int, float] = {}
    clock = link = busy = 0.0
    for index, op in operations:
        if op.phase not in phases:
            continue
        clock = max([clock, *(ends.get(read.producer, 0.0) for read in op.inputs)])
        if op.is_collective:
            link = ends[index] = max(clock, link) + op.seconds
        else:
            clock, busy = clock + op.seconds, busy + op.seconds
    return max(clock, link) - busy


class Layers:
    """A part's layers, in order."""

    def __init__(self, loads: Sequence[Load]) -> None:
        table = torch.tensor(loads, dtype=torch.float64)
        self.count = len(loads)
        self.output_bytes = loads[len(loads) // 2].output
        self.feature_bytes = loads[-1].output
        self.largest_bytes = max(load.resident for load in loads)
        self.growth = max(load.growth for load in loads)
        self._totals = torch.cat([torch.zeros_like(table[:1]), table.cumsum(0)])
        self._costs = [sum(load[:4]) + load.backward_blocks for load in loads]
        self.stages = functools.cache(self._stages)

    def _stages(self, pp: int, chunks: int = 1) -> torch.Tensor:
        """Cuts the layers into stages, and returns a table with each stage's `Load` as a row."""
        return self._totals[cuts(self._costs, pp, chunks)].diff(dim=0)


@dataclass(frozen=True)
class Sketch:
    """A candidate, as the estimate sees it."""

    llm: Grid
    layers: Layers
    encoders: tuple[tuple[Grid, Layers], ...]
    microbatches: int
    replicas: int  # with their CP ranks
    links: Links
    is_frugal: bool
    update_pace: float = 0.0  # the optimizer's seconds for each byte of gradient, if it is modelled


class Columns:
    """Reads sketches into tensors that have a column for each."""

    def __init__(self, sketches: Sequence[Sketch], device: torch.device | None) -> None:
        self.sketches, self._device = sketches, device
        # What a second of a collective costs the kernels that hide it.
        self.price = 1 - 1 / self.each(lambda s: 1 + s.links.tensor.slowdown)

    def each(self, read: Callable[[Sketch], float]) -> torch.Tensor:
        """Returns a vector with what `read` gives for each sketch."""
        values = list(map(read, self.sketches))
        return torch.tensor(values, dtype=torch.float64, device=self._device)

    def loads(self, tables: list[torch.Tensor]) -> Any:
        """Stacks a table for each sketch into one `Load` whose fields are tensors."""
        return Load._make(torch.stack(tables, -1).to(self._device).unbind(-2))

    def count_to(self, count: int) -> torch.Tensor:
        """Returns 0 to `count - 1` as a column, which broadcasts over the candidates."""
        return torch.arange(count, device=self._device)[:, None]

    def ring_seconds(self, holders: torch.Tensor) -> torch.Tensor:
        """Returns the seconds to gather or reduce one byte on a ring of `holders`."""
        return (holders - 1) / holders / self.each(lambda s: s.links.data.bandwidth)

    def send_seconds(self, nbytes: Callable[[Sketch], float]) -> torch.Tensor:
        return self.each(lambda s: s.links.pipeline.send_seconds(nbytes(s)))
