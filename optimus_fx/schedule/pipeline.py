"""The order in which each pipeline rank runs the LLM's passes, and how long they take alone."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from optimus_fx.errors import ScheduleError


class Slot(NamedTuple):
    backward: bool
    stage: int
    microbatch: int


@dataclass(frozen=True)
class Pipeline:
    """1F1B, interleaved if `chunks` is above one.

    Each rank warms up with enough forwards to reach the last stage. The first adds `extra_warm_up`
    more, and later ranks proportionally fewer. Plain 1F1B adds none. Megatron-LM's interleaving
    and the zero-bubble schedule ZB-H2 add `pp - 1`.
    """

    pp: int
    chunks: int
    microbatches: int
    extra_warm_up: int = 0

    @functools.cached_property
    def rounds(self) -> list[range]:
        """The runs of microbatches that finish a chunk before the next: `pp` or more in each."""
        count = max(self.microbatches // self.pp, 1)
        edges = [-(-self.microbatches * index // count) for index in range(count + 1)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def warm_up(self, pp_rank: int) -> int:
        later = self.pp - pp_rank - 1
        extra = math.ceil(self.extra_warm_up * later / max(self.pp - 1, 1))
        return (self.chunks - 1) * len(self.rounds[0]) + later + extra

    @functools.cached_property
    def orders(self) -> list[list[Slot]]:
        return [self._order(pp_rank) for pp_rank in range(self.pp)]

    def _order(self, pp_rank: int) -> list[Slot]:
        stages = range(pp_rank, self.pp * self.chunks, self.pp)
        forwards = [Slot(False, s, i) for run in self.rounds for s in stages for i in run]
        backwards = [Slot(True, s, i) for run in self.rounds for s in stages[::-1] for i in run]
        warm_up = self.warm_up(pp_rank)
        pairs = itertools.zip_longest(forwards[warm_up:], backwards)
        return forwards[:warm_up] + [slot for pair in pairs for slot in pair if slot]

    @functools.cached_property
    def depth(self) -> int:
        """The most microbatches in flight: `i` never has to start before `i - depth` has ended."""
        ended, depth = 0, 1
        for slot in self.orders[0]:
            if slot.stage == 0:
                ended += slot.backward
                depth = max(depth, slot.microbatch + 1 - ended)
        return depth

    def source(self, slot: Slot) -> Slot | None:
        """Returns the pass whose result `slot` takes."""
        backward, stage, microbatch = slot
        if not backward:
            return Slot(False, stage - 1, microbatch) if stage else None
        is_last = stage == self.pp * self.chunks - 1
        return Slot(not is_last, stage if is_last else stage + 1, microbatch)

    @functools.cached_property
    def waves(self) -> list[list[tuple[Slot, Slot | None]]]:
        """All passes with their sources, each in a wave after its source and its predecessor."""
        done: set[Slot | None] = {None}
        stacks = [[(slot, self.source(slot)) for slot in order[::-1]] for order in self.orders]
        waves = []
        while wave := [stack.pop() for stack in stacks if stack and stack[-1][1] in done]:
            done.update(slot for slot, _ in wave)
            waves.append(wave)
        if any(stacks):
            raise ScheduleError(f"{self} has no order.")
        return waves

    def times(
        self, seconds: Callable[[Slot], float], send: float
    ) -> dict[Slot, tuple[float, float]]:
        """Returns each pass's start and end, if the ranks have nothing else to do."""
        times: dict[Slot, tuple[float, float]] = {}
        free = [0.0] * self.pp
        for slot, source in itertools.chain.from_iterable(self.waves):
            pp_rank = slot.stage % self.pp
            start = free[pp_rank]
            if source is not None:
                start = max(start, times[source][1] + send * (source.stage % self.pp != pp_rank))
            free[pp_rank] = start + seconds(slot)
            times[slot] = start, free[pp_rank]
        return times
