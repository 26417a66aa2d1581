"""Where work runs: the parts of a model, their stages, and the ranks of each."""

from dataclasses import dataclass
from typing import Literal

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

    def pp_ranks(self, llm: "Grid", stage: int) -> range:
        """The LLM's rows that run `stage`: one for each pipeline of this part."""
        return range(stage % self.pp, llm.pp, self.pp)

    def copies_per_tp_group(self, llm: "Grid") -> int:
        """How many copies of this part lie side by side in a row."""
        return llm.tp // self.tp

    def ranks(self, llm: "Grid", pp_rank: int, copy: int) -> tuple[int, ...]:
        first = pp_rank * llm.tp + copy * self.tp
        return tuple(range(first, first + self.tp))

    def groups(self, llm: "Grid", stage: int) -> list[tuple[int, ...]]:
        """The ranks that run `stage`, for each copy."""
        copies = range(self.copies_per_tp_group(llm))
        return [
            self.ranks(llm, pp_rank, copy)
            for pp_rank in self.pp_ranks(llm, stage)
            for copy in copies
        ]
