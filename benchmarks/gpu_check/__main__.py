"""Checks training steps and the kernels on a GPU, times them, and writes a profile."""

import argparse
import os
import sys
import time
from pathlib import Path


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--smoke", action="store_true", help="run each part briefly on the CPU")
    parser.add_argument("--profile", type=Path, default=Path("gpu-profile.toml"), metavar="FILE")
    parser.add_argument("--only", nargs="+", default=[], metavar="CHECK", help="run just these")
    options = parser.parse_args()
    if not options.profile.parent.is_dir() or options.profile.is_dir():
        parser.error(f"{options.profile} must be a file in a folder that exists")
    if options.smoke:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "BENCHMARK_SIZE": "smoke"}

    # These read the environment as they are imported.
    import torch

    from benchmarks.gpu_check import checks

    if not set(options.only) <= set(checks.NAMES):
        parser.error(f"--only takes any of: {' '.join(checks.NAMES)}")
    if not options.smoke and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. `make gpu-check ARGS=--smoke` runs on the CPU.")
    if failures := checks.run(options.only or checks.NAMES, options.smoke, options.profile, start):
        sys.exit(f"\nFAILED: {' '.join(failures)}")
    print("\nEvery check passed.")


if __name__ == "__main__":
    main()
