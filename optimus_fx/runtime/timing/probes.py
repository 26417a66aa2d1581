"""Times each link that a step uses, by itself, to find one that is slow."""

import itertools
import os
import socket
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator

from optimus_fx.clock import time_runs
from optimus_fx.compiler.step import CompiledStep
from optimus_fx.runtime.ranks.world import World
from optimus_fx.runtime.timing.links import large_message, there_and_back
from optimus_fx.runtime.timing.stragglers import LinkRate

Pair = tuple[int, int]

_RUNS = 4


class LinkProbe:
    def __init__(self, world: World) -> None:
        self._world = world
        self._best: dict[Pair, float] = {}

    def rates(self, step: CompiledStep) -> list[LinkRate]:
        """Collective. Each link is expected to be as fast as those like it, or as it has been."""
        world, links = self._world, step.timeline.work.links
        if world.size == 1:
            return []
        host = socket.gethostname(), os.environ.get("GROUP_RANK")
        hosts, used = zip(
            *world.exchange((host, dict(self._used(step))), world.everyone), strict=True
        )
        kinds = {pair: kind for own in used for pair, kind in own.items()}
        world.make_channels()
        own: dict[Pair, float] = {}
        for pairs in _rounds(sorted(kinds)):
            world.exchange(None, world.everyone)
            own |= {pair: self._rate(pair) for pair in pairs if world.rank in pair}
        rates = {p: rate for of in world.exchange(own, world.everyone) for p, rate in of.items()}
        alike = defaultdict(list)
        for (first, second), rate in rates.items():
            alike[hosts[first] == hosts[second]].append(rate)
        found = []
        for pair, rate in sorted(rates.items()):
            peers = alike[hosts[pair[0]] == hosts[pair[1]]]
            known = [statistics.median_high(peers)] * (len(peers) > 1)
            known += [self._best[pair]] if pair in self._best else []
            expected = max(known, default=getattr(links, kinds[pair]).bandwidth)
            found.append(LinkRate(pair, rate, expected))
            self._best[pair] = max(rate, self._best.get(pair, expected if not known else 0.0))
        return found

    def _used(self, step: CompiledStep) -> Iterator[tuple[Pair, str]]:
        """A collective is taken to run on a ring."""
        rank = self._world.rank
        for task, ranks in step.starts(rank):
            kind = "pipeline" if task.kind == "send" else "data" if task.phase is None else "tensor"
            following = ranks[(ranks.index(rank) + 1) % len(ranks)]
            yield (min(rank, following), max(rank, following)), kind

    def _rate(self, pair: Pair) -> float:
        world, flat = self._world, large_message(self._world)
        runs = (
            time_runs(lambda: there_and_back(world, pair, flat), world.device, 1)
            for _ in range(_RUNS)
        )
        return 2 * flat.nbytes / min(runs)


def _rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """No rank is in two pairs of a round."""
    rounds: dict[int, list[Pair]] = defaultdict(list)
    busy: set[tuple[int, int]] = set()
    for pair in pairs:
        number = next(n for n in itertools.count() if busy.isdisjoint((n, rank) for rank in pair))
        busy.update((number, rank) for rank in pair)
        rounds[number].append(pair)
    return list(rounds.values())
