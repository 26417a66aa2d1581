"""Finds the LLM's experts, and whether replicas can divide their weights among them."""

import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.fx import Graph, Node

from optimus_fx.capture.grouped import GROUPED_MM, SORT_CHOICES
from optimus_fx.capture.trace import layer_call
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import (
    arguments,
    aten,
    calls,
    is_source,
    joined,
    kernel_name,
    layer_forward,
    origin,
    source,
)
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.parts import Dataflow
from optimus_fx.plan import divisors

_NO_EXPERTS = (
    "the LLM has no experts that run as grouped products. Those are the ones of transformers' "
    "ExpertsInterface, outside any opaque module"
)


class ExpertCall(NamedTuple):
    """One use of a set of experts, by the results of its `sort_choices`."""

    sort: Node
    order: Node
    counts: Node

    @property
    def operands(self) -> list[Node]:
        """The matrices and biases that its forward products take."""
        products = (x for x in self.counts.users if calls(x, GROUPED_MM) and not origin(x).backward)
        return [arg for node in products for arg in arguments(node)[1::2] if arg is not None]


def expert_calls(graph: Graph) -> Iterator[ExpertCall]:
    for sort in graph.find_nodes(op="call_function", target=SORT_CHOICES):
        results = {user.args[1]: user for user in sort.users if calls(user, operator.getitem)}
        yield ExpertCall(sort, results[0], results[2])


def parameter_of(operand: Node) -> Node | None:
    """Returns the parameter that `operand` is, apart from its type and the order of its axes."""
    while _keeps_experts(operand):
        operand = arguments(operand)[0]
    return operand if is_source(operand, "parameter") else None


def _keeps_experts(node: Node) -> bool:
    is_transpose = calls(node, aten.permute.default) and arguments(node)[1][0] == 0
    return is_transpose or calls(node, aten._to_copy.default)


def _readers(weight: Node) -> Iterator[Node]:
    for user in weight.users:
        if not origin(user).backward:
            yield from _readers(user) if _keeps_experts(user) else [user]


class Experts(NamedTuple):
    """A trace's `weights` by name, each with its number of experts. Traces with one `signature`
    make the same exchanges. An `obstacle` says why they cannot be divided."""

    weights: dict[str, int]
    signature: int
    obstacle: str | None

    def degrees(self, replicas: int) -> list[int]:
        """Returns the values of `ep` that suit these experts."""
        counts = [] if self.obstacle else self.weights.values()
        return [ep for ep in divisors(replicas) if all(count % ep == 0 for count in counts or [1])]

    def check(self, ep: int, replicas: int) -> None:
        if ep not in (fitting := self.degrees(replicas)):
            counts = " and ".join(map(str, sorted(set(self.weights.values()))))
            cause = self.obstacle or (f"a layer has {counts} experts" if counts else _NO_EXPERTS)
            raise PlanError(f"Plan.llm has ep={ep}, but {cause}. Use ep in {fitting}.")


def find_experts(flow: Dataflow, part_of: Mapping[Node, str]) -> Experts:
    weights: dict[str, int] = {}
    uses: set[Node] = set()
    exchanges, obstacles = [], []
    for layer, call in _calls_in_llm(flow, part_of):
        module = joined(origin(layer).module if layer else "", origin(call.sort).module)
        is_repeated = any(origin(node).checkpoint for node in (call.sort, layer or call.sort))
        moves = sorted((origin(x).backward, kernel_name(x)) for x in call.order.users)
        exchanges.append((module, is_repeated, moves))
        for operand in call.operands:
            weight = parameter_of(operand)
            if weight is None or not all(calls(x, GROUPED_MM) for x in _readers(weight)):
                obstacles.append(
                    f"{module} computes with its weights before its products, as an adapter on "
                    "the experts does"
                )
                continue
            uses.update([layer] if layer else _readers(weight))
            weight = arguments(layer)[1 + int(source(weight).name)] if layer else weight
            weights[source(weight).name] = arguments(call.sort)[1]
    for node in flow.trace.graph.find_nodes(op="placeholder"):
        is_expert = is_source(node, "parameter") and source(node).name in weights
        if is_expert and not uses.issuperset(_readers(node)):
            obstacles.append(f"{source(node).name} is also read outside the LLM's experts")
    return Experts(weights, zlib.crc32(repr(exchanges).encode()), next(iter(obstacles), None))


def _calls_in_llm(
    flow: Dataflow, part_of: Mapping[Node, str]
) -> Iterator[tuple[Node | None, ExpertCall]]:
    """Yields the calls in order, each with its layer's node if it is in a template."""
    of_record = {call.sort: call for call in expert_calls(flow.trace.graph)}
    for node in (node for node, part in part_of.items() if part == LLM):
        if node in of_record:
            yield None, of_record[node]
        elif calls(node, layer_forward):
            yield from ((node, call) for call in expert_calls(layer_call(node).joint.graph))
