"""Extends a layout to all that a trace uses."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch.fx import Node

from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import Site, ancestors, is_source, source
from optimus_fx.ir.grid import LLM, Grid, Home
from optimus_fx.partitioner.blocks import Blocks, find_blocks
from optimus_fx.partitioner.buckets import make_buckets
from optimus_fx.partitioner.experts import find_experts
from optimus_fx.partitioner.layout import Layout, Part, Placement
from optimus_fx.partitioner.parts import Dataflow
from optimus_fx.partitioner.sites import assign_sites
from optimus_fx.partitioner.stages import cut_stages, plan_field


def covers(layout: Layout, flow: Dataflow, part_of: Mapping[Node, str]) -> bool:
    has_parts = all(name in layout.parts for name in part_of.values())
    return has_parts and all(name in layout.parameters for name in _in_order_of_use(flow))


def extend(
    layout: Layout,
    flow: Dataflow,
    part_of: Mapping[Node, str],
    grids: Mapping[str, Grid],
    seconds: Callable[[Node], float],
) -> Layout:
    """Returns `layout` with new parts and parameters placed. `grids` has new encoders' degrees."""
    if covers(layout, flow, part_of):
        return layout
    parts = dict(layout.parts)
    blocks: dict[str, Blocks] = {}
    for name in dict.fromkeys(part_of.values()):
        grid = parts[name].grid if name in parts else layout.llm if name == LLM else grids[name]
        nodes = [node for node, part in part_of.items() if part == name]
        blocks[name] = find_blocks(flow, nodes, grid.tp, plan_field(name))
        if layout.sequence_parallel and grid.tp > 1:
            blocks[name].summed.update(flow.trace.weights)  # a rank may see only some of the tokens
        if name not in parts:
            layers = cut_stages(flow, part_of, name, grid, layout.llm, seconds)
            parts[name] = Part(grid, layers, blocks[name].count, blocks[name].whole)

    weights = flow.trace.weights
    placements = {
        name: _placement(name, tuple(weights[name].shape), homes, blocks)
        for name, homes in _homes(assign_sites(flow, part_of, parts)).items()
        if name not in layout.parameters
    }
    if layout.llm.ep > 1:
        experts = find_experts(flow, part_of)
        if experts.weights or experts.obstacle or not layout.parameters:
            experts.check(layout.llm.ep, layout.replicas)
        for name in placements.keys() & experts.weights.keys():
            placements[name] = replace(placements[name], ep=layout.llm.ep)
    layout = replace(layout, parts=parts, parameters={**layout.parameters, **placements})
    new = {name: weights[name] for name in _in_order_of_use(flow) if name in placements}
    return replace(layout, buckets=(*layout.buckets, *make_buckets(layout, new)))


def locate(layout: Layout, flow: Dataflow, part_of: Mapping[Node, str]) -> dict[Node, Site]:
    """Returns each anchored node's site. The layout must cover the trace."""
    sites = assign_sites(flow, part_of, layout.parts)
    used = _homes(sites)
    if layout.llm.ep > 1:
        experts = find_experts(flow, part_of)
        divided = {name for name in used if layout.parameters[name].ep > 1}
        if (odd := divided ^ experts.weights.keys()) or experts.obstacle:
            cause = experts.obstacle or f"it uses {min(odd)} otherwise than earlier ones did"
            raise PlanError(f"This microbatch cannot run with divided experts: {cause}. Use ep=1.")
    for name, homes in used.items():
        held = layout.parameters[name].homes
        if not homes <= held:
            raise PlanError(
                f"This microbatch uses {name} in (part, stage) {sorted(homes - held)}, but earlier "
                f"ones placed it in {sorted(held)}. Name the encoders in Plan.encoder_modules, or "
                "set it to [] to train the whole model as the LLM."
            )
    return sites


def _in_order_of_use(flow: Dataflow) -> list[str]:
    inputs = (read for node in flow.trace.graph.nodes for read in node.all_input_nodes)
    used = (source(node).name for node in inputs if is_source(node, "parameter", "gradient"))
    return list(dict.fromkeys(used))


def _homes(sites: Mapping[Node, Site]) -> dict[str, frozenset[Home]]:
    """Returns the stages that read each parameter or add to its gradient."""
    at_home = defaultdict(set)
    for node, site in sites.items():
        at_home[site.home].add(node)
    homes = defaultdict(set)
    for home, nodes in at_home.items():
        for node in ancestors(nodes, lambda n, nodes=nodes: n in nodes or n not in sites):  # type: ignore[misc]
            if is_source(node, "parameter", "gradient"):
                homes[source(node).name].add(home)
    return {name: frozenset(homes[name]) for name in sorted(homes)}


def _placement(
    name: str, sizes: tuple[int, ...], homes: frozenset[Home], blocks: Mapping[str, Blocks]
) -> Placement:
    owners = {part for part, _ in homes}
    if len(owners) > 1:  # their tensor-parallel groups differ, so it stays whole
        return Placement(homes, sizes, summed=True)
    of_part = blocks[owners.pop()]
    shard = of_part.shards.get(name)
    return Placement(homes, sizes, shard, summed=shard is None and name in of_part.summed)
