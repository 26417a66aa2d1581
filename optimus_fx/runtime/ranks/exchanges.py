"""How the hosts of a run talk: small all-reduces, and gathers of objects where ranks differ.

All of it runs on gloo, so the host never waits for its GPU. A gloo group connects every pair of
its ranks, so the world is laid out as a grid of small groups: 512 ranks take 21 sockets each.
"""

import contextlib
import hashlib
import pickle
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import sympy
import torch
import torch.distributed as dist

from optimus_fx.errors import OptimusError, RankError
from optimus_fx.passes.communication import Ranks
from optimus_fx.runtime.ranks.deadlock import DeadlockBreaker
from optimus_fx.runtime.ranks.watchdog import Watchdog
from optimus_fx.torch_private import lazy_connections
from optimus_fx.words import named_ranks

Result = TypeVar("Result")
TIMEOUT_SECONDS = 1800.0
MAX_POLLED = 48  # numbers; every poll has one length, so that ranks in different calls still meet
_WORDS = 4  # of 16 bits in a digest, so that float64 sums their squares exactly
_LONGEST_AXIS = 8


def grid_of_groups(size: int) -> list[list[Ranks]]:
    """Returns the groups along each axis of a grid of `size` ranks, the innermost axis first."""
    lengths = [1]
    for factor in sympy.factorint(size, multiple=True):
        lengths += [factor] if lengths[-1] * factor > _LONGEST_AXIS else [lengths.pop() * factor]
    axes, stride = [], 1
    for length in (length for length in lengths if length > 1):
        firsts = (rank for rank in range(size) if rank // stride % length == 0)
        axes.append([tuple(range(first, first + length * stride, stride)) for first in firsts])
        stride *= length
    return axes


class Exchanges:
    def __init__(self, rank: int, size: int, device: torch.device, store: dist.Store) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.everyone = tuple(range(size))
        self.polled_seconds = 0.0  # in all, most of it spent waiting for the last rank
        self._timeout = timedelta(seconds=TIMEOUT_SECONDS)
        self._groups: dict[tuple[str, Ranks], Any] = {}
        self._group_names: set[str] = set()
        self._axes: list[Ranks] = []  # this rank's group along each axis of the grid
        self.use_store(store)

    def use_store(self, store: dist.Store) -> None:
        self.store = store  # it works from any thread, and needs no other rank to take part
        self.watchdog = Watchdog(self.rank, store)
        self.watchdog.gpu = self.device if self.device.type == "cuda" else None
        self._deadlocks = DeadlockBreaker(store, self._group_names, self._poll)
        self.watchdog.on_tick = lambda: self._deadlocks.tick(bool(self.watchdog.call))

    def connect_hosts(self) -> None:
        """Collective. It comes before any exchange."""
        for groups in grid_of_groups(self.size):
            self.make_groups("host", groups)
            self._axes += [ranks for ranks in groups if self.rank in ranks]

    def make_groups(self, purpose: str, groups: Iterable[Ranks]) -> list[Ranks]:
        """Collective. Creates the groups that are new, and returns those that this rank is in."""
        joined = []
        for ranks in groups:
            if len(ranks) > 1 and (purpose, ranks) not in self._groups:
                backend = "gloo" if purpose == "host" or self.device.type == "cpu" else "nccl"
                # An NCCL group that connects at once queues all its messages on one communicator.
                with lazy_connections():
                    group = dist.new_group(ranks, self._timeout, backend)
                self._groups[purpose, ranks] = group
                if self.rank in ranks:
                    self._group_names.add(group.group_name)
                    joined.append(ranks)
        return joined

    @contextlib.contextmanager
    def collective(self, call: str, timeout: float | None = None) -> Iterator[None]:
        """Wraps a public call that all ranks must make. It must begin with a poll or exchange."""
        if timeout is not None and timedelta(seconds=timeout) != self._timeout:
            self._timeout = timedelta(seconds=timeout)
            for (_, ranks), group in self._groups.items():
                if group is not None and self.rank in ranks:
                    group.set_timeout(self._timeout)
        outer, self.watchdog.call = self.watchdog.call, call
        try:
            yield
        finally:
            self.watchdog.call = outer

    def agree(self, compute: Callable[[], Result]) -> list[Result]:
        """Returns every rank's `compute()`. If any rank raises, all do, so none is left waiting."""
        failure = None
        try:
            outcome = None, compute()
        except Exception as error:
            failure = error
            kind = type(error) if isinstance(error, OptimusError) else RankError
            outcome = kind, f"{error}" if kind is type(error) else repr(error)  # type: ignore[assignment]
        outcomes = self.exchange(outcome, self.everyone)
        if failure is not None:
            raise failure
        for rank, (failed, result) in enumerate(outcomes):
            if failed is not None:
                raise failed(f"On rank {rank}: {result}")
        return [result for _, result in outcomes]

    def exchange(self, item: Any, ranks: Ranks) -> list[Any]:
        """Returns the item of each of the `ranks`. If the whole world's are equal, none is sent."""
        if ranks == self.everyone and self.size > 1 and self.poll(pickle.dumps(item)) is not None:
            return [item] * self.size
        return self.gather(item, ranks)

    def gather(self, item: Any, ranks: Ranks) -> list[Any]:
        """Returns the item of each of the `ranks`, which must be known to be in the same call."""
        if len(ranks) == 1:
            return [item]
        with self.watchdog.waiting(ranks):
            return self._gather_objects(item, ranks)

    def all_to_all(self, items: Sequence[Any], ranks: Ranks) -> list[Any]:
        """Sends each of the `ranks` its item, and returns those that they have for this one."""
        group, parcels = self._groups["host", ranks], list(map(pickle.dumps, items))
        sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        lengths = torch.tensor(list(map(len, parcels)), device="cpu")
        with self.watchdog.waiting(ranks):
            dist.all_to_all_single(expected := torch.empty_like(lengths), lengths, group=group)
            received = sent.new_empty(int(expected.sum()))
            dist.all_to_all_single(received, sent, expected.tolist(), lengths.tolist(), group)
        return [pickle.loads(parcel.numpy().data) for parcel in received.split(expected.tolist())]

    def poll(self, same: bytes, numbers: Sequence[float] = ()) -> list[float] | None:
        """One small all-reduce. Returns the sums of all ranks' `numbers`, padded with zeros, or
        None if their `same` differ. Raises on every rank if they are in different calls."""
        start = time.perf_counter()
        with self._deadlocks.exchanging(), self.watchdog.waiting(self.everyone):
            sums, calls = self._poll(self.watchdog.call, same, numbers)
        self.polled_seconds += time.perf_counter() - start
        if calls:
            raise RankError(_different_calls(calls))
        return sums

    def _poll(
        self, call: str, same: bytes = b"", numbers: Sequence[float] = ()
    ) -> tuple[list[float] | None, list[str]]:
        words = [*_digest(call.encode()), *_digest(same)]
        row = [*words, *(word**2 for word in words), *numbers, *[0] * (MAX_POLLED - len(numbers))]
        sums = self._sum_on_host(torch.tensor(row, dtype=torch.float64, device="cpu")).tolist()
        # Numbers are all equal exactly if their variance is zero.
        pairs = zip(sums[: len(words)], sums[len(words) :], strict=False)
        are_equal = [int(total) ** 2 == self.size * int(squares) for total, squares in pairs]
        if not all(are_equal[:_WORDS]):
            return None, self._gather_objects(call, self.everyone)
        return sums[-MAX_POLLED:] if all(are_equal) else None, []

    def _sum_on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        for ranks in self._axes:
            dist.all_reduce(tensor, group=self._groups["host", ranks])
        return tensor

    def _gather_objects(self, item: Any, ranks: Ranks) -> list[Any]:
        items = [item]
        for group in self._axes if ranks == self.everyone else [ranks]:
            gathered: list[Any] = [None] * len(group)
            dist.all_gather_object(gathered, items, self._groups["host", group])
            items = [item for of_rank in gathered for item in of_rank]
        return items


def _digest(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{_WORDS}H", hashlib.blake2b(data, digest_size=2 * _WORDS).digest())


def _different_calls(calls: list[str]) -> str:
    alike = defaultdict(list)
    for rank, call in enumerate(calls):
        alike[call].append(rank)
    words = [f"{named_ranks(ranks)} called {call}" for call, ranks in alike.items()]
    text = f"Ranks disagree: {', and '.join(words)}. These are collective: call each on every rank."
    if "step" in alike or "evaluate" in alike:
        text += " A replica whose data has ended can pass an empty list."
    return text
