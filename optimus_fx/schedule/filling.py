"""Turns a choice into *streams* for the dispatcher: passes with a row, a deadline and followers.

Deadlines are times on the *nominal* clock: that of the LLM's pipeline with no encoder.
"""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.pipeline import Pipeline, Slot
from optimus_fx.schedule.stage_passes import (
    Instruction,
    MicrobatchGroup,
    PassKey,
    StagePass,
    StagePasses,
)

# For each encoder, the pipeline that takes each gang.
Shares = Mapping[str, tuple[int, ...]]
_NO_PASS = StagePass(())


@dataclass(frozen=True)
class Policy:
    """One point of the search.

    spare: see `Pipeline`.
    window: encoders run at most this many microbatches ahead of those that the LLM has in flight.
    lead: an encoder's forward outranks the LLM from this many times its length before it is needed.
    room: weight gradients are put off while a row's LLM activations are within this many times
        what the fullest row needs anyway. With None they run in their turn.
    ahead: whether later passes of the LLM may fill a bubble too, within the same room.
    stretch: a kernel goes into a bubble of known length if it is at most this many times as long.
    slices: whether a longer one is cut to fit.
    is_zero_bubble: whether `spare` and `room` are those of that schedule.
    """

    fill: str
    shares: Shares
    extra_warm_up: int = 0
    window: int = 0
    encoder_lead: float = 1.0
    activation_budget: float | None = None
    llm_runs_ahead: bool = False
    max_overrun: float = 2.0
    slices: bool = False
    is_zero_bubble: bool = False

    @property
    def is_bounded(self) -> bool:
        """The lower levels run all the encoders' forwards first."""
        return self.fill in ("fine", "full")


class Cursor:
    """A pass of a gang, and the dispatcher's progress through it."""

    __slots__ = (
        *("key", "is_llm", "microbatches", "pp_rank", "instructions", "deadline", "kept"),
        *("sends", "followers", "missing", "arrival", "llm_arrival"),
        *("position", "stop", "units_done", "ready", "ends", "is_deferred"),
    )

    def __init__(
        self,
        key: PassKey,
        microbatches: tuple[int, ...],
        pp_rank: int,
        instructions: tuple[Instruction, ...],
    ) -> None:
        self.key, self.microbatches, self.pp_rank, self.instructions = (
            key,
            microbatches,
            pp_rank,
            instructions,
        )
        self.is_llm = key.part == LLM
        self.deadline = math.inf
        self.kept = 0  # the bytes that it leaves, until the dispatcher has allowed for them
        self.sends: dict[int, tuple[float, list[Cursor]]] = {}  # by position: seconds, receivers
        self.followers: list[Cursor] = []  # they wait for its end
        self.missing = 0
        self.arrival = self.llm_arrival = 0.0  # of all that it waits for, and of the LLM's messages
        self.position, self.stop, self.units_done = 0, len(instructions), 0
        self.ready = math.inf
        self.ends = {-1: 0.0}  # of its collectives, by position
        self.is_deferred = False

    def then(self, follower: "Cursor") -> None:
        self.followers.append(follower)
        follower.missing += 1


@dataclass(frozen=True)
class Cursors:
    """Each row runs its backbone in order. The fillers are the encoders' passes."""

    llm_orders: list[list[Cursor]]
    fillers: list[Cursor]
    needed_bytes: list[int]  # each row's LLM activations at their peak, with all in order


class LlmOnly:
    """The LLM's pipeline by itself."""

    def __init__(self, passes: StagePasses, extra_warm_up: int) -> None:
        work, groups = passes.work, passes.groups[LLM]
        self.pipeline = Pipeline(work.llm.pp, work.llm.chunks, len(groups), extra_warm_up)
        sent = [
            message.value.nbytes
            for one in groups[0].passes.values()
            for position in one.sends
            for message in one.instructions[position].messages
            if message.to.part == LLM
        ]
        send = work.send_seconds(max(sent), LLM, LLM, same_pp_rank=False) if sent else 0.0

        def pass_of(slot: Slot) -> StagePass:
            key = PassKey(LLM, slot.stage, slot.backward)
            return groups[slot.microbatch].passes.get(key, _NO_PASS)

        def needed(own: list[StagePass]) -> int:
            before = itertools.accumulate((one.kept for one in own), initial=0)
            return max(held + one.peak for held, one in zip(before, own, strict=False))

        self.needed_bytes = [needed(list(map(pass_of, order))) for order in self.pipeline.orders]
        self.times = self.pipeline.times(lambda slot: pass_of(slot).seconds, send)
        self.seconds = max(end for _, end in self.times.values())


