"""Gets a step's records. Each rank of a replica runs the host pass for a share of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from optimus_fx.capture.batch import Microbatch
from optimus_fx.capture.host_pass import HostPass
from optimus_fx.capture.record import Record
from optimus_fx.runtime.ranks.world import World


class Mode(NamedTuple):
    backward: bool
    profile: bool = False
    is_dry: bool = False  # only compiled or timed, so it does not count as a step
    is_timed: bool = False
    predicted: tuple[str, ...] = ()  # the model's outputs that `predict` asks for


class StepRecords:
    """Random numbers that `forward` draws on the host are seeded by the `step`, the replica, the
    microbatch, and the seed of the rank that records the microbatch."""

    def __init__(
        self,
        host: HostPass,
        microbatches: Sequence[Microbatch],
        mode: Mode,
        step: int,
        world: World,
        replica: tuple[int, ...],
        known: Sequence[Record] = (),
    ) -> None:
        """Records this rank's share of those after the `known` ones. In a replica of several ranks,
        it traces nothing yet."""
        self._host, self._microbatches, self._mode = host, microbatches, mode
        self._world, self._replica, self._step = world, replica, step
        self._records = dict(enumerate(known))
        self.unknown: set[int] = set()  # new microbatches, which the whole replica must trace
        self._share = share = range(len(known), len(microbatches))[
            replica.index(world.rank) :: len(replica)
        ]
        if host.is_stateful and len(replica) > 1:
            self.unknown.update(range(len(known), len(microbatches)))
        elif share:
            self._record(share, [torch.initial_seed()], may_trace=len(replica) == 1)

    def _record(self, indices: Sequence[int], seeds: Sequence[int], may_trace: bool) -> None:
        mode = self._mode
        with self._host.recording(mode.backward, mode.is_dry, mode.predicted) as record:
            for index in indices:
                stream = seeds[index % len(seeds)], self._step, self._replica[0], index
                home = self._microbatches[index].home
                seed = home.seed if home else hash(stream) % 2**63
                recorded = record(self._microbatches[index], seed, may_trace)
                if recorded is None:
                    self.unknown.add(index)
                else:
                    self._records[index] = recorded

    def trace(self, unknown: Sequence[int], seeds: Sequence[int]) -> None:
        """Traces `unknown` in the same order on all ranks of a replica, so templates match."""
        self._record(unknown, seeds, may_trace=True)

    def gathered(self) -> list[Record]:
        """Collective in a replica. Takes each record from one rank, so set order cannot matter."""
        replica, batches = self._replica, [own.tensors for own in self._microbatches]
        if len(replica) > 1:
            packed = {index: self._records[index].packed(batches[index]) for index in self._share}
            for sent in self._world.gather(packed, replica):
                others = sent.keys() - packed.keys()
                self._records |= {at: sent[at].unpacked(batches[at]) for at in others}
        return [self._records[index] for index in range(len(batches))]
