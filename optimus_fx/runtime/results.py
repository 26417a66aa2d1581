"""Brings a step's results from the ranks that computed them to all that need them."""

from collections.abc import Mapping
from typing import Any

import torch

from optimus_fx.capture.outputs import split_named
from optimus_fx.runtime.execution import Prepared
from optimus_fx.runtime.ranks.world import World

Tensor = torch.Tensor


def pooled_scalars(
    world: World, prepared: Prepared, results: Mapping[int, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Collective. Returns the step's loss and metrics. One that is no sum over samples is averaged
    over the microbatches that have it."""
    agreed, device = prepared.agreed, world.device
    places = {name: at for at, name in enumerate(agreed.metrics, start=1)}
    totals = torch.zeros(2, 1 + len(places), dtype=torch.float64, device=device)
    sums, counts = totals
    for index, result in _without_padding(prepared, results).items():
        outputs = prepared.records[index].outputs
        loss, *metrics = result.view(-1)
        sums[0] += loss
        for name, metric in zip(outputs.metrics, metrics, strict=True):
            if name in places:
                sums[places[name]] += metric
                counts[places[name]] += name in outputs.averaged
    world.sum(totals)
    loss, *metrics = sums / torch.where(counts > 0, counts, agreed.microbatches)
    return loss.to(agreed.loss_dtype), dict(zip(agreed.metrics, metrics, strict=True))


def shared_predictions(
    world: World, replica: tuple[int, ...], prepared: Prepared, results: Mapping[int, Tensor]
) -> list[dict[str, Any]]:
    """Collective in a replica. Returns each microbatch's outputs, in the order that they came."""
    results = _without_padding(prepared, results)
    held = world.exchange({index: len(x) for index, x in results.items()}, replica)
    predictions = {}
    for owner, lengths in zip(replica, held, strict=True):
        others = [rank for rank in replica if rank != owner]
        world.connect((owner, rank, "llm") for rank in others if lengths)
        for index, length in lengths.items():
            outputs = prepared.records[index].outputs
            if world.rank == owner:
                joined = results[index].contiguous()
                for wait in [world.send(joined, rank, "llm") for rank in others]:
                    wait()
            else:
                joined = world.receive([length], outputs.dtype, owner, "llm")()
            predictions[prepared.places[index]] = split_named(joined, outputs)
    return [predictions[place] for place in sorted(predictions)]


def _without_padding(prepared: Prepared, results: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {index: result for index, result in results.items() if not prepared.is_padding[index]}
