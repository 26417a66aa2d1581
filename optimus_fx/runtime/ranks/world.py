"""The transport of tensors between ranks, on c10d: NCCL on CUDA, gloo on a CPU."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from optimus_fx.passes.communication import Pending, Ranks
from optimus_fx.runtime.ranks.exchanges import Exchanges
from optimus_fx.runtime.ranks.experts import ExpertExchanges

Tensor = torch.Tensor
Route = tuple[int, int, str]  # sender, receiver and channel

CHANNELS = ("llm", "encoder")
_WARM_UP_BYTES = 1 << 10, 64 << 20  # NCCL takes other algorithms for small and large messages
# On NCCL, the forms that take a list allocate a flat copy. PyTorch 2.13 has renamed the others.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)


class World(Exchanges, ExpertExchanges):
    """A `Transport`, and the exchanges by which its ranks agree."""

    def __init__(self, rank: int, size: int, device: torch.device, store: dist.Store) -> None:
        super().__init__(rank, size, device, store)
        self.is_nccl = device.type == "cuda"
        self.failures_handled = 0
        self._connected: set[Route] = set()

    def connect_groups(self, purpose: str, groups: Iterable[Ranks]) -> None:
        """Collective. Creates "tensor" groups, which serve CP too, or "expert" or "data" ones. NCCL
        connects an algorithm at its first use, which blocks and takes memory, so each collective of
        a step runs now."""
        for ranks in self.make_groups(purpose, groups):
            for nbytes in _WARM_UP_BYTES if self.is_nccl else ():
                rows = torch.zeros(len(ranks), -(-nbytes // 4 // len(ranks)), device=self.device)
                if purpose == "expert":
                    ones = [1] * len(ranks)
                    self.swap_rows(rows, ones, torch.empty_like(rows), ones, ranks)()
                    continue
                if purpose == "tensor":
                    self.all_reduce(rows, ranks)()
                self._gather(rows, rows[ranks.index(self.rank)], purpose, ranks)()
                self._scatter_sum(rows, self._groups[purpose, ranks])()

    def make_channels(self) -> None:
        """Collective. With a group for each direction, a posted receive holds up no send. NCCL
        gives each pair of ranks a communicator of its own, so these groups run no collective."""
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

    def swap(self, parcels: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
        """Sends each rank its parcel of bytes, and returns the parcels of these `lengths` that
        they have for this one."""
        sent, group = torch.cat(list(parcels)), self._groups["data", self.everyone]
        received = sent.new_empty(sum(lengths))
        with self.watchdog.waiting(self.everyone):
            dist.all_to_all_single(received, sent, list(lengths), list(map(len, parcels)), group)
        return list(received.split(list(lengths)))

    def swap_rows(
        self, rows: Tensor, sends: list[int], out: Tensor, receives: list[int], ranks: Ranks
    ) -> Pending:
        group = self._groups["expert", ranks]
        work = dist.all_to_all_single(out, rows, receives, sends, group, async_op=True)
        return _pending(work, out, rows)

    def all_reduce(self, tensor: Tensor, ranks: Ranks) -> Pending:
        group = self._groups["tensor", ranks]
        return _pending(dist.all_reduce(tensor, group=group, async_op=True), tensor)

    def gather_shards(self, shard: Tensor, ranks: Ranks) -> Pending:
        return self._gather(shard.new_empty(len(ranks), *shard.shape), shard, "tensor", ranks)

    def scatter_sum(self, stacked: Tensor, ranks: Ranks) -> Pending:
        return self._scatter_sum(stacked, self._groups["tensor", ranks])

    def all_gather(self, flat: Tensor, ranks: Ranks) -> Pending:
        pieces = flat.chunk(len(ranks))
        if self.is_nccl:
            return self._gather(flat, pieces[ranks.index(self.rank)], "data", ranks)
        # gloo's own all-gather fills a new buffer of the whole size, and then copies that.
        group, pairs = self._groups["data", ranks], zip(pieces, ranks, strict=True)
        waits = [_pending(dist.broadcast(*pair, group, async_op=True), flat) for pair in pairs]
        return lambda: [wait() for wait in waits][0]  # noqa: RUF015

    def _gather(self, whole: Tensor, piece: Tensor, purpose: str, ranks: Ranks) -> Pending:
        gather, group = getattr(dist, _ALL_GATHER), self._groups[purpose, ranks]
        return _pending(gather(whole.view(-1), piece.view(-1), group, async_op=True), whole, piece)

    def reduce_scatter(self, flat: Tensor, ranks: Ranks) -> Pending:
        return self._scatter_sum(flat.view(len(ranks), -1), self._groups["data", ranks])

    def unshard(self, shard: Tensor, sharers: Ranks, copies: Ranks) -> Pending:
        whole = shard.new_empty(len(sharers), len(shard))
        if len(copies) > 1:
            with self.watchdog.waiting(copies):
                self.all_gather(shard, copies)()
        whole[sharers.index(self.rank)] = shard
        return self.all_gather(whole.view(-1), sharers)

    def reshard(self, flat: Tensor, sharers: Ranks, copies: Ranks) -> Pending:
        pending = self.reduce_scatter(flat, sharers)
        if len(copies) < 2:
            return pending
        with self.watchdog.waiting(sharers):
            return self.reduce_scatter(pending(), copies)

    def _scatter_sum(self, stacked: Tensor, group: Any) -> Pending:
        piece = torch.empty_like(stacked[0])  # now, since an error in a wait counts as a lost rank
        if self.is_nccl:
            scatter = getattr(dist, _REDUCE_SCATTER)
            work = scatter(piece.view(-1), stacked.view(-1), group=group, async_op=True)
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
