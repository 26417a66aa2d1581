"""One way to train a workload, in the form that is timed and weighed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from benchmarks.harness.peak_memory import peak_of


@dataclass
class Contender:
    label: str
    # Forward and backward. The loss is the mean over the ranks that return one.
    run: Callable[[], torch.Tensor | None]
    optimizer: torch.optim.Optimizer
    # What it holds between steps, apart from the optimizer's state.
    kept: Callable[[], Iterable[torch.Tensor]]
    keeps_gradients: bool = False

    def step(self) -> float | None:
        loss = self.run()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        return None if loss is None else loss.item()

    def peak_bytes(self) -> int:
        """Collective. It changes no weight."""
        peak = peak_of(self.run, self.optimizer, self.kept)
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        return peak


def accumulate(losses: Iterable[torch.Tensor]) -> torch.Tensor:
    """Their sum. Given a generator, each backward runs before the next forward."""
    values = []
    for loss in losses:
        loss.backward()
        values.append(loss.detach())
    return torch.stack(values).sum()
