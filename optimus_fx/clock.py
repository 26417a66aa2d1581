"""Times calls, and says whether decisions may depend on timings."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator

import torch

_LONG_ENOUGH = 0.02  # seconds; one run of such a kernel is measurement enough


def is_reproducible() -> bool:
    """Whether the order of sums must be independent of timings and of earlier batches."""
    return torch.are_deterministic_algorithms_enabled()


def time_call(call: Callable[[], object], device: torch.device) -> float:
    first = time_runs(call, device, 1)
    if device.type == "cpu" and first > _LONG_ENOUGH:
        return first
    return time_runs(call, device, 3 if device.type == "cpu" else 10)


def time_runs(call: Callable[[], object], device: torch.device, runs: int) -> float:
    """The mean of `runs` calls in a row."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(runs):
        call()
    synchronize()
    return (time.perf_counter() - start) / runs


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which scans small objects as slowly as they are made."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
