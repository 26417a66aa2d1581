"""Follows a microbatch's tensors through its segments, to say what each allocates and frees."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Node

from optimus_fx.cost.kernels import nbytes
from optimus_fx.graphs import aten, calls, is_accumulation, is_view, value
from optimus_fx.passes.communication import all_reduce
from optimus_fx.passes.segment import Segment
from optimus_fx.schedule.work import Home

Storage = tuple[Node, Home]  # the node that allocates it, and the stage that holds this copy


class Footprint(NamedTuple):
    kept: int
    scratch: int


def footprints(segments: Sequence[Segment]) -> list[Footprint]:
    """A weight gradient may be put off, so what it reads is freed by it and by nothing earlier."""
    home_of = {node: segment.site.home for segment in segments for node in segment.nodes}
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for index, segment in enumerate(segments):
        for node in (*segment.inputs, *segment.outputs):
            if storage := _storage(node, segment.site.home, home_of):
                first.setdefault(storage, index)
                if (
                    storage not in last
                    or segment.phase == "W"
                    or segments[last[storage]].phase != "W"
                ):
                    last[storage] = index

    gained, freed = [0] * len(segments), [0] * len(segments)
    for storage, index in first.items():
        gained[index] += _size(storage[0])
        freed[last[storage]] += _size(storage[0])
    return [
        Footprint(gain - loss, max(gain, _peak(segment, home_of)))
        for segment, gain, loss in zip(segments, gained, freed, strict=True)
    ]


def _storage(node: Node, home: Home, home_of: dict[Node, Home]) -> Storage | None:
    """None for weights, gradient totals and the batch. What is received is a copy of its own."""
    while home_of.get(node) == home and _is_alias(node):
        node = node.all_input_nodes[0]
    return None if node.op == "placeholder" else (node, home)


def _is_alias(node: Node) -> bool:
    if calls(node, operator.getitem):
        return is_view(node.all_input_nodes[0])
    if calls(node, aten.reshape.default):
        return not _copies(node)
    return is_view(node) or is_accumulation(node) or calls(node, all_reduce)


def _copies(reshape: Node) -> bool:
    try:
        value(reshape.args[0]).view(value(reshape).shape)
    except (RuntimeError, ValueError):
        return True
    return False


def _size(node: Node) -> int:
    """A kernel's several results count one by one, as they are taken from its tuple."""
    return 0 if isinstance(value(node), tuple | list) else nbytes(value(node))


def _peak(segment: Segment, home_of: dict[Node, Home]) -> int:
    """Of the segment's own tensors. Its inputs live until it returns."""
    home, count = segment.site.home, len(segment.nodes)
    born = {node: index for index, node in enumerate(segment.nodes) if not _is_alias(node)}
    dies: dict[Node, int] = defaultdict(int)
    uses = [
        (item, index)
        for index, node in enumerate(segment.nodes)
        for item in (node, *node.all_input_nodes)
    ]
    for item, index in (*uses, *((output, count) for output in segment.outputs)):
        if storage := _storage(item, home, home_of):
            dies[storage[0]] = index
    changes = [0] * (count + 2)
    for node, index in born.items():
        changes[index] += _size(node)
        changes[dies[node] + 1] -= _size(node)
    return max(itertools.accumulate(changes))
