"""Deals each step's samples to the replicas, as microbatches.

The order of the samples does not depend on the number of replicas, so a run can resume on more or
fewer ranks. A replica that gets no microbatch in a round is given an empty one, to keep in step.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from optimus_fx.checkpoint.randomness import random_state, seeded_state, set_random_state


@dataclass(frozen=True)
class Deal:
    """A `step` and a `microbatch` count samples. A round has one microbatch for each replica. The
    last step is cut to a multiple of `unit`. Its last round may be filled up with the first
    samples, as accelerate does."""

    step: int
    microbatch: int
    replica: int
    replicas: int
    unit: int = 1
    fills_last: bool = False

    @property
    def _round(self) -> int:
        return self.microbatch * self.replicas

    def rounds(self, samples: int) -> int:
        steps, rest = divmod(samples, self.step)
        rest -= rest % self.unit
        return steps * -(-self.step // self._round) + -(-rest // self._round)

    def microbatches(self, samples: Iterable[Any]) -> Iterator[list[Any]]:
        """Yields this replica's microbatch of each round."""
        remaining = iter(samples)
        first: list[Any] = []
        while step := list(itertools.islice(remaining, self.step)):
            first = first or step[: self._round]
            if len(step) < self.step:
                del step[len(step) - len(step) % self.unit :]
            if len(step) < self.step and self.fills_last and self.replicas > 1:
                missing = min(-len(step) % self._round, self.step - len(step))
                step += itertools.islice(itertools.cycle(first), missing)
            for start in range(0, len(step), self._round):
                start += self.replica * self.microbatch
                yield step[start : start + self.microbatch]


class DealtIndices:
    """A batch sampler. An epoch's order follows from the `seed` and its number, and from nothing
    that a restart would change. For a shuffle, that is the order that accelerate gives."""

    def __init__(self, sampler: Any, deal: Deal, seed: int) -> None:
        self._sampler, self._deal, self._seed = sampler, deal, seed
        self._is_unseeded = getattr(sampler, "generator", False) is None
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._deal.rounds(len(self._sampler))

    def __iter__(self) -> Iterator[list[int]]:
        if self._is_unseeded:
            self._sampler.generator = torch.Generator().manual_seed(self._seed + self._epoch)
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(self._epoch)
        return self._deal.microbatches(self._sampler)


class DealtStream(IterableDataset[list[Any]]):
    """Every replica reads the whole stream, and collates only its own samples. So a stream that
    shuffles or filters at random gets generators of its own, which are alike on all of them."""

    def __init__(self, stream: Any, deal: Deal, seed: int) -> None:
        self._stream, self._deal, self._seed, self._epoch = stream, deal, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        worker, cpu = get_worker_info(), torch.device("cpu")
        seed = hash((self._seed, self._epoch, worker.id if worker else 0)) % 2**32
        self._epoch += 1  # a persistent worker is not told
        microbatches, own = self._deal.microbatches(self._stream), seeded_state(seed)
        while True:
            outer = random_state(cpu)
            set_random_state(own, cpu)
            try:
                microbatch, own = next(microbatches, None), random_state(cpu)
            finally:
                set_random_state(outer, cpu)
            if microbatch is None:
                return
            yield microbatch


class DealtSizedStream(DealtStream):
    def __len__(self) -> int:
        return self._deal.rounds(len(self._stream))


class Microbatch(dict[str, Any]):
    """What a collator made, and of how many `samples`."""

    samples = 0


@dataclass(frozen=True)
class Collator:
    collate: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Microbatch:
        microbatch = Microbatch(self.collate(samples) if samples else {})
        microbatch.samples = len(samples)
        return microbatch


class Rows:
    """A data set that may be asked for no rows, which `datasets` would answer with an error."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        if indices and (read := getattr(self._dataset, "__getitems__", None)):
            return read(indices)
        return [self._dataset[index] for index in indices]
