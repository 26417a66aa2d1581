"""The order in which replicas that share experts or weights start their exchanges.

Each replica schedules its own batch, and all start their exchanges in one given order. Any replica
can follow any order that some replica made, because the pass that has the next turn always runs,
and so does all that it waits for.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from optimus_fx.errors import ScheduleError
from optimus_fx.schedule.work import Turn

if TYPE_CHECKING:
    from optimus_fx.schedule.filling import Cursor


def turn_of(cursor: "Cursor") -> Turn:
    return Turn(cursor.key, cursor.microbatches)


def finished_before(order: Sequence[Turn] | None) -> Callable[[int], float]:
    """Returns a function that gives, for a microbatch, the last one up to which all have made all
    their exchanges before it makes any. It may wait for those alone."""
    places = [(index, at) for at, turn in enumerate(order or ()) for index in turn.microbatches]
    first, last = dict(reversed(places)), dict(places)

    def latest(microbatch: int) -> float:
        start = first.get(microbatch, math.inf)
        return min((other for other, end in last.items() if end >= start), default=math.inf) - 1

    return latest


class Turns:
    """Keeps a dispatcher to an `order` of the exchanges of its `passes`."""

    def __init__(self, order: Sequence[Turn], passes: Sequence["Cursor"], pp: int) -> None:
        cursors = {turn_of(cursor): cursor for cursor in passes}
        own = Counter(x for x, c in cursors.items() for i in c.instructions if i.is_exchange)
        for turn in (own - Counter(order)) + (Counter(order) - own):
            raise ScheduleError(f"Replicas make different numbers of exchanges in {turn}.")
        self._holders = deque(cursors[turn] for turn in order)
        self._of_ranks = [
            deque(x for x in self._holders if x.is_llm and x.pp_rank == pp_rank)
            for pp_rank in range(pp)
        ]
        self._binds_llm = any(self._of_ranks)
        self._left = Counter(self._holders)
        self._unstarted = {index for turn in order for index in turn.microbatches}
        self._unstarted.difference_update(order[0].microbatches)
        self.waiting: set[Cursor] = set()

    def take(self, cursor: "Cursor", now: float) -> bool:
        """Takes the cursor's turn if it has come. If not, the cursor is not ready until it has."""
        if cursor is not self._holders[0]:
            cursor.ready = math.inf
            self.waiting.add(cursor)
            return False
        self._holders.popleft()
        if cursor.is_llm:
            self._of_ranks[cursor.pp_rank].popleft()
        self._left[cursor] -= 1
        if self._holders:
            self._unstarted.difference_update((following := self._holders[0]).microbatches)
            if following in self.waiting:
                self.waiting.remove(following)
                following.ready = now
        return True

    def most_pressing(
        self, passes: Sequence["Cursor"], in_order: "Cursor", now: float
    ) -> "Cursor | None":
        """Picks a rank's pass: the one with its next turn, or one that has none left but that a
        turn may wait for. `in_order` is the first of its pipeline order."""
        holders = self._of_ranks[in_order.pp_rank]

        def presses(cursor: "Cursor") -> bool:
            if self._left[cursor]:
                return cursor is holders[0]
            if self._binds_llm:
                return cursor is in_order or cursor.microbatches[0] not in self._unstarted
            # Only encoders take turns, so the LLM leaves its order only if both may be stuck.
            is_stuck = bool(in_order.missing and self._holders and self._holders[0].missing)
            return cursor is in_order or (
                is_stuck and cursor.microbatches[0] <= self._holders[0].microbatches[-1]
            )

        return min(filter(presses, passes), key=lambda x: max(x.ready, now), default=None)
