"""The ranks of a run, on c10d: NCCL on CUDA, gloo on a CPU."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from optimus_fx.errors import OptimusError, RankError
from optimus_fx.passes.communication import Pending, Ranks
from optimus_fx.runtime.ranks.deadlock import DeadlockBreaker
from optimus_fx.runtime.ranks.watchdog import Watchdog
from optimus_fx.words import named_ranks

Tensor = torch.Tensor
Result = TypeVar("Result")
Route = tuple[int, int, str]  # sender, receiver and channel

CHANNELS = ("llm", "encoder")
TIMEOUT_SECONDS = 1800.0


class World:
    """A `Transport`, and the host-side exchanges by which ranks agree."""

    def __init__(self, rank: int, size: int, device: torch.device, store: dist.Store) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.everyone = tuple(range(size))
        self.store = store  # it works from any thread, and needs no other rank to take part
        self.watchdog = Watchdog(rank, store)
        self._deadlocks = DeadlockBreaker(
            store, lambda call: self._gather_objects((call, None), self.everyone)
        )
        self.watchdog.on_tick = lambda: self._deadlocks.tick(bool(self.watchdog.call))
        self.failures_handled = 0
        self._timeout = timedelta(seconds=TIMEOUT_SECONDS)
        self._groups: dict[tuple[str, Ranks], Any] = {}
        self._connected: set[Route] = set()

    @contextlib.contextmanager
    def collective(self, call: str, timeout: float | None = None) -> Iterator[None]:
        """Wraps a public call that all ranks must make. The call must begin with an exchange."""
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
        if len(ranks) == 1:
            return [item]
        turn = self._deadlocks.exchanging() if ranks == self.everyone else contextlib.nullcontext()
        with turn, self.watchdog.waiting(ranks):
            calls, items = zip(
                *self._gather_objects((self.watchdog.call, item), ranks), strict=True
            )
        if len(set(calls)) > 1:
            raise RankError(_different_calls(dict(zip(ranks, calls, strict=True))))
        return list(items)

    def _gather_objects(self, item: Any, ranks: Ranks) -> list[Any]:
        items = [None] * len(ranks)
        dist.all_gather_object(items, item, self._groups["host", ranks])
        return items

    def make_groups(self, purpose: str, groups: Iterable[Ranks]) -> None:
        """Collective. Creates groups and uses each once, since NCCL's first use blocks."""
        for ranks in groups:
            if len(ranks) > 1 and (purpose, ranks) not in self._groups:
                backend = "gloo" if purpose == "host" or self.device.type == "cpu" else "nccl"
                group = self._groups[purpose, ranks] = dist.new_group(ranks, self._timeout, backend)
                if self.rank in ranks:
                    self._deadlocks.our_groups.add(group.group_name)
                if backend == "nccl" and self.rank in ranks:
                    dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def make_channels(self) -> None:
        """Collective. With a group for each direction, a posted receive holds up no send."""
        for channel in CHANNELS:
            self.make_groups(f"{channel} up", [self.everyone])
            self.make_groups(f"{channel} down", [self.everyone])

    def connect(self, routes: Iterable[Route]) -> None:
        """Use each new route once, in one global order. Both its ends must call this."""
        for sender, receiver, channel in sorted(set(routes) - self._connected):
            if self.rank == sender:
                self.send(torch.zeros(1, device=self.device), receiver, channel)()
            elif self.rank == receiver:
                self.receive([1], torch.get_default_dtype(), sender, channel)()
            if self.rank in (sender, receiver):
                self._connected.add((sender, receiver, channel))

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrites `tensor` with rank 0's."""
        if self.size > 1 and tensor.numel():
            moved = tensor.to(self.device).clone(memory_format=torch.contiguous_format)
            as_bytes = moved.view(-1).view(torch.uint8)  # the back ends lack some types
            dist.broadcast(as_bytes, 0, self._groups["data", self.everyone])
            if not torch.equal(moved.to(tensor.device), tensor):  # expanded tensors refuse `copy_`
                tensor.copy_(moved)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over all ranks, in place."""
        if self.size > 1:
            with self.watchdog.waiting(self.everyone):
                dist.all_reduce(tensor, group=self._groups["data", self.everyone])
        return tensor

    def all_reduce(self, tensor: Tensor, ranks: Ranks) -> Pending:
        group = self._groups["tensor", ranks]
        return _pending(dist.all_reduce(tensor, group=group, async_op=True), tensor)

    def gather_shards(self, shard: Tensor, ranks: Ranks) -> Pending:
        stacked, group = shard.new_empty(len(ranks), *shard.shape), self._groups["tensor", ranks]
        return _pending(dist.all_gather(list(stacked), shard, group, async_op=True), stacked, shard)

    def scatter_sum(self, stacked: Tensor, ranks: Ranks) -> Pending:
        return self._scatter_sum(stacked, self._groups["tensor", ranks])

    def all_gather(self, flat: Tensor, ranks: Ranks) -> Pending:
        pieces, group = list(flat.chunk(len(ranks))), self._groups["data", ranks]
        piece = pieces[ranks.index(self.rank)]
        return _pending(dist.all_gather(pieces, piece, group, async_op=True), flat)

    def reduce_scatter(self, flat: Tensor, ranks: Ranks) -> Pending:
        return self._scatter_sum(flat.view(len(ranks), -1), self._groups["data", ranks])

    def _scatter_sum(self, stacked: Tensor, group: Any) -> Pending:
        piece = torch.empty_like(stacked[0])  # now, since an error in a wait counts as a lost rank
        if self.device.type == "cuda":
            work = dist.reduce_scatter(piece, list(stacked), group=group, async_op=True)
            return _pending(work, piece, stacked)
        # gloo's own reduce-scatter moves as many bytes as an all-reduce; this moves half.
        received = torch.empty_like(stacked)
        work = dist.all_to_all_single(received, stacked, group=group, async_op=True)
        arrive = _pending(work, received, stacked)
        return lambda: torch.sum(arrive(), 0, out=piece)

    def send(self, tensor: Tensor, to: int, channel: str) -> Pending:
        return self._message(dist.isend(tensor, to, self._channel(self.rank, to, channel)), tensor)

    def receive(
        self, sizes: Sequence[int], dtype: torch.dtype, sender: int, channel: str
    ) -> Pending:
        tensor = torch.empty(sizes, dtype=dtype, device=self.device)
        work = dist.irecv(tensor, sender, self._channel(sender, self.rank, channel))
        return self._message(work, tensor)

    def _message(self, work: Any, tensor: Tensor) -> Pending:
        """Times out gloo's messages, which keep their group's first timeout. NCCL's would block."""
        return _pending(work, tensor, timeout=self._timeout if self.device.type == "cpu" else None)

    def _channel(self, sender: int, receiver: int, channel: str) -> Any:
        return self._groups[f"{channel} {'up' if sender < receiver else 'down'}", self.everyone]


def _pending(work: Any, *buffers: Tensor, timeout: timedelta | None = None) -> Pending:
    """Keeps the buffers alive until the wait, which returns the first."""

    def wait() -> Tensor:
        work.wait(*filter(None, [timeout]))
        return buffers[0]

    return wait


def _different_calls(calls: dict[int, str]) -> str:
    alike = defaultdict(list)
    for rank, call in calls.items():
        alike[call].append(rank)
    words = [f"{named_ranks(ranks)} called {call}" for call, ranks in alike.items()]
    text = f"Ranks disagree: {', and '.join(words)}. These are collective: call each on every rank."
    if "step" in alike or "evaluate" in alike:
        text += " A replica whose data has ended can pass an empty list."
    return text
