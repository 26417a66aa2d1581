"""Where work runs: the parts of a model, their stages, and the ranks of each."""

from dataclasses import dataclass
from typing import Literal, get_args

LLM = "llm"

# A stage's weights travel in a few buckets, so that one moves while the layers of another run.
MAX_BUCKETS = 6

Home = tuple[str, int]  # a part and one of its stages

# Forward, backward, and the part of backward that only computes weight gradients.
Phase = Literal["F", "B", "W"]

# The all-to-alls among the replicas that share experts, and the collectives within a TP group.
Exchange = Literal["ep-counts", "ep-dispatch", "ep-combine"]
Collective = Literal["all-reduce", "tp-all-gather", "tp-reduce-scatter"] | Exchange
EXCHANGES = frozenset(get_args(Exchange))


@dataclass(frozen=True)
class Grid:
    """A part's pipeline: `pp` pipeline ranks, each a TP group of `tp` that holds `chunks` stages.

    A rank of the replica is `pp_rank * tp + tp_rank`, and stage `s` is on pipeline rank `s % pp`.
    Each `ep` consecutive replicas divide the experts among them.
    """

    pp: int = 1
    tp: int = 1
    chunks: int = 1
    ep: int = 1

    @property
    def size(self) -> int:
        return self.pp * self.tp

    @property
    def stages(self) -> int:
        return self.pp * self.chunks

    def pp_ranks(self, llm: "Grid", stage: int) -> range:
        """Returns the LLM's pipeline ranks that run `stage`: one for each pipeline of this part."""
        return range(stage % self.pp, llm.pp, self.pp)

    def copies_per_tp_group(self, llm: "Grid") -> int:
        """Returns how many data-parallel copies of this part share one of the LLM's TP groups."""
        return llm.tp // self.tp

    def ranks(self, llm: "Grid", pp_rank: int, copy: int) -> tuple[int, ...]:
        first = pp_rank * llm.tp + copy * self.tp
        return tuple(range(first, first + self.tp))

    def groups(self, llm: "Grid", stage: int) -> list[tuple[int, ...]]:
        """Returns the TP group of each copy that runs `stage`."""
        pp_ranks, copies = self.pp_ranks(llm, stage), range(self.copies_per_tp_group(llm))
        return [self.ranks(llm, pp_rank, copy) for pp_rank in pp_ranks for copy in copies]
