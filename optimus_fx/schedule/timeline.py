"""What the dispatcher returns: when each pipeline rank of a replica does what."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optimus_fx.schedule.filling import Cursor, Policy
from optimus_fx.schedule.stage_passes import COLLECTIVE, Instruction, StagePasses, Transfer
from optimus_fx.schedule.turns import turn_of
from optimus_fx.schedule.work import Operation, Turn, Work


class Event(NamedTuple):
    """An instruction of a cursor, or the slice of it from unit `first` to before `last`."""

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
    start: float
    end: float
    kind: Literal["all-gather", "reduce-scatter"]
    transfer: Transfer
    place: int  # how many of the timeline's events are issued before it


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
    """A simulated step. `events` are in the order of issue, over all pipeline ranks."""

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
        """The pipeline schedule's name, as a plan spells it."""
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

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The order of its exchanges, which other replicas can follow."""
        return tuple(turn_of(x.cursor) for x in self.events if x.instruction.is_exchange)

    def excess(self, memory_limit: int | None) -> int:
        """Returns the bytes by which the fullest rank is over the limit, or 0."""
        return max(self.fullest.peak - memory_limit, 0) if memory_limit else 0

    def in_issue_order(self) -> Iterator[Event | SyncEvent]:
        """Yields the events with the syncs among them, in the order in which they are issued."""
        issued = 0
        for sync in self.syncs:
            yield from self.events[issued : sync.place]
            yield sync
            issued = sync.place
        yield from self.events[issued:]

    def shares(self, part: str) -> list[int]:
        """Returns how many microbatches each copy of a part takes."""
        grid, groups, llm = self.work.grids[part], self.passes.groups[part], self.work.llm
        pipelines = self.policy.shares.get(part, [0] * len(groups))
        counts = [0] * (llm.size // grid.size)
        for group, pipeline in zip(groups, pipelines, strict=True):
            for copy in range(len(group.microbatches)):
                counts[pipeline * grid.copies_per_tp_group(llm) + copy] += 1
        return counts

    def operations(self, event: Event) -> Iterator[tuple[int, int, int, Operation]]:
        """Yields each copy that takes part in an event, its microbatch, index and operation."""
        for copy, index in event.instruction.operations:
            microbatch = event.cursor.microbatches[copy]
            yield copy, microbatch, index, self.work.microbatches[microbatch][index]

    def _memory(self, pp_rank: int) -> Memory:
        llm = encoder = unsharded = encoder_peak = 0
        peak, at_peak = 0, (0, 0, 0)
        for _, _, cursor, position, _, last in self.by_pp_rank[pp_rank]:
            instruction = cursor.instructions[position]
            unsharded += instruction.unsharded
            if llm + encoder + unsharded + (scratch := instruction.scratch) > peak:
                peak = llm + encoder + unsharded + scratch
                own = (llm + scratch, encoder) if cursor.is_llm else (llm, encoder + scratch)
                at_peak = *own, unsharded
            if last < instruction.slicing.units:
                continue
            if cursor.is_llm:
                llm += instruction.kept
            else:
                encoder_peak = max(encoder_peak, encoder + instruction.scratch)
                encoder += instruction.kept
        resident = self.work.resident[pp_rank] if self.work.resident else {}
        activations = {"LLM activations": at_peak[0], "encoder activations": at_peak[1]}
        layers = {"gathered layers": at_peak[2]} if self.work.sweeps else {}
        return Memory(pp_rank, {**resident, **layers, **activations}, encoder_peak)
