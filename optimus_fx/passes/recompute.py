"""Trades time for memory: backward computes a layer's activations again instead of keeping them."""

import operator
from dataclasses import replace

from torch.fx import Graph, Node

from optimus_fx.capture.context import GATHER_RANKS
from optimus_fx.cost.kernels import flops
from optimus_fx.ir.graphs import (
    ancestors,
    aten,
    calls,
    is_backward,
    is_layer,
    is_view,
    operations,
    origin,
    shape,
    site,
)
from optimus_fx.ir.sizes import is_symbolic
from optimus_fx.passes.communication import COLLECTIVES, all_reduce
from optimus_fx.passes.conversions import on_first_rank
from optimus_fx.passes.heads import own_head


def recompute(graph: Graph, mode: str) -> None:
    """Needs sites. "full" keeps only what enters a layer. "selective" also keeps the results of
    products with weights, of attention and of collectives, and repeats the cheap rest. What the
    model has checkpointed is repeated in full, whatever the `mode`. The keys and values that CP has
    gathered are always gathered again, so that a rank keeps only its own.

    A copy has its original's position, so a random kernel draws the same numbers again.
    """
    nodes = operations(graph)
    position = {node: index for index, node in enumerate(nodes)}
    repeatable = {node for node in nodes if _is_repeatable(node, mode)}
    copies: dict[Node, Node] = {}

    def is_missing(node: Node) -> bool:
        return node in repeatable and node not in copies

    for reader in (node for node in nodes if site(node).backward):
        at = site(reader)
        saved = [n for n in reader.all_input_nodes if n in repeatable and site(n).home == at.home]
        missing = sorted(filter(is_missing, ancestors(saved, is_missing)), key=position.__getitem__)
        with graph.inserting_before(reader):
            for node in missing:
                copies[node] = graph.node_copy(node, lambda arg: copies.get(arg, arg))
                copies[node].meta["site"] = replace(site(node), backward=True)
                # Every result of a kernel is taken at once, so that its tuple is never kept.
                for getitem in (user for user in node.users if calls(user, operator.getitem)):
                    if getitem in repeatable and getitem not in missing:
                        missing.insert(missing.index(node) + 1, getitem)
        for node in saved:
            reader.replace_input_with(node, copies[node])
    first = next((node for node in graph.nodes if is_backward(node)), None)
    for copy in (copy for copy in copies.values() if calls(copy, GATHER_RANKS)):
        if first and copy is not first and not is_backward(copy.all_input_nodes[0]):
            first.prepend(copy)  # the backward of the rest of the layer then hides it
    for node in sorted([*copies, *copies.values()], reverse=True):
        if not node.users:
            graph.erase_node(node)


def _is_repeatable(node: Node, mode: str) -> bool:
    if node.op == "placeholder" or site(node).backward or is_layer(node):
        return False
    if site(node).layer is not None and _is_gathered(node):
        return True
    is_checkpointed = bool(origin(node).checkpoint)
    if not is_checkpointed and (mode == "none" or site(node).layer is None):
        return False
    if calls(node, operator.getitem):
        return _is_repeatable(node.all_input_nodes[0], mode) and _stays_in_layer(node, mode)
    if calls(node, all_reduce) and not _is_repeatable(_storage_of(node), mode):
        return False  # it sums in place, so a tensor that is kept would be summed twice
    return _stays_in_layer(node, mode) and (mode == "full" or is_checkpointed or _is_cheap(node))


def _is_gathered(node: Node) -> bool:
    while is_view(node) or calls(node, aten.index_select.default, aten.clone.default, own_head):
        node = node.all_input_nodes[0]
    return calls(node, GATHER_RANKS)


def _storage_of(collective: Node) -> Node:
    node = collective.all_input_nodes[0]
    while is_view(node) or calls(node, on_first_rank):
        node = node.all_input_nodes[0]
    return node


def _stays_in_layer(node: Node, mode: str) -> bool:
    def region(member: Node) -> object:
        is_whole_layer = mode == "full" and site(member).layer is not None
        number = 0 if is_whole_layer else origin(member).checkpoint
        return (site(member).home, number) if number else site(member)

    users = (user for user in node.users if user.op == "output" or not site(user).backward)
    return all(u.op != "output" and not is_layer(u) and region(u) == region(node) for u in users)


def _is_cheap(node: Node) -> bool:
    """Whether "selective" repeats a node. Unfused attention's scores count: they dwarf q and k."""
    if is_view(node) or not flops(node):
        return not calls(node, *COLLECTIVES)
    if not calls(node, aten.bmm.default, aten.baddbmm.default):
        return False
    (*_, rows, inner), columns = shape(node.args[-2]), shape(node)[-1]
    if is_symbolic(rows) or is_symbolic(inner) or is_symbolic(columns):
        return is_symbolic(rows) and is_symbolic(columns) and not is_symbolic(inner)
    return rows * columns > (rows + columns) * inner
