"""Gives each anchored node, forward and backward, its part and stage."""

import operator
from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from optimus_fx.ir.graphs import (
    Site,
    calls,
    is_accumulation,
    layer_backward,
    operations,
    origin,
    prefixes,
    result,
)
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.layout import Part
from optimus_fx.partitioner.parts import Dataflow


def layer_of(flow: Dataflow, node: Node) -> str | None:
    paths = (origin(node).module, *flow.weights_behind(node))
    layers = flow.trace.outline.layers
    return next((prefix for path in paths for prefix in prefixes(path) if prefix in layers), None)


def assign_sites(
    flow: Dataflow, part_of: Mapping[Node, str], parts: Mapping[str, Part]
) -> dict[Node, Site]:
    """Assigns sites so that data never flows to an earlier one, and they can run one by one.

    Any site after those of a node's inputs gives the right result, since what crosses is sent. The
    other rules only keep a backward node with the activations that its forward node saved.
    """
    sites = _forward_sites(flow, part_of, parts)
    mirrors: dict[int | None, Site] = {}
    for node, site in sites.items():
        mirrors.setdefault(origin(node).autograd, replace(site, backward=True))
    mirrors.pop(None, None)
    loss_site = replace(sites[result(flow.trace.graph)], backward=True)

    def lateness(site: Site) -> tuple[bool, str, int]:
        return site.part != LLM, site.part, -site.stage

    for node in operations(flow.trace.graph):
        if not origin(node).backward:
            continue
        inputs = [sites[arg] for arg in node.all_input_nodes if arg in sites]
        if calls(node, operator.getitem) and inputs:
            sites[node] = replace(inputs[0], backward=True)
        elif calls(node, layer_backward):  # what its forward saved cannot travel
            sites[node] = replace(sites[node.all_input_nodes[0]], backward=True)
        elif inputs or is_accumulation(node):
            gradients = [site for site in inputs if site.backward]
            mirror = mirrors.get(origin(node).autograd)
            candidates = [mirror, *gradients] if mirror else gradients or inputs or [loss_site]
            sites[node] = replace(max(candidates, key=lateness), backward=True)
    return sites


def _forward_sites(
    flow: Dataflow, part_of: Mapping[Node, str], parts: Mapping[str, Part]
) -> dict[Node, Site]:
    sites: dict[Node, Site] = {}
    for node, name in part_of.items():
        if node.op == "placeholder":
            continue
        part, layer = parts[name], layer_of(flow, node)
        inputs = [sites[arg] for arg in node.all_input_nodes if arg in sites]
        if calls(node, operator.getitem) and inputs:
            sites[node] = inputs[0]
            continue
        inputs = [site for site in inputs if site.part == name]
        stage = max((site.stage for site in inputs), default=0)
        if layer is not None and layer in part.layers:
            stage = max(stage, part.layers[layer])
        elif any(site.layer == next(reversed(part.layers), "") for site in inputs):
            stage = part.grid.stages - 1  # the head, after the last layer
        sites[node] = Site(name, stage, layer=layer)
    return sites
