"""A lowered microbatch: calls of the record's segments, and of a template's for each layer."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from optimus_fx.capture.trace import layer_call
from optimus_fx.ir.graphs import (
    Site,
    Source,
    SourceKind,
    arguments,
    calls,
    is_source,
    layer_forward,
    result,
    source,
)
from optimus_fx.ir.sizes import Sizes
from optimus_fx.passes.segment import Segment


@dataclass(frozen=True, eq=False)
class Body:
    """A record's or a template's graph after all passes, and its segments."""

    graph: Graph
    segments: Sequence[Segment]
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # caches cost formulas


class Value(NamedTuple):
    """A node's result in one scope."""

    scope: "Scope"
    node: Node

    @property
    def name(self) -> str:
        """A name that is unique within the microbatch."""
        return f"{self.node.name}@{self.scope.draw}"


@dataclass(eq=False, repr=False)
class Scope:
    """One use of a body: the record, or a layer. Its sizes are the microbatch's at `binding`.

    `given` says where a template's placeholders come from, and for the record, which of a
    template's values each result of a layer call is.
    """

    body: Body
    binding: int
    draw: int = 0  # identifies the scope, and seeds its random numbers
    module: str = ""
    is_divided: bool = False  # whether each CP rank runs it on its own tokens
    given: dict[Node, "Value | Source"] = field(default_factory=dict)

    def resolve(self, node: Node) -> Value | Source:
        if node in self.given:
            return self.given[node]
        return source(node) if node.op == "placeholder" else Value(self, node)


class Call(NamedTuple):
    segment: Segment
    scope: Scope
    site: Site

    def reads(self, kind: SourceKind) -> frozenset[str]:
        inputs = map(self.scope.resolve, self.segment.inputs)
        return frozenset(x.name for x in inputs if type(x) is Source and x.kind == kind)


@dataclass(frozen=True, eq=False)
class Lowered:
    """A microbatch's calls, producers first. `bind` maps the record's sizes to each binding's, as
    the first TP rank has them."""

    calls: Sequence[Call]
    loss: Value
    bind: Callable[[Sizes], list[Sizes]]
    derived: dict[object, Any] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def scopes(self) -> list[Scope]:
        return list(dict.fromkeys(call.scope for call in self.calls))


def connect(record: Scope, template: Scope, layer: Node) -> None:
    """Ties a template's placeholders to the arguments of a layer's node, and its results back."""
    call, args = layer_call(layer), arguments(layer)[1:]
    is_forward = calls(layer, layer_forward)
    for placeholder in template.body.graph.find_nodes(op="placeholder"):
        name = source(placeholder).name
        is_total, is_gradient = is_source(placeholder, "gradient"), name.startswith("grad_")
        if is_source(placeholder, "constant", "scalar") or is_forward == (is_total or is_gradient):
            continue
        # A backward takes its token, then the results' gradients, and then the totals.
        first = 0 if is_forward else 1 + len(call.graded) if is_total else 1
        if (given := args[first + int(name.removeprefix("grad_"))]) is not None:
            template.given[placeholder] = record.resolve(given)
    results, gradients = result(template.body.graph)
    if not is_forward:
        results = [gradients[place] for place in call.returned]
    for user in layer.users:
        if calls(user, operator.getitem) and (place := arguments(user)[1]) < len(results):
            record.given[user] = template.resolve(results[place])
