"""The order in which replicas that share experts start their exchanges.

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
    return Turn(cursor.microbatches[0], cursor.key.stage, cursor.key.backward)


def finished_before(order: Sequence[Turn] | None) -> Callable[[int], float]:
    """Returns a function that gives, for a microbatch, the last one up to which all have made all
    their exchanges before it makes any. It may wait for those alone."""
    first = {turn.microbatch: at for at, turn in reversed(list(enumerate(order or ())))}
    last = {turn.microbatch: at for at, turn in enumerate(order or ())}

    def latest(microbatch: int) -> float:
        start = first.get(microbatch, math.inf)
        return min((other for other, end in last.items() if end >= start), default=math.inf) - 1

    return latest


class Turns:
    """Keeps a dispatcher to an `order`. `orders` has each pipeline rank's LLM passes."""

    def __init__(self, order: Sequence[Turn], orders: Sequence[Sequence["Cursor"]]) -> None:
        cursors = {turn_of(cursor): cursor for of_rank in orders for cursor in of_rank}
        own = Counter(x for x, c in cursors.items() for i in c.instructions if i.is_exchange)
        for turn in (own - Counter(order)) + (Counter(order) - own):
            raise ScheduleError(f"Replicas make different numbers of exchanges in {turn}.")
        self._holders = deque(cursors[turn] for turn in order)
        self._of_ranks = [
            deque(cursor for cursor in self._holders if cursor.pp_rank == pp_rank)
            for pp_rank in range(len(orders))
        ]
        self._left = Counter(self._holders)
        self._unstarted = {turn.microbatch for turn in order}
        self._unstarted -= {turn.microbatch for turn in order[:1]}
        self._waiting: set[Cursor] = set()

    def take(self, cursor: "Cursor", now: float) -> bool:
        """Takes the cursor's turn if it has come. If not, the cursor is not ready until it has."""
        if cursor is not self._holders[0]:
            cursor.ready = math.inf
            self._waiting.add(cursor)
            return False
        self._holders.popleft()
        self._of_ranks[cursor.pp_rank].popleft()
        self._left[cursor] -= 1
        if self._holders:
            self._unstarted.discard((following := self._holders[0]).microbatches[0])
            if following in self._waiting:
                self._waiting.remove(following)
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
            return cursor is in_order or cursor.microbatches[0] not in self._unstarted

        return min(filter(presses, passes), key=lambda x: max(x.ready, now), default=None)
