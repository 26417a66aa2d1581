"""Times a fixed order of work again with other costs, as a real run would meet them."""

import random
from collections.abc import Callable

from optimus_fx.clock import collector_paused
from optimus_fx.schedule.dispatch import Dispatcher
from optimus_fx.schedule.filling import CursorBuilder
from optimus_fx.schedule.stage_passes import StagePasses
from optimus_fx.schedule.timeline import Event, Timeline
from optimus_fx.schedule.work import Work

Jitter = Callable[[Event], float]  # how many times as long a recorded kernel takes


def replay(timeline: Timeline, work: Work | None = None, jitter: Jitter | None = None) -> Timeline:
    """Returns `timeline` in the same order at new times. `work` is its work with other costs."""
    with collector_paused():
        passes = timeline.passes if work is None else StagePasses(work)
        return _Follower(timeline, passes, jitter or (lambda _: 1.0)).run()


def seconds_with_noise(timeline: Timeline, noise: float) -> float:
    """Returns the step's time if each encoder kernel, on each rank, is off by up to `noise`."""
    generator, grids = random.Random(0), timeline.work.grids

    def jitter(event: Event) -> float:
        if event.cursor.is_llm:
            return 1.0
        # A TP group goes on when the slowest of its ranks has finished.
        ranks = grids[event.cursor.key.part].tp * len(event.cursor.microbatches)
        largest_draw = generator.random() ** (1 / ranks)
        return 1 + noise * (2 * largest_draw - 1)

    return replay(timeline, jitter=jitter).seconds


class _Follower(Dispatcher):
    """A dispatcher that decides nothing: it takes each recorded action as early as it can."""

    def __init__(self, recorded: Timeline, passes: StagePasses, jitter: Jitter) -> None:
        super().__init__(CursorBuilder(passes), recorded.policy)
        self._recorded, self._jitter = recorded, jitter
        self._by_pass = {(cursor.key, cursor.microbatches): cursor for cursor in self._cursors}

    def _take_actions(self) -> None:
        indices = {transfer: i for i, transfer in enumerate(self._recorded.passes.reductions)}
        issued = 0.0  # no reduction is issued before the previous one
        for event in self._recorded.in_issue_order():
            if isinstance(event, Event):
                self._follow(event)
            elif event.kind == "reduce-scatter":
                issued = max(issued, self._unblocked, self._written[indices[event.transfer]])
                self._reduce(indices[event.transfer], issued)

    def _follow(self, event: Event) -> None:
        old, rank = event.cursor, self._ranks[event.cursor.pp_rank]
        cursor = rank.deferred[0] if old.is_deferred else self._by_pass[old.key, old.microbatches]
        if event.is_compute:
            now = max(rank.free_at, cursor.ready)
            self._compute(rank, cursor, now, event.last - event.first, self._jitter(event))
            return
        while cursor.position == event.position:  # an encoder's collective may find its link busy
            rank.free_at = max(rank.free_at, cursor.ready)
            self._communicate(rank, cursor, rank.free_at)
