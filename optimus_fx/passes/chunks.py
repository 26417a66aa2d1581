"""Finishes each chunk of a head before the next begins, so that one chunk's logits exist at a time.

Capture has put each chunk's lines in a checkpoint of its own, with a number below zero. Where the
loss is a sum over rows, a chunk's gradient needs no other chunk, so its backward moves into the
forward. Otherwise the chunks' logits are recomputed in the backward, as a checkpoint's are.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from torch.fx import Graph, Node

from optimus_fx.ir.graphs import ancestors, calls, operations, origin, site

AT_ONCE = "at_once"  # the key in `meta` of a node that must not be deferred


def finish_chunks(graph: Graph) -> None:
    """Needs sites, and must come before sharding, which places collectives by the nodes' order."""
    nodes = operations(graph)
    forwards: dict[int, list[Node]] = defaultdict(list)
    backwards: dict[int, list[Node]] = defaultdict(list)
    chunks: dict[Node, frozenset[int]] = {}  # those whose saved values a node's gradient reads
    late: set[Node] = set()  # what needs the forward of all chunks
    for node in nodes:
        is_backward, number = site(node).backward, origin(node).checkpoint
        read = frozenset().union(*(chunks.get(arg, ()) for arg in node.all_input_nodes))
        if not late.isdisjoint(node.all_input_nodes) or (read and not is_backward and number >= 0):
            late.add(node)
        if is_backward and read:
            chunks[node] = read
            backwards[min(read) if len(read) == 1 else 0].append(node)
        elif not is_backward and number < 0:
            chunks[node] = frozenset([number])
            forwards[number].append(node)
    if not forwards:
        return
    order = sorted(forwards, reverse=True)
    gradients = [node for number in order for node in backwards[number]]
    for node in gradients:
        node.meta[AT_ONCE] = True
    first = min(group[0] for group in forwards.values())
    needed = _after(first, gradients)
    if late.isdisjoint(needed) and all(site(node).home == site(first).home for node in needed):
        for node in needed:
            node.meta["site"] = replace(site(node), backward=False)
        _regroup(first, (forwards[number] + backwards[number] for number in order))
        return
    _regroup(first, map(forwards.get, order))  # type: ignore[arg-type]
    _regroup(min(gradients), map(backwards.get, order))  # type: ignore[arg-type]


def _after(first: Node, nodes: Iterable[Node]) -> set[Node]:
    """Returns `nodes`, and what they need from `first` on. A kernel's results stay with it."""
    needed = {node for node in ancestors(nodes, lambda node: node > first) if not node < first}
    needed = {node for node in needed if node.op != "placeholder"}
    return needed | {x for node in needed for x in node.users if calls(x, operator.getitem)}


def _regroup(first: Node, groups: Iterable[list[Node]]) -> None:
    """Moves each group in turn, with what it needs, to where `first` is."""
    last = first.prev
    for group in groups:
        for node in sorted(_after(last.next, group)):
            if node is not last.next:
                last.append(node)
            last = node
