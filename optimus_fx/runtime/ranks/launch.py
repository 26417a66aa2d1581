"""Joins the other ranks of a launch."""

import atexit
import functools
import logging
import os
import threading
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from optimus_fx.errors import PlanError, RankError
from optimus_fx.runtime.ranks.watchdog import WARNING_SECONDS
from optimus_fx.runtime.ranks.world import TIMEOUT_SECONDS, World
from optimus_fx.words import spans_of

logger = logging.getLogger("optimus_fx")

_POLL_SECONDS = 0.05
_LATE = "This rank still waits for the others to call compile, which is collective."


def join(timeout: float = TIMEOUT_SECONDS) -> World:
    """This process's world: torchrun's, a process group that exists, or itself alone."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) <= 1:
        is_cuda = torch.cuda.is_available()
        device = (
            torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
        )
        return World(0, 1, device, dist.HashStore())
    reminder = threading.Timer(WARNING_SECONDS, logger.warning, [_LATE])
    reminder.start()
    try:
        if not dist.is_initialized():
            _start_process_group(timeout)
        return _world_of(dist.group.WORLD)
    finally:
        reminder.cancel()


def _start_process_group(timeout: float) -> None:
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store, rank, size = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(_name_of_attempt(store, rank, size, timeout), store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size)
    atexit.register(_leave)


def _name_of_attempt(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """Agrees on a new key prefix, since torchrun's store keeps dead ranks' addresses after a
    restart. Hosts count restarts differently, so rank 0 invents it and answers each rank."""
    token = uuid.uuid4().hex
    if rank:
        store.set(f"greeting {rank}", token)
        try:
            store.wait([f"answer {token}"], timedelta(seconds=timeout))
        except RuntimeError as error:
            raise RankError("Rank 0 did not call compile, which is collective.") from error
        name = store.get(f"answer {token}").decode()
        store.set(f"{name} heard {rank}", "")
        return name
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout
    while waiting := [other for other in waiting if not store.check([f"{token} heard {other}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"Ranks {spans_of(waiting)} did not call compile, which is collective.")
        for key in (f"greeting {other}" for other in waiting):
            if store.check([key]):
                store.set(f"answer {store.get(key).decode()}", token)
        time.sleep(_POLL_SECONDS)
    return token


@functools.lru_cache(maxsize=1)
def _world_of(default_group: dist.ProcessGroup) -> World:
    """Models compiled one after another share their process groups."""
    device, host = _device(), dist.new_group(backend="gloo")
    name = [uuid.uuid4().hex]  # the store can outlive a launch
    dist.broadcast_object_list(name, 0, host)
    store = dist.PrefixStore(name[0], default_group.get_group_store())
    world = World(dist.get_rank(), dist.get_world_size(), device, store)
    world.make_groups("host", [world.everyone])
    world.make_groups("data", [world.everyone])
    world.watchdog.start()
    atexit.register(world.watchdog.stop)
    return world


def _device() -> torch.device:
    if not torch.cuda.is_available() or dist.get_backend() == "gloo":
        return torch.device("cpu")
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if ranks > gpus:
        raise PlanError(
            f"This host has {ranks} ranks and {gpus} GPUs, and ranks cannot share one. Launch "
            f"{gpus} ranks a host, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    torch.cuda.set_device(device)
    return device


def _leave() -> None:
    _world_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
