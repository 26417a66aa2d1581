"""Cuts a part's layers into pipeline stages so that the slowest stage is as fast as it can be."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

from torch.fx import Node

from optimus_fx.errors import PlanError
from optimus_fx.partitioner.layout import Part
from optimus_fx.partitioner.parts import Dataflow
from optimus_fx.partitioner.sites import assign_sites, layer_of
from optimus_fx.schedule.work import Grid


def layers_of_parts(flow: Dataflow, part_of: Mapping[Node, str]) -> dict[str, list[str]]:
    """Each part's layers, in the order in which they first run."""
    layers: dict[str, dict[str | None, None]] = {}
    for node, name in part_of.items():
        layers.setdefault(name, {})[layer_of(flow, node)] = None
    return {name: [layer for layer in found if layer] for name, found in layers.items()}


def cut_stages(
    flow: Dataflow,
    part_of: Mapping[Node, str],
    name: str,
    grid: Grid,
    seconds: Callable[[Node], float],
    plan_field: str,
) -> dict[str, int]:
    """Each layer's stage. What precedes the layers joins the first, and the head the last stage."""
    all_layers = layers_of_parts(flow, part_of)
    layers = all_layers[name]
    if grid.pp == 1:
        return dict.fromkeys(layers, 0)
    if grid.pp > len(layers):
        listed = f" ({layers[0]} to {layers[-1]})" if layers else ""
        raise PlanError(
            f"{plan_field} has pp={grid.pp}, but {name!r} runs {len(layers)} layers{listed}, and "
            f"stages are cut between layers. Use pp={max(len(layers), 1)} or less."
        )
    stage_a_layer = {
        part: Part(Grid(pp=len(paths) + 1), {path: index for index, path in enumerate(paths)})
        for part, paths in all_layers.items()
    }
    costs = [0.0] * (len(layers) + 1)
    for node, site in assign_sites(flow, part_of, stage_a_layer).items():
        if site.part == name:
            costs[site.stage] += seconds(node) / (grid.tp if site.layer else 1)
    return dict(zip(layers, balance(costs, grid.pp), strict=False))


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """The stage of each item of a chain. Among equal slowest stages, the most even cut wins."""
    totals = [0.0, *itertools.accumulate(costs)]

    @functools.cache
    def best(end: int, count: int) -> tuple[float, float, tuple[int, ...]]:
        if count == 1:
            return totals[end], totals[end] ** 2, (end,)
        options = []
        for start in range(count - 1, end):
            slowest, squares, sizes = best(start, count - 1)
            cost = totals[end] - totals[start]
            options.append((max(slowest, cost), squares + cost**2, (*sizes, end - start)))
        return min(options)

    return [stage for stage, size in enumerate(best(len(costs), stages)[2]) for _ in range(size)]
