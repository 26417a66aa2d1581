"""Gives every node a site, by copying what is not anchored to each stage that needs it."""

from collections import defaultdict
from collections.abc import Mapping

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from optimus_fx.ir.graphs import Site, ancestors, is_layer, is_random, is_source, is_view, result
from optimus_fx.ir.grid import Home


def place(graph: Graph, sites: Mapping[Node, Site]) -> Graph:
    """Returns a new graph in which only anchored values pass between stages.

    `meta["position"]` is a node's place in the trace, the same in all its copies. `meta["draw"]`
    counts only the nodes that may draw random numbers, and seeds them.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    draws = (n for n in graph.nodes if is_layer(n) or is_random(n.target, n.args, n.kwargs))
    draw = {node: index for index, node in enumerate(draws)}
    placed = Graph()
    shared = {node: placed.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    at_home: dict[Home, dict[Node, Node]] = defaultdict(dict)

    def copy_with_inputs(root: Node, site: Site) -> Node:
        local = at_home[site.home]

        def is_missing(node: Node) -> bool:
            return node not in shared and node not in local

        missing = sorted(
            filter(is_missing, ancestors([root], is_missing)), key=position.__getitem__
        )
        for node in missing:
            local[node] = placed.node_copy(node, lambda arg: shared.get(arg) or local[arg])
            local[node].meta.update(site=site, position=position[node], draw=draw.get(node, 0))
        # Views of weights are free. One for each use keeps them out of segments' inputs.
        for node in filter(_is_weight_view, missing[:-1]):
            del local[node]
        return local.pop(root)

    for node in filter(sites.__contains__, graph.nodes):
        shared[node] = copy_with_inputs(node, sites[node])
    placed.output(map_arg(result(graph), shared.__getitem__))
    return placed


def _is_weight_view(node: Node) -> bool:
    while is_view(node):
        node = node.all_input_nodes[0]
    return is_source(node, "parameter")
