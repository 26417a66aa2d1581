"""Times variable-length attention on the CPU against SDPA window by window, with the backward."""

import argparse
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from tabulate import tabulate

from optimus_fx.capture.varlen import VARLEN_ATTENTION

HEADS, WIDTH = 4, 32
CASES = {
    "4 windows of 150-1,000 tokens": [150, 1000, 432, 680],
    "300 windows of 64 tokens": [64] * 300,
    "300 windows, every fifth shorter": [64, 64, 64, 64, 48] * 60,  # as at an image's edge
}


def contenders(lengths: list[int]) -> dict:
    tokens, bounds = sum(lengths), torch.tensor([0, *itertools.accumulate(lengths)])
    *inputs, gradient = (torch.randn(1, tokens, HEADS, WIDTH).transpose(1, 2) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def operator() -> tuple:
        out, _ = VARLEN_ATTENTION(*inputs, bounds, WIDTH**-0.5, False)
        return out, *torch.autograd.grad(out, inputs, gradient)

    def by_window() -> tuple:
        windows = zip(*(tensor.split(lengths, 2) for tensor in inputs), strict=True)
        out = torch.cat([F.scaled_dot_product_attention(*window) for window in windows], 2)
        return out, *torch.autograd.grad(out, inputs, gradient)

    torch.testing.assert_close(operator(), by_window())
    return {"operator": operator, "by window": by_window}


def measure(lengths: list[int], rounds: int) -> tuple[str, ...]:
    calls = contenders(lengths)
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name in list(calls)[:: -1 if index % 2 else 1]:
            # With one thread, CPU time leaves out whatever else the machine is running.
            start = time.process_time()
            calls[name]()
            seconds[name].append(time.process_time() - start)
    ratios = [theirs / own for own, theirs in zip(*seconds.values(), strict=True)]
    low, median, high = statistics.quantiles(ratios)
    times = (f"{1e3 * statistics.median(own):.1f}" for own in seconds.values())
    return *times, f"{median:.2f}x ({low:.2f}-{high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    rows = [(name, *measure(lengths, rounds)) for name, lengths in CASES.items()]
    headers = "", "operator ms", "by window ms", "speedup (quartiles)"
    print(tabulate(rows, headers, disable_numparse=True))


if __name__ == "__main__":
    main()
