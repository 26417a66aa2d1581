"""Times a fixed order again with other kernel times, as a real run would meet them."""

import random
from collections import defaultdict, deque
from collections.abc import Callable

from optimus_fx.schedule.filling import Cursor
from optimus_fx.schedule.rank_state import LinkClocks
from optimus_fx.schedule.stage_passes import COLLECTIVE, SEND
from optimus_fx.schedule.timeline import Event, SyncEvent, Timeline


def seconds_with_noise(timeline: Timeline, noise: float, seed: int = 0) -> float:
    """Each encoder kernel on each rank takes from `1 - noise` to `1 + noise` times as long. A row
    goes on when the slowest of its ranks has finished."""
    generator, grids = random.Random(seed), timeline.work.grids

    def factor(event: Event) -> float:
        if event.cursor.is_llm or not event.is_compute:
            return 1.0
        ranks = grids[event.cursor.key.part].tp * len(event.cursor.microbatches)
        largest_draw = generator.random() ** (1 / ranks)
        return 1 + noise * (2 * largest_draw - 1)

    return seconds_with(timeline, factor)


def seconds_with(
    timeline: Timeline, factor: Callable[[Event], float], of_syncs: float = 1.0
) -> float:
    """If each event takes its `factor` times as long, and each DP collective `of_syncs` times."""
    return _Replay(timeline, of_syncs).seconds(factor)


class _Replay:
    def __init__(self, timeline: Timeline, of_syncs: float) -> None:
        self._timeline, self._of_syncs = timeline, of_syncs
        links, pp_ranks = timeline.work.links, timeline.work.llm.pp
        self._links = [
            LinkClocks(links.tensor.slowdown, links.data.slowdown) for _ in range(pp_ranks)
        ]
        self._clocks = [0.0] * pp_ranks
        self._arrivals: dict[Cursor, float] = defaultdict(float)
        self._collectives: dict[tuple[int, int], float] = defaultdict(float)
        self._written = [0.0] * len(timeline.passes.reductions)
        self._latest_sync = self._end = 0.0
        # With fill="none", encoders wait for all gathers, and reductions for all encoders.
        self._is_apart = timeline.policy.fill == "none"
        self._gathered = timeline.passes.gathered if self._is_apart else 0.0

    def seconds(self, factor: Callable[[Event], float]) -> float:
        syncs = deque(self._timeline.syncs)
        indices = {id(one): index for index, one in enumerate(self._timeline.passes.reductions)}
        events = self._timeline.events
        for place in range(len(events) + 1):
            while syncs and syncs[0].place <= place:
                sync = syncs.popleft()
                self._sync(sync, indices.get(id(sync.transfer)))
            if place < len(events):
                self._end = max(self._end, self._event(events[place], factor))
        return self._end + self._timeline.work.update_seconds

    def _sync(self, sync: SyncEvent, reduction: int | None) -> None:
        _, pp_ranks, seconds = sync.transfer
        if reduction is not None:
            self._latest_sync = max(self._latest_sync, self._written[reduction])
        end = (
            max(self._latest_sync, *(self._links[pp_rank].data for pp_rank in pp_ranks))
            + seconds * self._of_syncs
        )
        for pp_rank in pp_ranks:
            self._links[pp_rank].data = end
        self._end = max(self._end, end)

    def _event(self, event: Event, factor: Callable[[Event], float]) -> float:
        cursor, instruction = event.cursor, event.instruction
        links, origin = self._links[cursor.pp_rank], id(cursor.ends)  # shared with deferred steps
        waits = (
            self._arrivals[cursor],
            self._collectives[origin, instruction.after],
            instruction.not_before * self._of_syncs,
        )
        now = max(self._clocks[cursor.pp_rank], *waits, 0.0 if cursor.is_llm else self._gathered)
        if instruction.kind == COLLECTIVE:
            now = now if cursor.is_llm else max(now, links.tensor)
            end = links.tensor = max(now, links.tensor) + instruction.seconds * factor(event)
            self._collectives[origin, event.position] = end
        elif instruction.kind == SEND:
            seconds, receivers = cursor.sends[event.position]
            end = links.send_end(cursor.is_llm, now, seconds * factor(event))
            for receiver in receivers:
                self._arrivals[receiver] = max(self._arrivals[receiver], end)
        else:
            seconds = instruction.slice_seconds(event.first, event.last) * factor(event)
            now = end = links.kernel_end(now, seconds)
            for index in instruction.reductions:
                self._written[index] = max(self._written[index], end)
        self._clocks[cursor.pp_rank] = now
        done = now if instruction.kind == SEND else end
        for follower in cursor.followers:
            self._arrivals[follower] = max(self._arrivals[follower], done)
        if self._is_apart and not cursor.is_llm:
            self._latest_sync = max(self._latest_sync, done)
        return end
