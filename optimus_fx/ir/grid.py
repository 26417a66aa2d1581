"""Where work runs: the parts of a model, their stages, and the ranks of each."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

LLM = "llm"

# A stage's weights travel in a few buckets, so that one moves while the layers of another run.
MAX_BUCKETS = 6

Home = tuple[str, int]  # a part and one of its stages

# Forward, backward, and the part of backward that only computes weight gradients.
Phase = Literal["F", "B", "W"]

# The ranks among which a collective runs. Those of EP and FSDP belong to several replicas.
Axis = Literal["TP", "CP", "EP", "FSDP"]
Collective = Literal[
    "all-reduce",
    "tp-all-gather",
    "tp-reduce-scatter",
    "cp-all-gather",
    "cp-reduce-scatter",
    "ep-counts",
    "ep-dispatch",
    "ep-combine",
    "fsdp-all-gather",
    "fsdp-reduce-scatter",
]
AXES: dict[str, Any] = {kind: kind.split("-")[0].upper() for kind in get_args(Collective)}
AXES["all-reduce"] = "TP"
EXCHANGE_AXES = "EP", "FSDP"
EXCHANGES = frozenset(kind for kind, axis in AXES.items() if axis in EXCHANGE_AXES)


@dataclass(frozen=True)
class Grid:
    """A part's pipeline: `pp` pipeline ranks, each a TP group of `tp` that holds `chunks` stages.

    A *position* in it is `pp_rank * tp + tp_rank`, and stage `s` is on pipeline rank `s % pp`. In
    the LLM's, `cp` ranks have each position, and run one program on their own tokens. Each `ep`
    consecutive replicas of the LLM divide the experts among them. Each `fsdp` of them shard this
    part's weights; with 0, none do.
    """

    pp: int = 1
    tp: int = 1
    chunks: int = 1
    ep: int = 1
    cp: int = 1
    fsdp: int = 0

    @property
    def size(self) -> int:
        """The number of positions."""
        return self.pp * self.tp

    @property
    def replica_size(self) -> int:
        return self.size * self.cp

    @property
    def stages(self) -> int:
        return self.pp * self.chunks

    def pp_ranks(self, llm: "Grid", stage: int) -> range:
        """Returns the LLM's pipeline ranks that run `stage`: one for each pipeline of this part."""
        return range(stage % self.pp, llm.pp, self.pp)

    def copies_per_tp_group(self, llm: "Grid") -> int:
        """Returns how many data-parallel copies of this part share one of the LLM's TP groups."""
        return llm.tp // self.tp

    def shards(self, llm: "Grid", ep: int = 1) -> int:
        """Returns how many ranks FSDP divides a TP shard among, for a weight that `ep` replicas
        divide already. With no FSDP, it is 1."""
        return max(self.copies_per_tp_group(llm) * llm.cp * math.lcm(self.fsdp, ep) // ep, 1)

    def ranks(self, llm: "Grid", pp_rank: int, copy: int) -> tuple[int, ...]:
        first = pp_rank * llm.tp + copy * self.tp
        return tuple(range(first, first + self.tp))

    def groups(self, llm: "Grid", stage: int) -> list[tuple[int, ...]]:
        """Returns the TP group of each copy that runs `stage`."""
        pp_ranks, copies = self.pp_ranks(llm, stage), range(self.copies_per_tp_group(llm))
        return [self.ranks(llm, pp_rank, copy) for pp_rank in pp_ranks for copy in copies]
