"""Has the ranks of a replica reach the same graphs, costs and schedule. All of it is collective."""

from collections.abc import Callable, Iterable, MutableMapping, Sequence

from optimus_fx.compiler.analysis import TracedMicrobatch
from optimus_fx.compiler.costing import Costing
from optimus_fx.compiler.fingerprints import check_graphs, fingerprint
from optimus_fx.compiler.lowering import Target, lower, lowering_key
from optimus_fx.compiler.peers import Peers
from optimus_fx.ir.sizes import Sizes
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.calls import Lowered
from optimus_fx.schedule.filling import Policy
from optimus_fx.schedule.memory import check_memory
from optimus_fx.schedule.search import Request, retime, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.schedule.work import Work


class Replica:
    """This rank's replica. Its first rank decides whatever timing noise could sway."""

    def __init__(self, layout: Layout, peers: Peers) -> None:
        self.size = min(layout.llm.replica_size, len(peers.everyone))
        self._first, self._peers = peers.rank // self.size * self.size, peers
        self._ranks = tuple(range(self._first, self._first + self.size))

    def any_of(self, *flags: bool) -> list[bool]:
        """Returns, for each of the `flags`, whether any rank of the replica has it set."""
        of_ranks = self._peers.exchange(flags, self._peers.everyone)
        return list(map(any, zip(*(of_ranks[rank] for rank in self._ranks), strict=True)))

    def lower(
        self,
        microbatches: Sequence[TracedMicrobatch],
        layout: Layout,
        target: Target,
        cache: MutableMapping[object, Lowered],
    ) -> tuple[Lowered, ...]:
        """Lowers again after each round of kernel trials, since a winner can enable other rules."""
        lowered: list[Lowered] = []

        def lower_all() -> list[int]:
            lowered.clear()
            for traced in microbatches:
                if (key := lowering_key(traced, layout)) not in cache:
                    cache[key] = lower(traced, layout, target)
                lowered.append(cache[key])
            return list(map(fingerprint, lowered))

        fingerprints = self._peers.agree(lower_all)
        while target.choices and target.choices.settle(self._peers.agree):
            cache.clear()
            fingerprints = self._peers.agree(lower_all)
        check_graphs(fingerprints, self.size)
        return tuple(lowered)

    def time_segments(
        self, microbatches: Iterable[tuple[Lowered, Sizes]], costing: Costing
    ) -> None:
        """The first rank times the new segments, and the others take its times."""
        peers, new = self._peers, costing.new_segments(microbatches)
        if any(peers.exchange(bool(new), peers.everyone)):
            measured: dict[int, float] = {}
            is_first = peers.rank == self._first
            peers.agree(lambda: measured.update(costing.measure(new if is_first else [])))
            costing.costs.learn_segments(peers.exchange(measured, self._ranks)[0])

    def schedule(
        self,
        work: Callable[[], Work] | None,
        request: Request,
        like: Policy | None,
        hard_limit: int | None,
    ) -> tuple[Callable[[], Timeline], int]:
        """Returns a getter of the first rank's timeline, and the most bytes by which any replica
        exceeds the request's memory. Raises beyond `hard_limit`. With no `work`, the replica only
        takes part. Given the policy `like`, other ranks predict the choice instead of waiting."""
        peers, timelines = self._peers, list[Timeline]()

        def choose() -> tuple[Policy | None, int]:
            if work is None or not (peers.rank == self._first or like):
                return None, 0
            timelines.append(schedule(work(), request, 0.0 if like else 1.0, like))
            check_memory(timelines[0], hard_limit)
            return timelines[0].policy, timelines[0].excess(request.memory_limit)

        def timeline() -> Timeline:
            assert work is not None
            chosen = policies[self._first]
            return timelines[0] if policies[peers.rank] == chosen else retime(work(), chosen)

        policies, excesses = zip(*peers.agree(choose), strict=True)
        return timeline, max(excesses)
