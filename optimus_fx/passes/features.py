"""Has a placed graph hand out a frozen encoder's features, or take them in place of its work."""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import has_side_effect

from optimus_fx.ir.graphs import (
    Source,
    add_source,
    after_results,
    emit,
    operations,
    remove_dead_nodes,
    shape,
    value,
)
from optimus_fx.ir.sizes import blank
from optimus_fx.passes.conversions import TP_RANK

KEPT = Source("scalar", "kept_features")  # a dict, for each microbatch


def feature_name(part: str, index: int) -> str:
    return f"<feature {index} of {part}>"


@has_side_effect
def keep_feature(feature: torch.Tensor, kept: dict, name: str, tp_rank: int) -> None:
    if tp_rank == 0:
        kept[name] = feature.clone(memory_format=torch.contiguous_format)


def keep_features(graph: Graph, part: str, positions: Sequence[int]) -> None:
    """Adds nodes that copy out the features, which are at these `positions` in the trace."""
    nothing = blank((), torch.int64)
    kept, tp_rank = (add_source(graph, source, nothing) for source in (KEPT, TP_RANK))
    for index, node in enumerate(_at(graph, positions)):
        with graph.inserting_after(after_results(node)):
            name = feature_name(part, index)
            emit(graph, node, keep_feature, node, kept, name, tp_rank, val=nothing)


def take_features(graph: Graph, part: str, positions: Sequence[int]) -> None:
    """Replaces the features with inputs from the batch, and drops the work that made them."""
    for index, node in enumerate(_at(graph, positions)):
        given = Source("batch", feature_name(part, index))
        node.replace_all_uses_with(add_source(graph, given, blank(shape(node), value(node).dtype)))
    remove_dead_nodes(graph)


def _at(graph: Graph, positions: Sequence[int]) -> list[Node]:
    nodes = {node.meta["position"]: node for node in reversed(operations(graph))}
    return [nodes[position] for position in positions]
