"""A schedule as ranks run it: tasks, and the order in which each rank acts on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_fx.ir.grid import AXES, EXCHANGES, LLM, Axis, Collective, Phase

Kind = Literal["compute", "send", "all-gather", "reduce-scatter"] | Collective


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Task:
    """A segment on one rank, or a communication among several (for a send: source, destination).
    Ranks are positions in the LLM's grid.

    `index` is the operation's position in its microbatch (for a send, the producer's), or a
    bucket's in the layout. `needs` are the tasks whose results it reads. A slice of a
    segment covers the units from `span[0]` to before `span[1]`, of `span[2]`.
    """

    kind: Kind
    part: str
    stage: int
    phase: Phase | None
    microbatch: int | None
    index: int
    ranks: tuple[int, ...]
    needs: tuple["Task", ...] = ()
    value: str = ""
    span: tuple[int, int, int] = (0, 1, 1)

    @property
    def is_compute(self) -> bool:
        return self.kind == "compute"

    @property
    def is_exchange(self) -> bool:
        return self.kind in EXCHANGES

    @property
    def axis(self) -> Axis | None:
        return AXES.get(self.kind)

    @property
    def is_slice(self) -> bool:
        return self.span[1] - self.span[0] < self.span[2]

    @property
    def is_llm(self) -> bool:
        return self.part == LLM

    def __repr__(self) -> str:
        when = "" if self.microbatch is None else f"{self.phase}{self.microbatch}"
        kind = "" if self.is_compute else f"{self.kind} "
        return f"{kind}{self.part}:{self.stage}{when}#{self.index}"


class Action(NamedTuple):
    """A rank either runs a segment, starts a communication, or waits for one that it started."""

    verb: Literal["run", "start", "wait"]
    task: Task


@dataclass(frozen=True, eq=False)
class Program:
    """One replica's step. `tasks` lists producers first; `times` are predicted starts and ends.

    `syncs` are the tasks shared with other replicas, in the order in which all must start them.
    """

    tasks: tuple[Task, ...]
    syncs: tuple[Task, ...]
    actions: tuple[tuple[Action, ...], ...]
    times: Mapping[Task, tuple[float, float]]
