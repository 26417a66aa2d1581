"""What the dispatcher returns: when each row of a replica does what."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_fx.schedule.filling import Choice, Stream
from optimus_fx.schedule.passes import COLLECTIVE, Passes, Step, Transfer
from optimus_fx.schedule.work import Operation, Work


class Event(NamedTuple):
    """A step of a stream, or the slice of it from unit `first` to before `last`."""

    start: float
    end: float
    stream: Stream
    position: int
    first: int
    last: int

    @property
    def step(self) -> Step:
        return self.stream.steps[self.position]

    @property
    def is_compute(self) -> bool:
        return self.step.kind < COLLECTIVE


class SyncEvent(NamedTuple):
    """It is started once `place` events have been."""

    start: float
    end: float
    kind: Literal["all-gather", "reduce-scatter"]
    transfer: Transfer
    place: int


@dataclass(frozen=True)
class Memory:
    """A rank's bytes at its peak, by what they are, and the most that encoders ever hold."""

    row: int
    at_peak: dict[str, int]
    encoder_peak: int

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())


@dataclass(frozen=True, eq=False)
class Timeline:
    """`events` are in the order in which they are issued, over all rows."""

    passes: Passes
    choice: Choice
    events: list[Event]
    syncs: list[SyncEvent]

    @property
    def work(self) -> Work:
        return self.passes.work

    @functools.cached_property
    def seconds(self) -> float:
        ends = [event.end for event in self.events] + [sync.end for sync in self.syncs]
        return max(ends) + self.work.update_seconds

    @property
    def schedule(self) -> str:
        """Its name in a plan."""
        if self.choice.is_zero_bubble:
            return "zero-bubble"
        return "interleaved" if self.work.llm.chunks > 1 else "1f1b"

    @functools.cached_property
    def rows(self) -> list[list[Event]]:
        rows: list[list[Event]] = [[] for _ in range(self.work.llm.pp)]
        for event in self.events:
            rows[event.stream.row].append(event)
        return rows

    @functools.cached_property
    def memory(self) -> list[Memory]:
        return [self._memory(row) for row in range(self.work.llm.pp)]

    @property
    def fullest(self) -> Memory:
        return max(self.memory, key=lambda memory: memory.peak)

    def excess(self, memory_limit: int | None) -> int:
        return max(self.fullest.peak - memory_limit, 0) if memory_limit else 0

    def shares(self, part: str) -> list[int]:
        """How many microbatches each copy of a part takes."""
        grid, gangs = self.work.grids[part], self.passes.gangs[part]
        counts = [0] * (self.work.llm.size // grid.size)
        for gang, pipeline in zip(
            gangs, self.choice.shares.get(part, [0] * len(gangs)), strict=True
        ):
            for lane in range(len(gang.microbatches)):
                counts[pipeline * grid.lanes(self.work.llm) + lane] += 1
        return counts

    def operations(self, event: Event) -> Iterator[tuple[int, int, Operation]]:
        """The lane, microbatch and operation of each member of an event's gang."""
        for lane, index in event.step.operations:
            microbatch = event.stream.microbatches[lane]
            yield lane, microbatch, self.work.microbatches[microbatch][index]

    def _memory(self, row: int) -> Memory:
        llm = encoder = encoder_peak = 0
        peak = 0, 0, 0
        for _, _, stream, position, _, last in self.rows[row]:
            step = stream.steps[position]
            if llm + encoder + step.scratch > peak[0]:
                own = (step.scratch, 0) if stream.is_llm else (0, step.scratch)
                peak = llm + encoder + step.scratch, llm + own[0], encoder + own[1]
            if last < step.slicing.units:
                continue
            if stream.is_llm:
                llm += step.kept
            else:
                encoder_peak = max(encoder_peak, encoder + step.scratch)
                encoder += step.kept
        resident = self.work.resident[row] if self.work.resident else {}
        activations = {"LLM activations": peak[1], "encoder activations": peak[2]}
        return Memory(row, {**resident, **activations}, encoder_peak)
