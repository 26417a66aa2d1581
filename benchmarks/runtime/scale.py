"""One rank's host time and control traffic for a clipped step, in a simulated world of any size.

The other ranks are taken to answer at once and alike, so the network's time is not counted.
"""

import pickle
import statistics
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from tabulate import tabulate

from benchmarks.workloads.narrow import narrow_llava, narrow_microbatch
from optimus_fx import CompiledModel, Plan
from optimus_fx.runtime.ranks.exchanges import grid_of_groups
from optimus_fx.runtime.ranks.world import World

SIZES, WARM_UP, ROUNDS = (8, 64, 512), 7, 21


class SimulatedWorld(World):
    def __init__(self, size: int) -> None:
        super().__init__(0, size, torch.device("cpu"), dist.HashStore())
        self.traffic: Counter[str] = Counter()

    def make_groups(self, purpose: str, groups: Iterable[Any]) -> list[Any]:
        return []

    def _sum_on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        self.traffic.update({"all-reduces": 1, "bytes": tensor.nbytes})
        return tensor * self.size

    def _gather_objects(self, item: Any, ranks: Any) -> list[Any]:
        sent = pickle.dumps(item)
        self.traffic.update({"gathers": 1, "bytes": len(sent) * len(ranks)})
        return [pickle.loads(sent) for _ in ranks]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> None:
        pass

    def all_gather(self, flat: torch.Tensor, ranks: Any) -> Any:
        return lambda: flat

    def reduce_scatter(self, flat: torch.Tensor, ranks: Any) -> Any:
        return lambda: flat.chunk(len(ranks))[0]


def measure(size: int) -> list[object]:
    world, batch = SimulatedWorld(size), narrow_microbatch()
    compiled = CompiledModel(narrow_llava(32, 24), Plan(), world, None)
    optimizer, seconds = torch.optim.AdamW(compiled.parameters()), []
    for _ in range(WARM_UP + ROUNDS):
        world.traffic.clear()
        start, polled = time.thread_time(), world.polled_seconds
        compiled.step(batch)
        compiled.clip_grad_norm_(1.0)
        seconds.append((time.thread_time() - start, world.polled_seconds - polled))
        optimizer.step()
        optimizer.zero_grad()
    whole, polls = (1e3 * statistics.median(x) for x in zip(*seconds[WARM_UP:], strict=True))
    sockets = sum(len(groups[0]) - 1 for groups in grid_of_groups(size))
    traffic = (world.traffic[key] for key in ("all-reduces", "gathers", "bytes"))
    return [size, whole, polls, *traffic, sockets]


def main() -> None:
    torch.set_num_threads(1)
    headers = "ranks", "host ms", "in polls", "all-reduces", "gathers", "bytes", "sockets"
    print(tabulate(map(measure, SIZES), headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
