"""Simulates a step event by event, deciding what each row does next.

A row runs whatever is overdue, else its backbone. While that cannot go on, the row is in a bubble,
and takes the first that fits of: an encoder's kernel, a later pass of the LLM, a weight gradient.
"""

import bisect
import heapq
import itertools
import operator
from collections import Counter
from math import inf

from optimus_fx.clock import collector_paused
from optimus_fx.errors import ScheduleError
from optimus_fx.schedule.filling import Cursor, CursorBuilder, Policy
from optimus_fx.schedule.rank_state import LinkClocks, RankState
from optimus_fx.schedule.stage_passes import COLLECTIVE, WEIGHT_GRADIENT
from optimus_fx.schedule.timeline import Event, SyncEvent, Timeline

# Passes that take turns hide each other's collectives. More than this only delay the first.
_OPEN_PASSES = 3
_OPEN_ENCODER_PASSES = 2

_REDUCTIONS = -1  # stands for a row in the queue of wake-ups
_by_deadline = operator.attrgetter("deadline")


def dispatch(builder: CursorBuilder, policy: Policy) -> Timeline:
    with collector_paused():
        return _Dispatcher(builder, policy).run()


class _Dispatcher:
    def __init__(self, builder: CursorBuilder, policy: Policy) -> None:
        self._passes, self._policy = builder.passes, policy
        cursors, links = builder.build(policy), builder.passes.work.links
        self._cursors = [*itertools.chain(*cursors.llm_orders), *cursors.fillers]
        budget = (policy.activation_budget or 0.0) * max(cursors.needed_bytes)
        self._ranks = [
            RankState(
                llm_order, LinkClocks(links.tensor.slowdown, links.data.slowdown), budget, needed
            )
            for llm_order, needed in zip(cursors.llm_orders, cursors.needed_bytes, strict=True)
        ]
        self._wakes = [(0.0, index) for index in range(len(self._ranks))]
        self._events: list[Event] = []
        self._syncs: list[SyncEvent] = []
        self._unreduced = dict(enumerate(self._passes.reductions))
        groups = (group for own in self._passes.groups.values() for group in own)
        self._writers = Counter(
            itertools.chain.from_iterable(p.reductions for g in groups for p in g.passes.values())
        )
        self._written = [0.0] * len(self._unreduced)
        # With fill="none" nothing overlaps an encoder, reductions included.
        self._blockers = len(cursors.fillers) if policy.fill == "none" else 0
        self._unblocked = 0.0

    def run(self) -> Timeline:
        for gather, times in zip(self._passes.gathers, self._passes.gather_times, strict=True):
            self._syncs.append(SyncEvent(*times, "all-gather", gather, 0))
            for index in gather.pp_ranks:
                self._ranks[index].links.data = times[1]
        for cursor in self._cursors:
            if not cursor.missing:
                self._admit(cursor)
        wakes, ranks = self._wakes, self._ranks
        heapq.heappush(wakes, (0.0, _REDUCTIONS))
        while wakes:
            now, index = heapq.heappop(wakes)
            if index == _REDUCTIONS:
                self._start_reductions(now)
            elif now == (rank := ranks[index]).wake:
                rank.wake = self._act(rank, now)
                if rank.wake < inf:
                    heapq.heappush(wakes, (rank.wake, index))
        for cursor in self._cursors:
            if cursor.position < cursor.stop:
                raise ScheduleError(f"No order reaches {cursor.key} of {cursor.microbatches}.")
        return Timeline(self._passes, self._policy, self._events, self._syncs)

    def _act(self, rank: RankState, now: float) -> float:
        """Returns when the row next has something to do, as far as is known."""
        if rank.issuing:
            self._issue(rank, now)
        for cursor in rank.feeding:
            if cursor.ready <= now:
                rank.feeding.remove(cursor)
                return self._run(rank, cursor, now)
        head = rank.llm_order[0] if rank.llm_order else None
        deadline, ready = (head.deadline, head.ready) if head else (inf, inf)
        encoder = None
        if rank.encoders and (ready > now or rank.encoders[0].deadline <= deadline):
            for cursor in rank.encoders[:_OPEN_ENCODER_PASSES]:
                if cursor.ready <= now:
                    encoder = cursor
                    break
        if encoder and encoder.deadline <= deadline:
            return self._run(rank, encoder, now)
        weight = rank.weights[0] if rank.weights and rank.weights[0].ready <= now else None
        if head and ready <= now:
            is_full = head.instructions[head.position].kept > rank.free_bytes
            return self._run(rank, weight if weight and is_full else head, now)
        return self._fill(rank, now, ready, encoder, weight)

    def _fill(
        self,
        rank: RankState,
        now: float,
        wake: float,
        encoder: Cursor | None,
        weight: Cursor | None,
    ) -> float:
        """Weight gradients come last: they keep best, for a wait that nothing else can fill."""
        gap = wake - now
        if encoder and (units := self._fitting(encoder, gap)):
            return self._run(rank, encoder, now, units)
        for cursor in rank.passes[:_OPEN_PASSES] if self._policy.llm_runs_ahead else ():
            if cursor.ready > now:
                wake = min(wake, cursor.ready)
            elif rank.may_run_ahead(cursor) and self._fitting(cursor, gap):
                rank.run_ahead(cursor)
                return self._run(rank, cursor, now)
        if weight and (units := self._fitting(weight, gap)):
            return self._run(rank, weight, now, units)
        for cursor in (
            *rank.encoders,
            *rank.feeding,
            *rank.issuing,
            *itertools.islice(rank.weights, 1),
        ):
            if now < cursor.ready < wake:
                wake = cursor.ready
        return wake

    def _fitting(self, cursor: Cursor, gap: float) -> int:
        """How many units of the stream's next kernel go into a bubble."""
        instruction = cursor.instructions[cursor.position]
        left, unit = (
            instruction.slicing.units - cursor.units_done,
            instruction.seconds / instruction.slicing.units,
        )
        if self._policy.slices and unit:
            units = max(round(min((gap - instruction.slicing.overhead) / unit, left)), 1)
        else:
            units = left
        return units if units * unit <= gap * self._policy.max_overrun else 0

    def _run(self, rank: RankState, cursor: Cursor, now: float, units: int = 0) -> float:
        instruction, first = cursor.instructions[cursor.position], cursor.units_done
        total = instruction.slicing.units
        last = first + units if units else total
        seconds = (
            instruction.slice_seconds(first, last) if first or last < total else instruction.seconds
        )
        end = rank.free = rank.links.kernel_end(now, seconds)
        self._events.append(Event(now, end, cursor, cursor.position, first, last))
        if last < total:
            cursor.units_done = last
            return end
        cursor.units_done = 0
        if cursor.is_llm:
            rank.free_bytes -= instruction.kept
        for index in instruction.reductions:
            self._written[index] = max(self._written[index], end)
            self._writers[index] -= 1
            if not self._writers[index]:
                heapq.heappush(self._wakes, (self._written[index], _REDUCTIONS))
        self._advance(rank, cursor, end)
        return end

    def _issue(self, rank: RankState, now: float) -> None:
        """Start every communication that can start, the LLM's first."""
        while True:
            cursor = None
            for other in rank.issuing:
                if other.ready <= now and (
                    cursor is None
                    or (not other.is_llm, other.deadline) < (not cursor.is_llm, cursor.deadline)
                ):
                    cursor = other
            if cursor is None:
                return
            instruction, links = cursor.instructions[cursor.position], rank.links
            if instruction.kind != COLLECTIVE:
                seconds, receivers = cursor.sends[cursor.position]
                end = links.send_end(cursor.is_llm, now, seconds)
                start = max(end - seconds, now)
                for receiver in receivers:
                    if cursor.is_llm:
                        receiver.llm_arrival = max(receiver.llm_arrival, end)
                    self._deliver(receiver, end)
            elif cursor.is_llm or links.tensor <= now:
                start = max(now, links.tensor)
                end = links.tensor = cursor.ends[cursor.position] = start + instruction.seconds
            else:  # an encoder's collective stays out of the LLM's bubble, where the link is busy
                cursor.ready = links.tensor
                continue
            self._events.append(Event(start, end, cursor, cursor.position, 0, 1))
            rank.free_bytes -= instruction.kept if cursor.is_llm else 0
            rank.issuing.remove(cursor)
            self._advance(rank, cursor, now)

    def _advance(self, rank: RankState, cursor: Cursor, now: float) -> None:
        for position in range(cursor.position + 1, cursor.stop):
            instruction = cursor.instructions[position]
            ready = max(now, cursor.ends[instruction.after], instruction.not_before)
            if (
                instruction.kind == WEIGHT_GRADIENT
                and cursor.is_llm
                and self._policy.activation_budget is not None
            ):
                rank.weights.append(_deferred(cursor, position, ready))
                continue
            cursor.position, cursor.ready = position, ready
            if instruction.kind >= COLLECTIVE:
                rank.issuing.append(cursor)
            elif self._policy.llm_runs_ahead and _feeds_link(cursor, position):
                rank.feeding.append(cursor)
            return
        self._finish(rank, cursor, now)

    def _finish(self, rank: RankState, cursor: Cursor, now: float) -> None:
        cursor.position = cursor.stop
        if cursor.is_deferred:
            rank.weights.popleft()
            return
        (rank.passes if cursor.is_llm else rank.encoders).remove(cursor)
        if cursor.is_llm:
            rank.llm_order.remove(cursor)
        end = max(now, *cursor.ends.values())
        for follower in cursor.followers:
            self._deliver(follower, end)
        if self._blockers and not cursor.is_llm:
            self._blockers -= 1
            self._unblocked = max(self._unblocked, end)
            heapq.heappush(self._wakes, (self._unblocked, _REDUCTIONS))

    def _deliver(self, cursor: Cursor, time: float) -> None:
        cursor.arrival = max(cursor.arrival, time)
        cursor.missing -= 1
        if not cursor.missing:
            self._admit(cursor)

    def _admit(self, cursor: Cursor) -> None:
        rank, first = self._ranks[cursor.pp_rank], cursor.instructions[0]
        cursor.ready = max(cursor.arrival, first.not_before)
        bisect.insort(rank.passes if cursor.is_llm else rank.encoders, cursor, key=_by_deadline)
        if (wake := max(cursor.ready, rank.free)) < rank.wake:
            rank.wake = wake
            heapq.heappush(self._wakes, (wake, cursor.pp_rank))

    def _start_reductions(self, now: float) -> None:
        if self._blockers or self._unblocked > now:
            return
        for index, reduction in list(self._unreduced.items()):
            if self._writers[index] or self._written[index] > now:
                if self._passes.work.reorders_reductions:
                    continue
                return
            del self._unreduced[index]
            links = [self._ranks[rank].links for rank in reduction.pp_ranks]
            start = max(now, *(link.data for link in links))
            end = start + reduction.seconds
            for link in links:
                link.data = end
            self._syncs.append(
                SyncEvent(start, end, "reduce-scatter", reduction, len(self._events))
            )


def _feeds_link(cursor: Cursor, position: int) -> bool:
    """Whether a step only stands between two collectives, as a sequence-parallel norm does."""
    if position + 1 == cursor.stop:
        return False
    own, following = cursor.instructions[position : position + 2]
    return own.after >= 0 and following.kind == COLLECTIVE and own.seconds < following.seconds / 2


def _deferred(origin: Cursor, position: int, ready: float) -> Cursor:
    """One weight gradient, as a stream of its own."""
    cursor = Cursor(origin.key, origin.microbatches, origin.pp_rank, origin.instructions)
    cursor.position, cursor.stop, cursor.ready = position, position + 1, ready
    cursor.ends, cursor.is_deferred = origin.ends, True
    return cursor
