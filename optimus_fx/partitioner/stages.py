"""Cuts a part's layers into pipeline stages so that the slowest stage is as fast as it can be."""

from collections.abc import Callable, Mapping

from torch.fx import Node

from optimus_fx.ir.graphs import shape
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.partitioner.balance import balance, check_layers, sparing_last_pp_rank
from optimus_fx.partitioner.layout import Part
from optimus_fx.partitioner.parts import Dataflow
from optimus_fx.partitioner.sites import assign_sites, layer_of


def layers_of_parts(flow: Dataflow, part_of: Mapping[Node, str]) -> dict[str, list[str]]:
    """Returns each part's layers, in the order in which they first run."""
    layers: dict[str, dict[str | None, None]] = {}
    for node, name in part_of.items():
        layers.setdefault(name, {})[layer_of(flow, node)] = None
    return {name: [layer for layer in paths if layer] for name, paths in layers.items()}


def check_stages(name: str, grid: Grid, layers: list[str]) -> None:
    listed = f" ({layers[0]} to {layers[-1]})" if layers else ""
    check_layers(plan_field(name), name, grid, len(layers), listed)


def plan_field(name: str) -> str:
    return "Plan.llm" if name == LLM else "Plan.encoder"


def cut_stages(
    flow: Dataflow,
    part_of: Mapping[Node, str],
    name: str,
    grid: Grid,
    llm: Grid,
    seconds: Callable[[Node], float],
) -> dict[str, int]:
    """Returns each layer's stage. What precedes the layers joins the first, the head the last."""
    all_layers = layers_of_parts(flow, part_of)
    layers = all_layers[name]
    if grid.stages == 1:
        return dict.fromkeys(layers, 0)
    check_stages(name, grid, layers)
    stage_per_layer = {
        part: Part(Grid(pp=len(paths) + 1), {path: index for index, path in enumerate(paths)})
        for part, paths in all_layers.items()
    }
    widths = {LLM: llm.tp, name: grid.tp}
    costs = {part: [0.0] * (len(all_layers[part]) + 1) for part in widths}
    # Outside the layers, TP divides only the LLM's vocabulary.
    vocabulary = shape(flow.embedding.args[0])[0] if flow.embedding else 1
    outer_widths = {name: 1, LLM: 1 if vocabulary % llm.tp else llm.tp}
    for node, site in assign_sites(flow, part_of, stage_per_layer).items():
        if site.part in costs:
            width = (widths if site.layer else outer_widths)[site.part]
            costs[site.part][site.stage] += seconds(node) / width
    if name != LLM:
        costs[name] = sparing_last_pp_rank(costs[name], grid, costs[LLM], llm)
    return dict(zip(layers, balance(costs[name], grid.pp, grid.chunks), strict=False))
