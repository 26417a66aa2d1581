"""Which rewrites `kernels="auto"` keeps: those that match ATen, and beat it, on every rank."""

import logging
from collections.abc import Callable, Sequence

import torch

from optimus_fx.ir.sizes import Sizes
from optimus_fx.passes.lowering.rewrite import Rewrite
from optimus_fx.passes.lowering.trials import Outcome, Trial, describe

logger = logging.getLogger("optimus_fx")

Outcomes = dict[str, tuple[str, Outcome]]  # each rewrite's name and outcome, by its description
Agree = Callable[[Callable[[], Outcomes]], Sequence[Outcomes]]


class KernelChoices:
    """Keeps a rewrite out until `settle` has tried it, so no unchecked kernel ever trains. A
    process that is `alone` has nobody to agree with, and tries each rewrite at once."""

    def __init__(self, device: torch.device, alone: bool = False) -> None:
        self._device = device
        self.version = object()  # replaced after each round of trials
        self._alone = alone
        self._objections: dict[str, str] = {}
        self._waiting: dict[str, Trial] = {}

    def objection(self, rewrite: Rewrite, sizes: Sizes = ()) -> str:
        """Returns why not to apply `rewrite`, or "". Queues a new one's trial, at these `sizes`."""
        key = describe(rewrite)
        if key not in self._objections and key not in self._waiting:
            self._waiting[key] = Trial(rewrite, sizes)
            if self._alone:
                self.settle(lambda run: [run()])
        return self._objections.get(key, "it has not been tried")

    def settle(self, agree: Agree) -> bool:
        """Collective. Runs each rank's queued trials and records all the outcomes on all ranks.
        Returns whether there were any, in which case graphs must be lowered again."""

        def run() -> Outcomes:
            trials, self._waiting = self._waiting, {}
            return {key: (trial.name, trial.run(self._device)) for key, trial in trials.items()}

        of_ranks = agree(run)
        keys = dict.fromkeys(key for report in of_ranks for key in report)
        for key in keys:
            tried = {rank: report[key] for rank, report in enumerate(of_ranks) if key in report}
            self._objections[key] = _objection(tried)
        self.version = object() if keys else self.version
        return bool(keys)


def _objection(tried: dict[int, tuple[str, Outcome]]) -> str:
    for rank, (name, outcome) in tried.items():
        if outcome.fault:
            logger.error(
                "TRITON KERNEL REJECTED: %s does not match ATen on rank %d: %s. Every rank uses "
                "ATen in its place, so training is not affected. Please report this.",
                *(name, rank, outcome.fault),
            )
            return "MISMATCH: Triton failed its check against ATen"
    triton = sum(outcome.triton_seconds for _, outcome in tried.values())
    aten = sum(outcome.aten_seconds for _, outcome in tried.values())
    if triton == float("inf"):
        return "there was no memory to try it"
    return "" if triton < aten else f"ATen is faster, by {triton / aten:.2f}x"
