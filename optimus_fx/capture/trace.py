"""A record's graph of forward and backward. Each layer call is one node each way."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from optimus_fx.capture.modules import Outline
from optimus_fx.capture.record import Record
from optimus_fx.capture.template import Joint, Template
from optimus_fx.ir.graphs import (
    Source,
    Weight,
    calls,
    is_accumulation,
    is_source,
    layer_backward,
    layer_forward,
    operations,
    source,
)
from optimus_fx.ir.sizes import Size

Tensor = torch.Tensor
LOSS_SCALE = Source("scalar", "loss_scale")


def pooled_count(index: int) -> Source:
    return Source("scalar", f"count_{index}")


@dataclass(eq=False, repr=False)
class LayerCall:
    """The first argument of a `layer_forward` and its `layer_backward`.

    The forward's other arguments are the template's inputs, and it gives the template's results and
    a token. The backward takes the token, each result's gradient and each input's total, with None
    where there is none. It gives the gradients of the inputs at the places `returned`.
    """

    template: Template
    graded: tuple[bool, ...]
    sizes: tuple[Size, ...]  # the template's sizes, in the record's symbols
    returned: tuple[int, ...] = ()

    @property
    def joint(self) -> Joint:
        return self.template.joint(self.graded)

    def __repr__(self) -> str:
        return f"template {self.template.digest}"


def layer_call(node: Node) -> LayerCall:
    return node.args[0]  # type: ignore[return-value]


@dataclass(frozen=True)
class TraceSpec:
    """What a trace assumes. Each size is an int if fixed, or else the symbol of the first size that
    always equals it. Each number is its value if fixed, or else None."""

    sizes: tuple[Size, ...]
    numbers: tuple[float | None, ...]


@dataclass(frozen=True, eq=False)
class Trace:
    """`graph` returns the loss, and adds `loss_scale` times each gradient to its placeholder."""

    graph: Graph
    admits: Callable[[Record], bool]
    lifted: Mapping[int, torch.dtype]  # the plain numbers that are inputs
    constants: Mapping[str, Tensor]
    media: frozenset[str]
    outline: Outline
    weights: Mapping[str, Weight]
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # what passes make of it

    @functools.cached_property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for name, weight in self.weights.items() if weight.trains)

    @functools.cached_property
    def gradients(self) -> frozenset[str]:
        """The names of the weights that may get a gradient."""
        inputs = self.graph.find_nodes(op="placeholder")
        return frozenset(source(node).name for node in inputs if is_source(node, "gradient"))

    @functools.cached_property
    def certain_gradients(self) -> frozenset[str]:
        """The `gradients`, without those that only an opaque module gives and so may omit."""
        names: set[str] = set()
        for node in filter(is_accumulation, operations(self.graph)):
            totals: Any = node.args[:1]
            if calls(node, layer_backward):
                call, first = layer_call(node), 2 + len(layer_call(node).graded)
                totals = [
                    node.args[first + place] for place in call.joint.summed - call.joint.uncertain
                ]
            names.update(source(total).name for total in totals)
        return frozenset(names)

    @functools.cached_property
    def layers(self) -> list[Node]:
        return self.graph.find_nodes(op="call_function", target=layer_forward)

    def inputs(self, record: Record, cp_rank: int = 0) -> dict[str, Tensor]:
        """Returns the values of the graph's "batch" placeholders for this record."""
        pairs = enumerate(zip(record.inputs, record.structure.inputs, strict=True))
        tensors = {str(at): x[cp_rank] if kind[2].is_divided else x for at, (x, kind) in pairs}
        for index, dtype in self.lifted.items():
            tensors[f"number_{index}"] = torch.tensor(record.numbers[index], dtype=dtype)
        return tensors
