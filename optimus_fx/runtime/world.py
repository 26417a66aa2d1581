"""The ranks of a run, on c10d: NCCL on CUDA, gloo on a CPU."""

import atexit
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from optimus_fx.errors import OptimusError, PlanError
from optimus_fx.passes.communication import Pending, Ranks

Tensor = torch.Tensor
Result = TypeVar("Result")
Route = tuple[int, int, str]  # sender, receiver and channel

CHANNELS = ("llm", "encoder")


class World:
    """A `Transport`, and the host-side exchanges by which ranks agree."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.everyone = tuple(range(size))
        self._groups: dict[tuple[str, Ranks], Any] = {}
        self._connected: set[Route] = set()

    def agree(self, compute: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If any rank raises, all do, so none is left waiting."""
        failure = None
        try:
            outcome = None, compute()
        except Exception as error:
            failure = error
            kind = type(error) if isinstance(error, OptimusError) else RuntimeError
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
        items = [None] * len(ranks)
        dist.all_gather_object(items, item, self._groups["host", ranks])
        return items

    def make_groups(self, purpose: str, groups: Iterable[Ranks]) -> None:
        """Collective. NCCL builds a communicator at its first use, which blocks, so use it now."""
        for ranks in groups:
            if len(ranks) > 1 and (purpose, ranks) not in self._groups:
                backend = "gloo" if purpose == "host" or self.device.type == "cpu" else "nccl"
                group = self._groups[purpose, ranks] = dist.new_group(ranks, backend=backend)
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
        """From rank 0, in place."""
        if self.size > 1 and tensor.numel():
            moved = tensor.to(self.device).clone(memory_format=torch.contiguous_format)
            as_bytes = moved.view(-1).view(torch.uint8)  # the back ends lack some types
            dist.broadcast(as_bytes, 0, self._groups["data", self.everyone])
            if not torch.equal(moved.to(tensor.device), tensor):  # an expanded one takes no copy
                tensor.copy_(moved)

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._groups["data", self.everyone])
        return tensor

    def all_reduce(self, tensor: Tensor, ranks: Ranks) -> Pending:
        group = self._groups["tensor", ranks]
        return _pending(dist.all_reduce(tensor, group=group, async_op=True), tensor)

    def all_gather(self, flat: Tensor, ranks: Ranks) -> Pending:
        pieces, group = list(flat.chunk(len(ranks))), self._groups["data", ranks]
        own = pieces[ranks.index(self.rank)]
        return _pending(dist.all_gather(pieces, own, group, async_op=True), flat)

    def reduce_scatter(self, flat: Tensor, ranks: Ranks) -> Pending:
        group = self._groups["data", ranks]
        if self.device.type == "cuda":
            own = flat.new_empty(len(flat) // len(ranks))
            pieces = list(flat.chunk(len(ranks)))
            return _pending(dist.reduce_scatter(own, pieces, group=group, async_op=True), own, flat)
        # gloo's own reduce-scatter moves as many bytes as an all-reduce; this moves half.
        received = torch.empty_like(flat)
        arrive = _pending(
            dist.all_to_all_single(received, flat, group=group, async_op=True), received, flat
        )
        return lambda: arrive().view(len(ranks), -1).sum(0)

    def send(self, tensor: Tensor, to: int, channel: str) -> Pending:
        return _pending(dist.isend(tensor, to, self._channel(self.rank, to, channel)), tensor)

    def receive(
        self, sizes: Sequence[int], dtype: torch.dtype, sender: int, channel: str
    ) -> Pending:
        tensor = torch.empty(sizes, dtype=dtype, device=self.device)
        return _pending(
            dist.irecv(tensor, sender, self._channel(sender, self.rank, channel)), tensor
        )

    def _channel(self, sender: int, receiver: int, channel: str) -> Any:
        return self._groups[f"{channel} {'up' if sender < receiver else 'down'}", self.everyone]


def _pending(work: Any, *buffers: Tensor) -> Pending:
    """Keeps the buffers alive until the wait, which returns the first."""

    def wait() -> Tensor:
        work.wait()
        return buffers[0]

    return wait


def join() -> World:
    """This process's world: torchrun's, a process group that exists, or itself alone."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(_leave)
    if dist.is_initialized():
        return _world_of(dist.group.WORLD)
    is_cuda = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
    return World(0, 1, device)


@functools.lru_cache(maxsize=1)
def _world_of(default_group: object) -> World:
    """Models compiled one after another share their process groups."""
    device = torch.device("cpu")
    if torch.cuda.is_available() and dist.get_backend() != "gloo":
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if ranks > gpus:
            raise PlanError(
                f"This host has {ranks} ranks and {gpus} GPUs, and ranks cannot share one. Launch "
                f"{gpus} ranks a host, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
            )
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
        torch.cuda.set_device(device)
    world = World(dist.get_rank(), dist.get_world_size(), device)
    world.make_groups("host", [world.everyone])
    world.make_groups("data", [world.everyone])
    return world


def _leave() -> None:
    _world_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
