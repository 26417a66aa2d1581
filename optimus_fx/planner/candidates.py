"""The layouts that a plan leaves open."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from optimus_fx.files.plans import HOST
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.plan import Parallel, Plan, divisors

_DEEPEST_SHARDED = 4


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

        by_name = {name: parallel_of(grid, self.llm, world_size) for name, grid in self.encoders}
        # A single layout names no module, so it also serves the model that a job stands for.
        encoder = by_name if len(set(by_name.values())) > 1 else next(iter(by_name.values()), None)
        llm = parallel_of(self.llm, self.llm, world_size)
        chosen: Any = {"llm": llm, "encoder": encoder, "chunks": self.llm.chunks}
        return Plan(**vars(plan) | chosen | {"recompute": self.recompute})


@dataclass(frozen=True)
class Space:
    """The candidates that a plan allows. `encoders` has None for each grid that it leaves open,
    which then has the LLM's FSDP."""

    plan: Plan
    world_size: int
    llm_layers: int
    encoders: Mapping[str, Grid | Parallel | None]
    host: int  # its ranks
    widest: int = 8  # a searched TP group stays within a server
    microbatches: Sequence[int] = (1,)
    recomputes: Sequence[str] = ("none", "selective", "full")
    eps: Sequence[int] = (1,)  # those that suit the experts
    cps: Sequence[int] = (1,)

    def __iter__(self) -> Iterator[Candidate]:
        """Yields candidates whose open encoders share one grid. `variations` lets them differ."""
        recomputes = self.recomputes if self.plan.recompute == "auto" else [self.plan.recompute]
        is_open = None in self.encoders.values()
        for llm in self._llm_grids():
            if (fixed := self._fixed_encoders(llm)) is None:
                continue
            for shared in _within(llm) if is_open else [Grid()]:
                encoders = tuple((name, given or shared) for name, given in fixed.items())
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

    def _fixed_encoders(self, llm: Grid) -> dict[str, Grid | None] | None:
        """Returns None if an encoder's `fsdp` does not divide these replicas."""
        grids = {
            name: grid_of(x, llm, self.world_size, self.host) if isinstance(x, Parallel) else x
            for name, x in self.encoders.items()
        }
        replicas = self.world_size // llm.replica_size
        return None if any(x and x.fsdp and replicas % x.fsdp for x in grids.values()) else grids

    def _llm_grids(self) -> Iterator[Grid]:
        for llm in [self.plan.llm] if self.plan.llm else self._llm_degrees():
            grid = grid_of(llm, llm, self.world_size, self.host)
            yield from (replace(grid, chunks=chunks) for chunks in self._chunks(llm.pp))

    def _llm_degrees(self) -> Iterator[Parallel]:
        size = self.world_size
        widths = (tp for tp in divisors(size) if tp <= self.widest)
        for tp, cp in itertools.product(widths, self.cps):
            for pp in () if size % (tp * cp) else divisors(size // (tp * cp)):
                replicas, sharding = size // (pp * tp * cp), list[Any]([False])
                # FSDP's traffic grows with the microbatches, of which a deep pipeline needs many.
                if replicas * cp > 1 and pp <= _DEEPEST_SHARDED:
                    sharding += [True, *[HOST] * (pp * tp * cp < self.host < size)]
                eps = (ep for ep in self.eps if replicas % ep == 0)
                for ep, fsdp in itertools.product(eps, sharding):
                    yield Parallel(None, pp, tp, ep, cp, fsdp)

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


def grid_of(parallel: Parallel, llm: Grid | Parallel, world_size: int, host: int) -> Grid:
    """Counts the replicas that `parallel.fsdp` stands for, with `host` ranks on each host."""
    replicas = world_size // llm.replica_size
    fsdp: Any = replicas if parallel.fsdp is True else parallel.fsdp or 0
    if fsdp == HOST:
        fsdp = math.gcd(replicas, max(host // llm.replica_size, 1))
    return Grid(parallel.pp, parallel.tp, 1, parallel.ep, parallel.cp, fsdp)


def parallel_of(grid: Grid, llm: Grid, world_size: int) -> Parallel:
    names: dict[int, Any] = {0: False, 1: HOST, world_size // llm.replica_size: True}
    degrees = grid.pp, grid.tp, grid.ep, grid.cp, names.get(grid.fsdp, grid.fsdp)
    return Parallel(world_size // grid.replica_size, *degrees)


def _within(llm: Grid) -> list[Grid]:
    return [Grid(pp, tp, fsdp=llm.fsdp) for pp in divisors(llm.pp) for tp in divisors(llm.tp)]
