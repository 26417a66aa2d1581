"""Finds a rank's sharded weights, and their gradients, in the whole tensors of its graph."""

import math
import operator
from collections.abc import Callable

import torch

from optimus_fx.ir.program import Task
from optimus_fx.partitioner.layout import Layout
from optimus_fx.passes.rank_graph import RankGraph, Register

Tensor = torch.Tensor


def weight_in(flat: Tensor, offset: int, shape: list[int]) -> Tensor:
    return flat[offset : offset + math.prod(shape)].view(shape)


def unless_padding(total: Tensor, is_padding: bool) -> Tensor:
    return torch.zeros_like(total) if is_padding else total


class Unsharded:
    """A whole tensor is an ordinary value of the graph, so it is freed after its last use.
    `new_total` gives the register of a function that makes a bucket's zeroed gradient."""

    def __init__(
        self, graph: RankGraph, layout: Layout, rank: int, new_total: Callable[[], Register]
    ) -> None:
        self._graph, self._layout, self._new_total = graph, layout, new_total
        self._places = {
            name: (index, offset, layout.parameters[name].shape_on(bucket.tp_rank))
            for index, bucket in enumerate(layout.buckets)
            if bucket.shards > 1 and layout.position(rank) in bucket.ranks
            for name, offset in zip(bucket.names, layout.offsets(bucket), strict=False)
        }
        self._gathered: dict[Task, Register] = {}
        self._flats: dict[object, Register] = {}  # by microbatch and bucket
        self._totals: dict[object, Register] = {}  # by pass and bucket
        self._views: dict[tuple[Register, str], Register] = {}

    def has_weight(self, name: str) -> bool:
        return name in self._places

    def has_total(self, name: str) -> bool:
        return name in self._places and self._places[name][0] in self._layout.streamed

    def note_gathered(self, gather: Task, flat: Register) -> None:
        self._gathered[gather] = flat

    def note_needs(self, task: Task) -> None:
        """A kernel's later slices name no gather, and read what its first did."""
        for need in task.needs if self._gathered else ():
            if need in self._gathered:
                self._flats[task.microbatch, need.index] = self._gathered[need]

    def weight(self, name: str, task: Task) -> Register:
        return self._view(self._flats[task.microbatch, self._places[name][0]], name)

    def total(self, name: str, task: Task) -> Register:
        key = _pass_of(task), (bucket := self._places[name][0])
        if key not in self._totals:
            self._totals[key] = self.zeros(bucket)
        return self._view(self._totals[key], name)

    def take_total(self, reduction: Task) -> Register:
        """Returns what this rank adds to a reduction: zeros, if its pass gave no gradient."""
        keys = ((_pass_of(writer), reduction.index) for writer in reduction.needs)
        key = next((key for key in keys if key in self._totals), None)
        return self.zeros(reduction.index) if key is None else self._totals.pop(key)

    def zeros(self, bucket: int) -> Register:
        return self._graph.call(operator.call, self._new_total(), bucket)

    def _view(self, flat: Register, name: str) -> Register:
        if (flat, name) not in self._views:
            self._views[flat, name] = self._graph.call(weight_in, flat, *self._places[name][1:])
        return self._views[flat, name]


def _pass_of(task: Task) -> object:
    return task.microbatch, task.part, task.stage, task.phase == "F"
