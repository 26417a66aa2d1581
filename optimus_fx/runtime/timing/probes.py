"""Times each link that a step uses, by itself, to find one that is slow."""

import functools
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
        """Collective. Times each link, which should match similar links and its own best rate."""
        world, links = self._world, step.timeline.work.links
        if world.size == 1:
            return []
        host = socket.gethostname(), os.environ.get("GROUP_RANK")
        reports = world.exchange((host, dict(self._used(step))), world.everyone)
        hosts = [host for host, _ in reports]
        kinds = {pair: kind for _, used in reports for pair, kind in used.items()}
        world.make_channels()
        local: dict[Pair, float] = {}
        for pairs in _rounds(sorted(kinds)):
            world.exchange(None, world.everyone)
            local |= {pair: self._rate(pair) for pair in pairs if world.rank in pair}
        rates = {p: rate for of in world.exchange(local, world.everyone) for p, rate in of.items()}
        alike = defaultdict(list)
        for (first, second), rate in rates.items():
            alike[hosts[first] == hosts[second]].append(rate)
        link_rates = []
        for pair, rate in sorted(rates.items()):
            peers = alike[hosts[pair[0]] == hosts[pair[1]]]
            known = [statistics.median_high(peers)] * (len(peers) > 1)
            known += [self._best[pair]] if pair in self._best else []
            expected = max(known, default=getattr(links, kinds[pair]).bandwidth)
            link_rates.append(LinkRate(pair, rate, expected))
            self._best[pair] = max(rate, self._best.get(pair, expected if not known else 0.0))
        return link_rates

    def _used(self, step: CompiledStep) -> Iterator[tuple[Pair, str]]:
        """Yields each link that this rank uses, and its kind. A collective counts as a ring."""
        rank = self._world.rank
        for task, ranks in step.starts(rank):
            kind = "pipeline" if task.kind == "send" else "tensor" if task.axis == "TP" else "data"
            following = ranks[(ranks.index(rank) + 1) % len(ranks)]
            yield (min(rank, following), max(rank, following)), kind

    def _rate(self, pair: Pair) -> float:
        world, flat = self._world, large_message(self._world)
        trip = functools.partial(there_and_back, world, pair, flat)
        return 2 * flat.nbytes / min(time_runs(trip, world.device, 1) for _ in range(_RUNS))


def _rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Splits the pairs into rounds in which no rank is in two pairs."""
    rounds: dict[int, list[Pair]] = defaultdict(list)
    busy: set[tuple[int, int]] = set()
    for pair in pairs:
        number = next(n for n in itertools.count() if busy.isdisjoint((n, rank) for rank in pair))
        busy.update((number, rank) for rank in pair)
        rounds[number].append(pair)
    return list(rounds.values())
