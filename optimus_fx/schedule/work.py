"""What the scheduler is given: the operations of each microbatch, and the ranks they may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from optimus_fx.cost.hardware import Links, Slicing
from optimus_fx.ir.grid import EXCHANGES, LLM, Collective, Grid, Phase


@dataclass(frozen=True)
class Input:
    """A value read from an earlier operation. If it is sent, each rank receives `nbytes`."""

    producer: int
    value: str
    nbytes: int


@dataclass(frozen=True)
class Operation:
    """A segment, or a collective of TP or EP. Every rank of its stage takes part.

    It needs `scratch` more bytes while it runs, and leaves `kept` more (negative if it frees some).
    """

    part: str
    stage: int
    phase: Phase
    seconds: float
    inputs: tuple[Input, ...] = ()
    is_collective: bool = False
    weights: frozenset[str] = frozenset()
    gradients: frozenset[str] = frozenset()
    kept: int = 0
    scratch: int = 0
    slicing: Slicing = field(default_factory=Slicing)
    label: str = ""
    collective: Collective = "all-reduce"  # its kind, if `is_collective`

    @property
    def is_exchange(self) -> bool:
        return self.is_collective and self.collective in EXCHANGES


class Turn(NamedTuple):
    """Stands for the next exchange of one of the LLM's passes."""

    microbatch: int
    stage: int
    backward: bool


@dataclass(frozen=True)
class Sync:
    """A bucket's all-gather or reduce-scatter. `ranks` of every replica take part."""

    bucket: int
    part: str
    stage: int
    ranks: tuple[int, ...]
    names: frozenset[str]
    seconds: float


@dataclass(frozen=True)
class Work:
    """One step of one replica. Each microbatch lists its operations, producers first.

    `resident` has, for each pipeline rank, the bytes that a rank always holds, by what they are.
    `update_seconds` is the optimizer's time after the step, where that is modelled.
    All replicas must start the reductions in one order. That is the one given, unless
    `reorders_reductions` lets each start when it is ready, because the others will follow. The same
    goes for the exchanges, with `turns` and without. They all come before the reductions.
    """

    grids: Mapping[str, Grid]
    microbatches: tuple[tuple[Operation, ...], ...]
    links: Links
    gathers: tuple[Sync, ...] = ()
    reductions: tuple[Sync, ...] = ()
    resident: tuple[Mapping[str, int], ...] = ()
    update_seconds: float = 0.0
    reorders_reductions: bool = False
    turns: tuple[Turn, ...] | None = None

    @property
    def llm(self) -> Grid:
        return self.grids[LLM]

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.grids if name != LLM]

    def distinct(self) -> dict[int, tuple[Operation, ...]]:
        """Returns the microbatches by `id`. Equal ones share a tuple, so each is handled once."""
        return {id(operations): operations for operations in self.microbatches}

    def send_seconds(self, nbytes: int, sender: str, receiver: str, same_pp_rank: bool) -> float:
        """Times a send between parts. A rank of the lower TP degree sends to several receivers."""
        fan_out = self.grids[receiver].tp // self.grids[sender].tp
        if same_pp_rank:
            return max(fan_out - 1, 0) * self.links.tensor.send_seconds(nbytes)
        return max(fan_out, 1) * self.links.pipeline.send_seconds(nbytes)
