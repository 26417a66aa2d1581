"""What replicas that share experts or weights agree on: their sweeps, and their turns."""

import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence

from optimus_fx.clock import is_reproducible
from optimus_fx.compiler.orders import MAX_ORDERS
from optimus_fx.compiler.peers import Peers
from optimus_fx.ir.program import Program
from optimus_fx.ir.sizes import Sizes
from optimus_fx.passes.calls import Lowered
from optimus_fx.schedule.sweeps import merged, needs_of
from optimus_fx.schedule.verify import shared_order, verify_replicas
from optimus_fx.schedule.work import Operation, Sweeps, Turn


class Lockstep:
    """All ranks keep the same turns for each kind of step, so they drop them only together."""

    def __init__(self) -> None:
        self.sweeps: Sweeps = {}
        self._served: weakref.WeakSet[Lowered] = weakref.WeakSet()  # by the sweeps
        self._turns: dict[object, tuple[Turn, ...]] = {}
        self._have_expired = False

    def forget_sweeps(self) -> None:
        self.sweeps = {}
        self._served.clear()

    def extend_sweeps(
        self,
        microbatches: Mapping[Lowered, Sizes],
        operations: Callable[[Lowered, Sizes], Sequence[Operation]],
        unit_of: Mapping[str, str],
        peers: Peers,
    ) -> bool:
        """Collective. Extends them to all ranks' microbatches, and says whether they changed."""
        new = {lowered: x for lowered, x in microbatches.items() if lowered not in self._served}
        needs = merged({}, (needs_of(operations(*pair), unit_of) for pair in new.items()))
        self._served.update(new)
        before = self.sweeps
        self.sweeps = merged(before, peers.exchange(needs, peers.everyone))
        return self.sweeps != before

    def expire(self) -> None:
        self._have_expired = True

    def drop_expired(self, peers: Peers) -> bool:
        """Collective. Drops the turns if those of any rank have expired, and says so."""
        if have_expired := any(peers.exchange(self._have_expired, peers.everyone)):
            self._turns, self._have_expired = {}, False
        return have_expired

    def known_turns(self, kind: object) -> tuple[Turn, ...] | None:
        return None if self._have_expired else self._turns.get(kind)

    def add_turns(self, kind: object, turns: tuple[Turn, ...]) -> None:
        self._turns[kind] = turns
        # A reproducible step must not depend on the steps before it.
        self._have_expired = is_reproducible() or len(self._turns) > MAX_ORDERS


def check_replicas(program: Program, replica_size: int, peers: Peers) -> None:
    """Collective. Raises unless all replicas start the tasks that they share in one order."""
    order = shared_order(program)
    if len(set(peers.exchange(zlib.crc32(repr(order).encode()), peers.everyone))) > 1:
        verify_replicas(peers.exchange(order, peers.everyone)[::replica_size])
