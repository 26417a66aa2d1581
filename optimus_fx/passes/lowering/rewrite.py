"""A proposal to compute some nodes in another way. The graph's meaning changes only if applied."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node

from optimus_fx.ir.graphs import (
    after_results,
    ancestors,
    aten,
    calls,
    emit,
    is_backward,
    shape,
    site,
    value,
)
from optimus_fx.ir.sizes import is_tensor

DTYPES = {torch.float32, torch.float16, torch.bfloat16}  # those that the kernels take


class Declined(Exception):
    """Says why a matched pattern stays as ATen. The table of kernels shows the reason."""


class Rewrite:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.replacements: dict[Node, Node] = {}
        self.unread: list[Node] = []  # operands of the old nodes that the new ones may not need

    def call(self, like: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Adds a node with the site of `like`, after both `like` and its own inputs."""
        position = max([like, *(arg for arg in args if isinstance(arg, Node))])
        with like.graph.inserting_after(after_results(position)):
            self.nodes.append(emit(like.graph, like, target, *args, **kwargs))
        return self.nodes[-1]

    def reshaped(self, like: Node, node: Node, sizes: tuple[int, ...]) -> Node:
        if shape(node) == sizes:
            return node
        if sympy.expand(math.prod(shape(node)) - math.prod(sizes)) != 0:
            raise Declined("its sizes are not known to agree")
        return self.call(like, aten.reshape.default, node, list(sizes))

    def permuted(self, like: Node, node: Node, order: list[int]) -> Node:
        if order == sorted(order):
            return node
        return self.call(like, aten.permute.default, node, order)

    def item(self, node: Node, index: int) -> Node:
        return self.call(node, operator.getitem, node, index)

    def replace(self, old: Node | None, new: Node, index: int | None = None) -> None:
        """Notes that `new`, or its result at `index`, replaces `old`, in `old`'s shape and type."""
        if old is None:
            return
        new = new if index is None else self.item(new, index)
        new = self.reshaped(new, new, shape(old))
        if value(new).dtype != value(old).dtype:
            new = self.call(new, aten._to_copy.default, new, dtype=value(old).dtype)
        self.replacements[old] = new

    @property
    def inputs(self) -> list[Node]:
        read = (arg for node in self.nodes for arg in node.all_input_nodes)
        return list(dict.fromkeys(arg for arg in (*read, *self.unread) if arg not in self.nodes))

    @property
    def old_nodes(self) -> list[Node]:
        """The nodes that compute the replaced results from the same inputs."""
        inputs = set(self.inputs)
        return sorted(ancestors(self.replacements, lambda node: node not in inputs) - inputs)

    def check(self) -> None:
        """Declines unless the new nodes can run where, and before, the old ones were needed."""
        old = self.old_nodes
        if any(node.op == "placeholder" for node in old):
            raise Declined("its operands differ between forward and backward")
        if len({site(node).home for node in old if node.op == "call_function"}) > 1:
            raise Declined("it spans pipeline stages")
        reads = [(arg, node) for node in self.nodes for arg in node.all_input_nodes]
        reads += [(new, node) for node, new in self.replacements.items()]
        if any(is_backward(arg) and not is_backward(reader) for arg, reader in reads):
            raise Declined("it spans forward and backward")
        for node, new in self.replacements.items():
            if any(user < new and user not in old for user in node.users):
                raise Declined("a result is needed before all operands exist")

    def apply(self) -> None:
        for node, new in self.replacements.items():
            node.replace_all_uses_with(new, new.__lt__)
        self._erase_unused(self.old_nodes)

    def discard(self) -> None:
        self._erase_unused(self.nodes)

    @staticmethod
    def _erase_unused(nodes: list[Node]) -> None:
        for node in sorted(nodes, reverse=True):
            if not node.users:
                node.graph.erase_node(node)


Objection = Callable[[Rewrite], str]  # why not to apply it; empty if nothing speaks against it


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def result_of(node: Node, index: int) -> Node | None:
    """The node that takes one of a kernel's several results."""
    taken = (user for user in node.users if calls(user, operator.getitem))
    return next((user for user in taken if user.args[1] == index), None)


def are_alike(first: Any, *others: Any) -> bool:
    """Whether all are tensors of one shape and type, so that nothing broadcasts or is promoted."""
    nodes = first, *others
    if not all(isinstance(node, Node) and is_tensor(value(node)) for node in nodes):
        return False
    return len({(shape(node), value(node).dtype) for node in nodes}) == 1
