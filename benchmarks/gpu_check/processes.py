"""Runs each check in processes of its own, since a failed device assert ends a CUDA context."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.harness import ranks

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
_POLL_SECONDS = 0.05


class Check(NamedTuple):
    name: str
    function: Callable[[torch.device], None]  # it prints what it measures, and raises to fail
    ranks: int = 1


def context_for(device: torch.device) -> BaseContext:
    """CUDA does not survive a fork. On a CPU, a fork saves each process's imports."""
    return multiprocessing.get_context("spawn" if device.type == "cuda" else "fork")


def start(device: torch.device, function: Callable[..., None], *args: object) -> BaseProcess:
    process = context_for(device).Process(target=_lead_a_group, args=(function, *args))
    process.start()
    return process


def _lead_a_group(function: Callable[..., None], *args: object) -> None:
    os.setpgid(0, 0)
    torch.set_num_threads(1)
    function(*args)


def stop(process: BaseProcess) -> None:
    """Ends the process, and those that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()  # it may not lead a group yet
    process.join()


def _as_ranks(count: int) -> list[dict[str, str]]:
    """Returns the environment that torchrun would give each rank."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= _ON_LOOPBACK | {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _run_rank(check: Check, device: torch.device, log: Path, deadline: float) -> None:
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    # The log of a check that hangs then shows where.
    faulthandler.dump_traceback_later(max(deadline - time.monotonic() - 1, 1))
    torch.backends.cudnn.allow_tf32 = False
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    try:
        check.function(device)
        ranks.barrier()
    except Exception:
        traceback.print_exc(limit=-12)
        os._exit(1)  # an orderly exit could wait for the other rank


class _Running:
    def __init__(self, check: Check, device: torch.device, log: Path, deadline: float) -> None:
        self.check, self._log, self._deadline = check, log, deadline
        self._began = time.monotonic()
        log.write_text("")
        self.processes = []
        for settings in _as_ranks(check.ranks):
            with mock.patch.dict(os.environ, settings):  # some modules read it as they are imported
                self.processes.append(start(device, _run_rank, check, device, log, deadline))

    def verdict(self) -> str | None:
        """Returns None while it runs."""
        codes = [process.exitcode for process in self.processes]
        if any(codes):
            return "FAIL"
        if None not in codes:
            return "pass"
        return "FAIL, out of time" if time.monotonic() > self._deadline else None

    def report(self, verdict: str) -> None:
        output = self._log.read_text(errors="replace").strip("\n")
        heading = f"[{verdict}] {self.check.name}, {time.monotonic() - self._began:.0f} s"
        print(f"\n{heading}\n{output}".rstrip(), flush=True)


def run_checks(
    checks: Sequence[Check], device: torch.device, deadline: float, at_once: int = 1
) -> list[str]:
    """Prints each verdict as it comes. Returns the names of the checks that did not pass."""
    waiting, running, failures = list(checks), [], []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as on_exit:
        on_exit.callback(lambda: [stop(process) for run in running for process in run.processes])
        while waiting or running:
            if waiting and len(running) < at_once:
                check = waiting.pop(0)
                running.append(_Running(check, device, Path(folder, check.name), deadline))
            for run in list(running):
                if verdict := run.verdict():
                    for process in run.processes:
                        stop(process)
                    running.remove(run)
                    run.report(verdict)
                    failures += [] if verdict == "pass" else [run.check.name]
            time.sleep(_POLL_SECONDS)
    return failures
