"""What a step costs once it is compiled: waits for the GPU, time at a new length, and memory."""

import functools
import statistics
import warnings
from collections import Counter

import torch

import optimus_fx
from benchmarks.gpu_check.training import llava, microbatch, train
from benchmarks.harness.peak_memory import peak_bytes
from optimus_fx.clock import time_runs

_WARM_UP = 253, 255, 256, 129, 130  # after these, padded and whole lengths are both symbolic
_NEW_LENGTHS = range(131, 251, 6)
_SPIKE_SECONDS = 0.05  # beyond twice a known length's time; cuDNN takes longer to build a plan
_MEMORY_TOLERANCE = 0.15


def _trainer(model: torch.nn.Module) -> tuple[optimus_fx.CompiledModel, torch.optim.Optimizer]:
    compiled = optimus_fx.compile(model)
    return compiled, torch.optim.AdamW(compiled.parameters(), fused=True)


def synchronizations(device: torch.device) -> None:
    """Each one stops the host from running ahead of the GPU."""
    step = functools.partial(train, *_trainer(llava()))
    *first, last = (microbatch(seed, length=32, padded=True) for seed in range(0, 20, 4))
    for batch in first:
        step(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        step(last)
    waits = (one for one in caught if "called a synchronizing" in str(one.message))
    places = Counter(f"{one.filename}:{one.lineno}" for one in waits)
    print(f"A steady step synchronizes {places.total()} times.")
    assert not places, "".join(f"\n{count} at {place}" for place, count in places.most_common())


def new_lengths(device: torch.device) -> None:
    """An attention kernel that builds a plan for each shape would stall every step of real data."""
    step = functools.partial(train, *_trainer(llava()))

    def seconds(length: int) -> float:
        batch = microbatch(0, length=length, padded=length % 4 == 1)
        return time_runs(lambda: step(batch), device, 1)

    warm_up, lengths = (_WARM_UP, _NEW_LENGTHS) if device.type == "cuda" else ([], [11, 11])
    for length in warm_up:
        seconds(length)
    new, known = (sorted(map(seconds, lengths)) for _ in range(2))
    usual = statistics.median(known)
    print(f"{len(new)} new lengths, in ms: {', '.join(f'{1e3 * one:.0f}' for one in new)}.")
    print(f"The same again take {1e3 * usual:.0f} ms.")
    # One slow step may be Python's garbage collector.
    assert new[-2] < 2 * usual + _SPIKE_SECONDS or device.type == "cpu"


def peak_memory(device: torch.device) -> None:
    """The model is large enough that cuBLAS's workspaces do not matter."""
    width, length = (2048, 2048) if device.type == "cuda" else (128, 64)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 8 * width}
    compiled, optimizer = _trainer(llava(num_attention_heads=width // 64, **sizes))
    batch = [microbatch(seed, samples=4, length=length) for seed in range(2)]
    train(compiled, optimizer, batch)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        train(compiled, optimizer, batch)
        measured = torch.cuda.max_memory_allocated()
    else:
        measured = peak_bytes(compiled, optimizer, batch)
    predicted = compiled.explanation.peak_memory_bytes
    print(f"Predicted {predicted / 2**20:,.1f} MiB, and measured {measured / 2**20:,.1f} MiB.")
    assert abs(predicted / measured - 1) < _MEMORY_TOLERANCE
