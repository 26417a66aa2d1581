"""Follows a microbatch's tensors through its segments, to say what each allocates and frees."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from optimus_fx.ir.graphs import aten, calls, is_accumulation, is_layer, is_view, shape, value
from optimus_fx.ir.grid import Home
from optimus_fx.ir.sizes import example_of
from optimus_fx.passes.calls import Call, Value
from optimus_fx.passes.communication import all_reduce
from optimus_fx.passes.segment import Segment

Storage = tuple[Value, Home]  # the value that allocates it, and the stage that holds this copy


class Footprint(NamedTuple):
    gained: list[Value]
    freed: list[Value]


def footprints(microbatch: Sequence[Call]) -> list[Footprint]:
    """Returns what each call allocates and frees. A weight gradient may be deferred, so it is the
    call that frees whatever it reads."""
    homes = {
        call.scope if call.scope.draw else node: call.site.home
        for call in microbatch
        for node in (call.segment.nodes[:1] if call.scope.draw else call.segment.nodes)
    }

    def storage_of(tensor: object, home: Home) -> Storage | None:
        """Returns None for weights, gradient totals and the batch. A received tensor is a copy."""
        while isinstance(tensor, Value):
            scope, node = tensor
            if homes.get(scope if scope.draw else node) != home or not _is_alias(node):
                return tensor, home
            tensor = scope.resolve(node.all_input_nodes[0])
        return None

    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for index, (segment, scope, site) in enumerate(microbatch):
        for node in (*segment.inputs, *segment.outputs):
            if storage := storage_of(scope.resolve(node), site.home):
                first.setdefault(storage, index)
                is_owed = storage in last and microbatch[last[storage]].segment.phase == "W"
                if segment.phase == "W" or not is_owed:
                    last[storage] = index
    by_call = [Footprint([], []) for _ in microbatch]
    for storage, index in first.items():
        by_call[index].gained.append(storage[0])
        by_call[last[storage]].freed.append(storage[0])
    return by_call


def _is_alias(node: Node) -> bool:
    if node.meta.get("is_alias", (None,))[0] is not node:  # `emit` copies the note to other nodes
        node.meta["is_alias"] = node, _shares_memory(node)
    return node.meta["is_alias"][1]


def _shares_memory(node: Node) -> bool:
    if calls(node, operator.getitem):
        return is_view(node.all_input_nodes[0])
    if calls(node, aten.reshape.default):
        return not _copies(node)
    return (
        is_view(node) or (is_accumulation(node) and not is_layer(node)) or calls(node, all_reduce)
    )


def _copies(reshape: Node) -> bool:
    base, result = (example_of(value(node)) for node in (reshape.args[0], reshape))
    if base.numel() != result.numel():  # one has stand-ins for its sizes
        return not base.is_contiguous() and len(shape(reshape)) < base.dim()
    try:
        base.view(result.shape)
    except (RuntimeError, ValueError):
        return True
    return False


def lifetimes(segment: Segment) -> list[tuple[Node, int, int]]:
    """Lists each tensor that the segment allocates, with the indices of its first and last use."""
    members, count = set(segment.nodes), len(segment.nodes)
    dies: dict[Node, int] = defaultdict(int)
    uses = [
        (tensor, index)
        for index, node in enumerate(segment.nodes)
        for tensor in (node, *node.all_input_nodes)
    ]
    for tensor, index in (*uses, *((output, count) for output in segment.outputs)):
        while tensor in members and _is_alias(tensor):
            tensor = tensor.all_input_nodes[0]
        dies[tensor] = index
    return [(n, index, dies[n]) for index, n in enumerate(segment.nodes) if not _is_alias(n)]


def peak(tensors: Sequence[tuple[Node, int, int]], nbytes: Mapping[Node, int]) -> int:
    """Returns the peak bytes of a segment's `lifetimes`. Inputs live until it returns."""
    changes = [0] * (max((dies for *_, dies in tensors), default=0) + 2)
    for node, born, dies in tensors:
        changes[born] += nbytes[node]
        changes[dies + 1] -= nbytes[node]
    return max(itertools.accumulate(changes))