class CursorBuilder:
    def __init__(self, passes: StagePasses) -> None:
        self.passes = passes
        self.llm_only: Callable[[int], LlmOnly] = functools.cache(
            functools.partial(LlmOnly, passes)
        )

    def build(self, policy: Policy) -> Cursors:
        work, llm_only = self.passes.work, self.llm_only(policy.extra_warm_up)
        of_microbatch: dict[tuple[int, PassKey], Cursor] = {}
        made: list[tuple[Cursor, StagePass]] = []
        for part, groups in self.passes.groups.items():
            for index, group in enumerate(groups):
                pipeline = 0 if part == LLM else policy.shares[part][index]
                for key, one in group.passes.items():
                    pp_rank = work.grids[part].pp_ranks(work.llm, key.stage)[pipeline]
                    cursor = Cursor(key, group.microbatches, pp_rank, one.instructions)
                    of_microbatch.update({(member, key): cursor for member in group.microbatches})
                    cursor.kept = one.kept
                    made.append((cursor, one))
        for cursor, one in made:
            self._connect(cursor, one, of_microbatch)

        llm_orders = [
            list(_llm_order(llm_only, pp_rank, of_microbatch)) for pp_rank in range(work.llm.pp)
        ]
        fillers = [cursor for cursor, _ in made if not cursor.is_llm]
        cursors = Cursors(llm_orders, fillers, llm_only.needed_bytes)
        for part in work.encoders:
            own = self.passes.groups[part]
            _set_deadlines(own, llm_only, policy, of_microbatch)
            if policy.is_bounded:
                _bound(own, llm_only.pipeline.depth + policy.window, llm_orders, of_microbatch)
        if not policy.is_bounded:
            self._keep_apart(cursors, policy.fill)
        return cursors

    def _connect(
        self, cursor: Cursor, one: StagePass, of_microbatch: Mapping[tuple[int, PassKey], Cursor]
    ) -> None:
        part, stage, backward = cursor.key
        follower = of_microbatch.get((cursor.microbatches[0], PassKey(part, stage, True)))
        if follower and not backward:
            cursor.then(follower)
        for position in one.sends:
            receivers: dict[Cursor, None] = {}
            # Within a part, each lane has its own link. The LLM's ranks take all lanes' in turn.
            seconds: dict[int, float] = defaultdict(float)
            for copy, to, value in one.instructions[position].messages:
                receiver = of_microbatch[cursor.microbatches[copy], to]
                receivers[receiver] = None
                seconds[copy if to.part == part else 0] += self.passes.work.send_seconds(
                    value.nbytes, part, to.part, same_pp_rank=receiver.pp_rank == cursor.pp_rank
                )
            for receiver in receivers:
                receiver.missing += 1
            cursor.sends[position] = max(seconds.values()), list(receivers)

    def _keep_apart(self, cursors: Cursors, fill: str) -> None:
        """Encoders run before and after a row's LLM work; with "none", before and after all."""
        for filler in cursors.fillers:
            llm_orders = (
                cursors.llm_orders if fill == "none" else [cursors.llm_orders[filler.pp_rank]]
            )
            filler.arrival = self.passes.gathered if fill == "none" else 0.0
            for llm_order in filter(None, llm_orders):
                if filler.key.backward:
                    llm_order[-1].then(filler)
                else:
                    filler.then(llm_order[0])


def _llm_order(
    llm_only: LlmOnly, pp_rank: int, of_microbatch: Mapping[tuple[int, PassKey], Cursor]
) -> Iterator[Cursor]:
    for slot in llm_only.pipeline.orders[pp_rank]:
        if cursor := of_microbatch.get((slot.microbatch, PassKey(LLM, slot.stage, slot.backward))):
            cursor.deadline = llm_only.times[slot][0]
            yield cursor


def _set_deadlines(
    groups: list[MicrobatchGroup],
    llm_only: LlmOnly,
    policy: Policy,
    of_microbatch: Mapping[tuple[int, PassKey], Cursor],
) -> None:
    """Forwards are due in time for the LLM. Backwards come after all that is due, in order."""
    for group in groups:
        first = group.microbatches[0]
        deadline = llm_only.times[Slot(False, 0, first)][0]
        for key in sorted(group.passes, reverse=True):
            cursor = of_microbatch[first, key]
            if key.backward:
                cursor.deadline = llm_only.seconds + llm_only.times[Slot(True, 0, first)][1]
            else:
                cursor.deadline = deadline = (
                    deadline - policy.encoder_lead * group.passes[key].seconds
                )


def _bound(
    groups: list[MicrobatchGroup],
    window: int,
    llm_orders: list[list[Cursor]],
    of_microbatch: Mapping[tuple[int, PassKey], Cursor],
) -> None:
    """On each row, an encoder's forward waits for the end of all that is `window` or more older."""
    last_passes = [{one.microbatches[0]: one for one in llm_order} for llm_order in llm_orders]
    unfinished: dict[tuple[int, int], list[Cursor]] = defaultdict(list)  # by row and stage
    for group in groups:
        old = group.microbatches[0] - window
        own = {key: of_microbatch[group.microbatches[0], key] for key in group.passes}
        for key, cursor in own.items():
            waiting = unfinished[cursor.pp_rank, key.stage]
            if key.backward:
                waiting.append(cursor)
                continue
            if old in last_passes[cursor.pp_rank]:
                last_passes[cursor.pp_rank][old].then(cursor)
            for _ in range(bisect.bisect_right(waiting, old, key=lambda s: s.microbatches[-1])):
                backward = waiting.pop(0)
                backward.then(cursor)
                _hasten(backward, cursor.deadline, of_microbatch)


def _hasten(
    backward: Cursor, deadline: float, of_microbatch: Mapping[tuple[int, PassKey], Cursor]
) -> None:
    """A backward that something waits for is due before that, as are those of later stages."""
    cursor: Cursor | None = backward
    while cursor and cursor.deadline > deadline:
        cursor.deadline = deadline = math.nextafter(deadline, -math.inf)
        later = cursor.key._replace(stage=cursor.key.stage + 1)
        cursor = of_microbatch.get((cursor.microbatches[0], later))
