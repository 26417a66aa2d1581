"""The layouts that a plan leaves open."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.plan import Parallel, Plan, divisors


@dataclass(frozen=True)
class Candidate:
    llm: Grid
    encoders: tuple[tuple[str, Grid], ...]
    recompute: str
    microbatch: int = 1  # samples; only jobs choose it

    @property
    def grids(self) -> dict[str, Grid]:
        return {**dict(self.encoders), LLM: self.llm}

    def settle(self, plan: Plan, world_size: int) -> Plan:
        """Returns `plan` with this candidate's choices written into it."""

        def parallel(grid: Grid) -> Parallel:
            return Parallel(world_size // grid.size, grid.pp, grid.tp, grid.ep)

        by_name = {name: parallel(grid) for name, grid in self.encoders}
        # A single layout names no module, so it also serves the model that a job stands for.
        encoder = by_name if len(set(by_name.values())) > 1 else next(iter(by_name.values()), None)
        chosen: Any = {"llm": parallel(self.llm), "encoder": encoder, "chunks": self.llm.chunks}
        return Plan(**vars(plan) | chosen | {"recompute": self.recompute})


@dataclass(frozen=True)
class Space:
    """The candidates that a plan allows. `encoders` has None for each grid that it leaves open."""

    plan: Plan
    world_size: int
    llm_layers: int
    encoders: Mapping[str, Grid | None]
    widest: int = 8  # a searched TP group stays within a server
    microbatches: Sequence[int] = (1,)
    recomputes: Sequence[str] = ("none", "selective", "full")
    eps: Sequence[int] = (1,)  # those that suit the experts

    def __iter__(self) -> Iterator[Candidate]:
        """Yields candidates whose open encoders share one grid. `variations` lets them differ."""
        recomputes = self.recomputes if self.plan.recompute == "auto" else [self.plan.recompute]
        is_open = None in self.encoders.values()
        for llm in self._llm_grids():
            for shared in _within(llm) if is_open else [Grid()]:
                encoders = tuple((name, given or shared) for name, given in self.encoders.items())
                if all(llm.pp % grid.pp == llm.tp % grid.tp == 0 for _, grid in encoders):
                    for others in itertools.product(recomputes, self.microbatches):
                        yield Candidate(llm, encoders, *others)

    def variations(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yields `candidate` with each other grid for one encoder, if several are open."""
        names = [name for name, given in self.encoders.items() if given is None]
        for name in names if len(names) > 1 else ():
            for grid in _within(candidate.llm):
                grids = dict(candidate.encoders) | {name: grid}
                yield replace(candidate, encoders=tuple(grids.items()))

    def _llm_grids(self) -> Iterator[Grid]:
        llm, size = self.plan.llm, self.world_size
        widths = [llm.tp] if llm else [tp for tp in divisors(size) if tp <= self.widest]
        for tp in widths:
            for pp in [llm.pp] if llm else divisors(size // tp):
                eps = [llm.ep] if llm else [ep for ep in self.eps if size // (pp * tp) % ep == 0]
                yield from (
                    Grid(pp, tp, *rest) for rest in itertools.product(self._chunks(pp), eps)
                )

    def _chunks(self, pp: int) -> list[int]:
        """Returns the chunk counts that give no pipeline rank more layers than one chunk does."""
        if self.plan.chunks:
            return [self.plan.chunks]
        if pp == 1 or self.plan.schedule == "1f1b":
            return [1]
        most = self.llm_layers // pp
        even = [count for count in divisors(-(-self.llm_layers // pp)) if count <= max(most, 1)]
        if self.plan.schedule == "interleaved" and most > 1:
            return even[1:] or [most]
        return even


def grid_of(parallel: Parallel | None) -> Grid | None:
    return None if parallel is None else Grid(parallel.pp, parallel.tp)


def _within(llm: Grid) -> list[Grid]:
    return [Grid(pp, tp) for pp in divisors(llm.pp) for tp in divisors(llm.tp)]
