"""What the scheduler is given: the operations of each microbatch, and the ranks they may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optimus_fx.cost.hardware import Links, Slicing
from optimus_fx.ir.grid import LLM, Collective, Grid, Phase


@dataclass(frozen=True)
class Input:
    """A value read from an earlier operation. If it is sent, each rank receives `nbytes`."""

    producer: int
    value: str
    nbytes: int


@dataclass(frozen=True)
class Operation:
    """A segment, or a collective of TP, CP or EP. Every rank of its stage takes part.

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
    def key(self) -> "PassKey":
        return PassKey(self.part, self.stage, self.phase != "F")


class PassKey(NamedTuple):
    part: str
    stage: int
    backward: bool


class Turn(NamedTuple):
    """Stands for the next exchange of a pass."""

    key: PassKey
    microbatches: tuple[int, ...]


class Move(NamedTuple):
    """The all-gather of a unit's weights, or the reduce-scatter of their gradients."""

    unit: str
    reduces: bool = False


Sweeps = Mapping[PassKey, tuple[Move, ...]]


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
class Unit:
    """The buckets of a layer that each pass gathers. Its bytes are those of one rank."""

    gathers: tuple[Sync, ...]
    reductions: tuple[Sync, ...]
    weight_bytes: int
    gradient_bytes: int

    def syncs(self, move: Move) -> tuple[Sync, ...]:
        return self.reductions if move.reduces else self.gathers


@dataclass(frozen=True)
class Work:
    """One step of one replica. Each microbatch lists its operations, producers first.

    `resident` has, for each pipeline rank, the bytes that a rank always holds, by what they are.
    `update_seconds` is the optimizer's time after the step, where that is modelled.
    All replicas must start the reductions in one order. That is the one given, unless
    `reorders_reductions` lets each start when it is ready, because the others will follow. The same
    goes for the exchanges, with `turns` and without. They all come before the reductions. Every
    microbatch makes the moves of all `sweeps`, whichever of the `units` it uses.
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
    units: Mapping[str, Unit] = field(default_factory=dict)
    sweeps: Sweeps = field(default_factory=dict)

    @property
    def llm(self) -> Grid:
        return self.grids[LLM]

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.grids if name != LLM]

    @property
    def swept_encoders(self) -> set[str]:
        """Those whose passes make exchanges, and so run on the same ranks in every replica."""
        return {key.part for key in self.sweeps} - {LLM}

    def with_syncs(self, factor: float) -> "Work":
        """Returns it with the buckets' collectives taking `factor` times as long."""

        def scaled(syncs: tuple[Sync, ...]) -> tuple[Sync, ...]:
            return tuple(replace(sync, seconds=factor * sync.seconds) for sync in syncs)

        def of(owner: Any) -> Any:
            return replace(
                owner, gathers=scaled(owner.gathers), reductions=scaled(owner.reductions)
            )

        return replace(of(self), units={name: of(unit) for name, unit in self.units.items()})

    def distinct(self) -> dict[int, tuple[Operation, ...]]:
        """Returns the microbatches by `id`. Equal ones share a tuple, so each is handled once."""
        return {id(operations): operations for operations in self.microbatches}

    def send_seconds(self, nbytes: int, sender: str, receiver: str, same_pp_rank: bool) -> float:
        """Times a send between parts. A rank of the lower TP degree sends to several receivers."""
        fan_out = self.grids[receiver].tp // self.grids[sender].tp
        if same_pp_rank:
            return max(fan_out - 1, 0) * self.links.tensor.send_seconds(nbytes)
        return max(fan_out, 1) * self.links.pipeline.send_seconds(nbytes)
