"""The order in which a pass gathers sharded weights and reduces their gradients: its *sweep*.

Replicas that share weights must make the same collectives, whatever their batches. So every
microbatch makes one sweep for each pass, which covers all that any microbatch has needed. One with
no images gathers the encoder's weights and reduces zeros, and computes nothing in between.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from optimus_fx.schedule.work import Move, Operation, PassKey, Sweeps, Unit


def unit_of_weights(units: Mapping[str, Unit]) -> dict[str, str]:
    return {x: name for name, unit in units.items() for sync in unit.gathers for x in sync.names}


class _Uses(NamedTuple):
    """For each move that a pass needs, the first and the last operation that it serves."""

    first: dict[Move, int]
    last: dict[Move, int]


def _uses(operations: Sequence[Operation], unit_of: Mapping[str, str]) -> dict[PassKey, _Uses]:
    uses: dict[PassKey, _Uses] = defaultdict(lambda: _Uses({}, {}))
    for index, operation in enumerate(operations):
        for move in moves_for(operation, unit_of):
            uses[operation.key].first.setdefault(move, index)
            uses[operation.key].last[move] = index
    return uses


def moves_for(operation: Operation, unit_of: Mapping[str, str]) -> list[Move]:
    """Returns the gathers that an operation reads, and the reductions that it adds to."""
    sides = enumerate((operation.weights, operation.gradients))
    return sorted(
        {Move(unit_of[x], bool(at)) for at, names in sides for x in names if x in unit_of}
    )


def needs_of(operations: Sequence[Operation], unit_of: Mapping[str, str]) -> Sweeps:
    """Returns the sweeps of one microbatch. A reduction comes after the next layer's gather, which
    is under way while the reduction's own layer runs."""
    sweeps = {}
    for key, (first, last) in _uses(operations, unit_of).items():
        gathers = [move for move in first if not move.reduces]
        places = {move: (index, 0) for index, move in enumerate(gathers)}
        for move in (move for move in first if move.reduces):
            places[move] = sum(first[x] <= last[move] for x in gathers), 1 + last[move]
        sweeps[key] = tuple(sorted(places, key=places.__getitem__))
    return sweeps


def merged(sweeps: Sweeps, others: Iterable[Sweeps]) -> Sweeps:
    """Returns sweeps that serve every microbatch that any of the given ones serve."""
    joined = dict(sweeps)
    for key, needed in (item for other in others for item in other.items()):
        moves, after = list(joined.get(key, ())), 0
        for move in needed:
            if move not in moves:
                moves.insert(after, move)
            elif move.reduces and moves.index(move) < after:
                moves.remove(move)
                moves.insert(after - 1, move)
            after = max(after, moves.index(move) + 1)
        joined[key] = tuple(moves)
    return joined


class Step(NamedTuple):
    """A move of a sweep, with the change in a rank's bytes from the move before to the next one."""

    move: Move
    nbytes: int


class Weaver:
    """Puts a sweep's moves among the operations of one pass. The next layer's weights are gathered
    while a layer runs, and a move starts once the last but one has ended."""

    def __init__(self, sweep: Sequence[Move], uses: _Uses, units: Mapping[str, Unit]) -> None:
        self._sweep, (self._first, self._last), self._units = sweep, uses, units
        self._done = 0
        self._held: set[Move] = set()

    def steps_before(self, index: int, needed: Iterable[Move] = ()) -> Iterator[Step]:
        """Yields the moves to start before the operation at `index`, which has these `needed`."""
        gathers = (self._sweep.index(move) + 1 for move in needed if not move.reduces)
        least = max(gathers, default=0)
        while self._done < len(self._sweep) and (self._done < least or self._is_due(index)):
            self._done += 1
            before, self._held = self.held_bytes, self._alive(index)
            yield Step(self._sweep[self._done - 1], self.held_bytes - before)

    def _is_due(self, index: int) -> bool:
        if (move := self._sweep[self._done]).reduces:
            return self._last.get(move, -1) < index
        return all(self._first.get(x, -1) <= index for x in self._held if not x.reduces)

    def _alive(self, index: int) -> set[Move]:
        """Returns the moves whose tensors may exist until the next one starts."""
        started = self._sweep[: self._done]
        alive = {x for x in self._held if not x.reduces and self._last.get(x, -1) >= index}
        alive.update(started[-2:])
        ahead = (x for x in self._sweep[self._done :] if x.reduces and x in self._first)
        waiting = (self._first[x] for x in alive if not x.reduces and x in self._first)
        until = max(index, *waiting, 0)
        return alive | {move for move in ahead if self._first[move] <= until}

    @property
    def held_bytes(self) -> int:
        units = ((self._units[move.unit], move.reduces) for move in self._held)
        return sum(x.gradient_bytes if reduces else x.weight_bytes for x, reduces in units)


def weavers(
    operations: Sequence[Operation], sweeps: Sweeps, units: Mapping[str, Unit]
) -> dict[PassKey, Weaver]:
    uses = _uses(operations, unit_of_weights(units))
    return {key: Weaver(sweep, uses[key], units) for key, sweep in sweeps.items()}
