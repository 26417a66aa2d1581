"""Checks the kernels and a training step on a GPU, times them, and writes a profile."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import triton

from benchmarks.gpu_check import correctness, rates, timings

BUDGET_SECONDS = 8 * 60  # on one GPU
_LAST_START = 7 * 60  # no timing starts after this


def on_two_ranks(*command: str, smoke: bool) -> bool:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    settings |= {"BENCHMARK_SIZE": "smoke"} if smoke else {}
    run = subprocess.run([sys.executable, *launcher, *command], env=os.environ | settings)
    return run.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run each part briefly on the CPU")
    parser.add_argument("--profile", type=Path, default=Path("gpu-profile.toml"), metavar="FILE")
    options = parser.parse_args()
    smoke, start = options.smoke, time.monotonic()
    if smoke:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. `make gpu-check ARGS=--smoke` runs on the CPU.")
    if not options.profile.parent.is_dir() or options.profile.is_dir():
        parser.error(f"{options.profile} must be a file in a folder that exists")
    device = torch.device("cpu" if smoke else "cuda")
    name = "a CPU, so the times mean nothing" if smoke else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} and triton {triton.__version__}, on {name}.")

    failures = correctness.check_all(device)
    rates.write(options.profile, rates.of_device(device))
    if not failures:
        timings.report(device, has_time=lambda: time.monotonic() - start < _LAST_START)
    print(f"\nOne device took {time.monotonic() - start:.0f} s; the limit is {BUDGET_SECONDS} s.")

    if smoke or torch.cuda.device_count() > 1:
        if not on_two_ranks(
            "-m", "benchmarks.gpu_check.two_ranks", str(options.profile), smoke=smoke
        ):
            failures.append("training on two ranks")
        brief = ["--rounds=1", "--fills=full", "--splits=1", "--tuning-rounds=1"] if smoke else []
        for case in ("pp", "tp"):
            if not on_two_ranks("-m", "benchmarks.runtime.compare", case, *brief, smoke=smoke):
                failures.append(f"the {case} benchmark")
    print(f"\nWrote {options.profile}, for `optimus-fx simulate JOB --profile FILE`.")
    if failures:
        sys.exit(f"FAILED: {'; '.join(failures)}")
    print("Every check passed.")


if __name__ == "__main__":
    main()
