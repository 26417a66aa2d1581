"""What the dispatcher returns: when each row of a replica does what."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_fx.schedule.filling import Cursor, Policy
from optimus_fx.schedule.stage_passes import COLLECTIVE, Instruction, StagePasses, Transfer
from optimus_fx.schedule.work import Operation, Work


class Event(NamedTuple):
    """A step of a stream, or the slice of it from unit `first` to before `last`."""

    start: float
    end: float
    cursor: Cursor
    position: int
    first: int
    last: int

    @property
    def instruction(self) -> Instruction:
        return self.cursor.instructions[self.position]

    @property
    def is_compute(self) -> bool:
        return self.instruction.kind < COLLECTIVE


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

    pp_rank: int
    at_peak: dict[str, int]
    encoder_peak: int

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())


@dataclass(frozen=True, eq=False)
class Timeline:
    """`events` are in the order in which they are issued, over all rows."""

    passes: StagePasses
    policy: Policy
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
        if self.policy.is_zero_bubble:
            return "zero-bubble"
        return "interleaved" if self.work.llm.chunks > 1 else "1f1b"

    @functools.cached_property
    def by_pp_rank(self) -> list[list[Event]]:
        events: list[list[Event]] = [[] for _ in range(self.work.llm.pp)]
        for event in self.events:
            events[event.cursor.pp_rank].append(event)
        return events

    @functools.cached_property
    def memory(self) -> list[Memory]:
        return [self._memory(pp_rank) for pp_rank in range(self.work.llm.pp)]

    @property
    def fullest(self) -> Memory:
        return max(self.memory, key=lambda memory: memory.peak)

    def excess(self, memory_limit: int | None) -> int:
        return max(self.fullest.peak - memory_limit, 0) if memory_limit else 0

    def shares(self, part: str) -> list[int]:
        """How many microbatches each copy of a part takes."""
        grid, groups = self.work.grids[part], self.passes.groups[part]
        counts = [0] * (self.work.llm.size // grid.size)
        for group, pipeline in zip(
            groups, self.policy.shares.get(part, [0] * len(groups)), strict=True
        ):
            for copy in range(len(group.microbatches)):
                counts[pipeline * grid.copies_per_tp_group(self.work.llm) + copy] += 1
        return counts

    def operations(self, event: Event) -> Iterator[tuple[int, int, Operation]]:
        """The lane, microbatch and operation of each member of an event's gang."""
        for copy, index in event.instruction.operations:
            microbatch = event.cursor.microbatches[copy]
            yield copy, microbatch, self.work.microbatches[microbatch][index]

    def _memory(self, pp_rank: int) -> Memory:
        llm = encoder = encoder_peak = 0
        peak = 0, 0, 0
        for _, _, cursor, position, _, last in self.by_pp_rank[pp_rank]:
            instruction = cursor.instructions[position]
            if llm + encoder + instruction.scratch > peak[0]:
                own = (instruction.scratch, 0) if cursor.is_llm else (0, instruction.scratch)
                peak = llm + encoder + instruction.scratch, llm + own[0], encoder + own[1]
            if last < instruction.slicing.units:
                continue
            if cursor.is_llm:
                llm += instruction.kept
            else:
                encoder_peak = max(encoder_peak, encoder + instruction.scratch)
                encoder += instruction.kept
        resident = self.work.resident[pp_rank] if self.work.resident else {}
        activations = {"LLM activations": peak[1], "encoder activations": peak[2]}
        return Memory(pp_rank, {**resident, **activations}, encoder_peak)
