"""Joins the other ranks of a launch."""

import atexit
import contextlib
import functools
import logging
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from optimus_fx.errors import PlanError, RankError
from optimus_fx.runtime.ranks.exchanges import TIMEOUT_SECONDS
from optimus_fx.runtime.ranks.watchdog import WARNING_SECONDS
from optimus_fx.runtime.ranks.world import World
from optimus_fx.torch_private import abort_process_groups
from optimus_fx.words import spans_of

logger = logging.getLogger("optimus_fx")

_POLL_SECONDS = 0.05
_PARTING_SECONDS = 5.0
_DRAINING_SECONDS = 30.0
# The variables in which other launchers give the world size, the rank and the local rank.
_LAUNCHERS = {
    "mpirun": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mpiexec": ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
}
_LATE = "This rank still waits for the others to call compile, which is collective."


def join(timeout: float = TIMEOUT_SECONDS) -> World:
    """This process's world: its launcher's, a process group that exists, or itself alone."""
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        os.environ.update(_as_torchrun_would(os.environ))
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


def is_launched() -> bool:
    """Whether torchrun or another launcher has started this process as one of its ranks."""
    return "WORLD_SIZE" in os.environ or bool(_as_torchrun_would(os.environ))


def _as_torchrun_would(environment: Mapping[str, str]) -> dict[str, str]:
    """Translates another launcher's variables. Without them, each task would train alone."""
    variables = dict(environment)
    if "SLURM_STEP_ID" in variables or variables.get("SLURM_PROCID", "0") != "0":
        # A batch script has SLURM_NTASKS too, though it is one process.
        variables.setdefault("SLURM_STEP_NUM_TASKS", variables.get("SLURM_NTASKS", "1"))
    for launcher, (size, rank, local_rank) in _LAUNCHERS.items():
        if int(variables.get(size, "1")) > 1:
            if not {"MASTER_ADDR", "MASTER_PORT"} <= variables.keys():
                raise PlanError(
                    f"{launcher} started {variables[size]} tasks, which cannot find each other. "
                    "Export MASTER_ADDR (the first host) and MASTER_PORT, or start torchrun once a "
                    "host. If each task should train alone, export WORLD_SIZE=1."
                )
            local = variables.get(local_rank, variables.get("SLURM_LOCALID", "0"))
            return {"WORLD_SIZE": variables[size], "RANK": variables[rank], "LOCAL_RANK": local}
    return {}


def _start_process_group(timeout: float) -> None:
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store, rank, size = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(_name_of_attempt(store, rank, size, timeout), store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size)
    atexit.register(_leave, backend, fresh, size)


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
    world = World(dist.get_rank(), dist.get_world_size(), _device(), dist.HashStore())
    world.connect_hosts()
    with world.collective("compile"):
        name = world.exchange(uuid.uuid4().hex, world.everyone)[0]  # a store can outlive a launch
        if world.is_nccl:
            gpu = str(torch.cuda.get_device_properties(world.device).uuid)
            check_gpus(world.exchange((socket.gethostname(), gpu), world.everyone))
    world.use_store(dist.PrefixStore(name, default_group.get_group_store()))
    world.connect_groups("data", [world.everyone])
    world.sum(torch.zeros(1, device=world.device))  # as each step's loss is
    world.watchdog.start()
    atexit.register(world.watchdog.stop)
    return world


def _device() -> torch.device:
    """A launcher may show each rank only its own GPU, whatever its local rank."""
    if not torch.cuda.is_available() or dist.get_backend() == "gloo":
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def check_gpus(gpus: list[tuple[str, str]]) -> None:
    """`gpus` has each rank's host and GPU."""
    firsts: dict[tuple[str, str], int] = {}
    for rank, gpu in enumerate(gpus):
        if (first := firsts.setdefault(gpu, rank)) != rank:
            raise PlanError(
                f"Ranks {first} and {rank} have the same GPU on {gpu[0]}, and cannot share it. "
                "Launch one rank for each GPU, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
            )


def _leave(backend: str, store: dist.Store, size: int) -> None:
    """Destroying an NCCL group is collective, so a rank that left alone would hang. Aborting is
    not. A rank that has not failed first ends its own work, and gives the others a moment."""
    _world_of.cache_clear()
    if not dist.is_initialized():
        return
    if backend != "nccl":
        return dist.destroy_process_group()
    if getattr(sys, "last_value", None) is None:  # Python sets it for an uncaught exception
        with contextlib.suppress(RuntimeError):  # the store's process has left, or a rank is late
            # After `sys.exit` in mid-step, the GPU may be waiting for a message that never comes.
            deadline = time.monotonic() + _DRAINING_SECONDS
            while not torch.cuda.current_stream().query() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if store.add("leaving", 1) == size:
                store.set("all are leaving", "")
            store.wait(["all are leaving"], timedelta(seconds=_PARTING_SECONDS))
    abort_process_groups()
