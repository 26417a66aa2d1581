"""What the scheduler is given: the operations of each microbatch, and the ranks they may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from optimus_fx.cost.hardware import Links, Slicing

LLM = "llm"

# A stage's weights travel in a few buckets, so that one moves while the layers of another run.
MAX_BUCKETS = 6

Home = tuple[str, int]  # a part and one of its stages

# Forward, backward, and the part of backward that only computes weight gradients.
Phase = Literal["F", "B", "W"]

# Those among tensor-parallel ranks.
Collective = Literal["all-reduce", "tp-all-gather", "tp-reduce-scatter"]


@dataclass(frozen=True)
class Grid:
    """A part's pipeline: `pp` *rows* of `tp` ranks, with `chunks` stages on each row.

    A replica's rank is `row * tp + tp_rank`, and stage `s` is on row `s % pp`.
    """

    pp: int = 1
    tp: int = 1
    chunks: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.tp

    @property
    def stages(self) -> int:
        return self.pp * self.chunks

    def rows(self, llm: "Grid", stage: int) -> range:
        """The LLM's rows that run `stage`: one for each pipeline of this part."""
        return range(stage % self.pp, llm.pp, self.pp)

    def lanes(self, llm: "Grid") -> int:
        """How many copies of this part lie side by side in a row."""
        return llm.tp // self.tp

    def ranks(self, llm: "Grid", row: int, lane: int) -> tuple[int, ...]:
        first = row * llm.tp + lane * self.tp
        return tuple(range(first, first + self.tp))

    def groups(self, llm: "Grid", stage: int) -> list[tuple[int, ...]]:
        """The ranks that run `stage`, for each copy."""
        lanes = range(self.lanes(llm))
        return [self.ranks(llm, row, lane) for row in self.rows(llm, stage) for lane in lanes]


@dataclass(frozen=True)
class Input:
    """A value that an operation takes from an earlier one. If sent, a rank receives `nbytes`."""

    producer: int
    value: str
    nbytes: int


@dataclass(frozen=True)
class Operation:
    """A segment, or a tensor-parallel collective. Every rank of its stage takes part.

    It needs `scratch` more bytes while it runs, and leaves `kept` more, or frees some.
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
    collective: Collective = "all-reduce"  # which, if it is one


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

    `resident` has, for each row, the bytes that a rank holds all the time, by what they are.
    `update_seconds` is the optimizer's time after the step, where that is modelled.
    All replicas must start the reductions in one order. That is the one given, unless
    `reorders_reductions` lets each start when it is ready, because the others will follow.
    """

    grids: Mapping[str, Grid]
    microbatches: tuple[tuple[Operation, ...], ...]
    links: Links
    gathers: tuple[Sync, ...] = ()
    reductions: tuple[Sync, ...] = ()
    resident: tuple[Mapping[str, int], ...] = ()
    update_seconds: float = 0.0
    reorders_reductions: bool = False

    @property
    def llm(self) -> Grid:
        return self.grids[LLM]

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.grids if name != LLM]

    def send_seconds(self, nbytes: int, sender: str, receiver: str, in_one_row: bool) -> float:
        """Between two parts. A narrower part's ranks each send to several of a wider one's."""
        fan_out = self.grids[receiver].tp // self.grids[sender].tp
        if in_one_row:
            return max(fan_out - 1, 0) * self.links.tensor.send_seconds(nbytes)
        return max(fan_out, 1) * self.links.pipeline.send_seconds(nbytes)
