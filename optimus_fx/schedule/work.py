"""What the scheduler is given: the operations of each microbatch, and the ranks they may use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

LLM = "llm"

Home = tuple[str, int]  # a part and one of its stages

# Forward, backward, and the part of backward that only computes weight gradients.
Phase = Literal["F", "B", "W"]


@dataclass(frozen=True)
class Grid:
    """A part's pipeline: `pp` stages of `tp` ranks. A replica's rank is `stage * tp + tp_rank`."""

    pp: int = 1
    tp: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.tp

    def pipelines(self, llm: "Grid") -> int:
        """How many copies of this pipeline tile one replica of the LLM."""
        return llm.size // self.size

    def groups(self, llm: "Grid", stage: int) -> list[tuple[int, ...]]:
        """The ranks that run `stage`, for each copy."""
        return [
            tuple(range(first, first + self.tp))
            for llm_stage in range(stage, llm.pp, self.pp)
            for first in range(llm_stage * llm.tp, (llm_stage + 1) * llm.tp, self.tp)
        ]


@dataclass(frozen=True)
class Input:
    """A value that an operation takes from an earlier one, and its cost if it has to be sent."""

    producer: int
    value: str
    send_seconds: float


@dataclass(frozen=True)
class Operation:
    """A segment, or a tensor-parallel all-reduce. Every rank of its stage takes part."""

    part: str
    stage: int
    phase: Phase
    seconds: float
    inputs: tuple[Input, ...] = ()
    is_all_reduce: bool = False
    weights: frozenset[str] = frozenset()
    gradients: frozenset[str] = frozenset()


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
    """One step of one replica. Each microbatch lists its operations, producers first."""

    grids: Mapping[str, Grid]
    microbatches: tuple[tuple[Operation, ...], ...]
    gathers: tuple[Sync, ...] = ()
    reductions: tuple[Sync, ...] = ()

    @property
    def llm(self) -> Grid:
        return self.grids[LLM]
