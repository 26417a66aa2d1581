"""A kind of layer, traced once: ATen graphs of its forward and backward, with symbolic sizes."""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from optimus_fx.capture.gradients import accumulate, total_of
from optimus_fx.capture.reads import Reads
from optimus_fx.ir.graphs import (
    Weight,
    is_accumulation,
    is_opaque,
    is_source,
    kernel_name,
    opaque_call,
    operations,
    origin,
    portable_repr,
    remove_dead_nodes,
    result,
    shape,
    source,
    symbolic_arguments,
    value,
)
from optimus_fx.ir.sizes import Size, evaluator, index_of, is_symbolic, is_tensor, memory_order


class Result(NamedTuple):
    dtype: torch.dtype
    shape: tuple[Size, ...]
    order: tuple[int, ...]  # of its dimensions in memory
    trains: bool


@dataclass(frozen=True, eq=False)
class Joint:
    """A template's graph, when some of its results get gradients.

    A placeholder's name is its input's place, and `grad_0` is the first result's gradient. The
    graph returns the results, and then each input's gradient or None. It adds those of the weights
    to their totals.
    """

    template: "Template"
    graph: Graph
    derived: dict[object, Any] = field(default_factory=dict, repr=False)  # what passes make of it

    @functools.cached_property
    def inputs(self) -> frozenset[int]:
        """The places of the inputs that the graph reads."""
        names = (
            source(n).name
            for n in self.graph.find_nodes(op="placeholder")
            if not is_source(n, "constant")
        )
        return frozenset(int(name) for name in names if name.isdigit())

    @functools.cached_property
    def summed(self) -> frozenset[int]:
        """The places of the weights that get a gradient."""
        nodes = self.graph.find_nodes(op="placeholder")
        return frozenset(int(source(node).name) for node in nodes if is_source(node, "gradient"))

    @functools.cached_property
    def uncertain(self) -> frozenset[int]:
        """The weights whose gradient comes only from an opaque module, which may omit it."""
        sums = [node.all_input_nodes for node in operations(self.graph) if is_accumulation(node)]
        certain = (t for t, share in sums if not any(map(is_opaque, share.all_input_nodes)))
        return self.summed - {int(source(total).name) for total in certain}

    @functools.cached_property
    def opaque_inputs(self) -> frozenset[int]:
        """The places of the weights that opaque modules take."""
        given = (
            x for node in filter(is_opaque, operations(self.graph)) for x in node.all_input_nodes
        )
        return frozenset(int(source(x).name) for x in given if is_source(x, "parameter"))

    @functools.cached_property
    def opaque(self) -> dict[str, str]:
        """Maps each opaque module's path within the layer to the reason why it is opaque."""
        nodes = filter(is_opaque, operations(self.graph))
        pairs = ((origin(node), opaque_call(node)) for node in nodes)
        return {where.module: call.reason for where, call in pairs if not where.backward}


@dataclass(eq=False, repr=False, kw_only=True)
class Template:
    """A traced layer. Its inputs are a call's tensor arguments, then the tensors that it `finds` in
    a snapshot, each given by its place there and its kind. Its sizes follow the same order."""

    reads: Reads
    description: object
    finds: Sequence[tuple[int, Any]]
    weights: dict[int, Weight]
    differentiated: Sequence[bool]
    admits: Callable[[Sequence[int]], bool]
    pinned: object  # the sizes that the trace had to fix
    leaves: Sequence[Any]
    tree: Any
    graph: Graph
    trains: tuple[bool, ...]
    constants: dict[str, torch.Tensor]
    trace_backward: Callable[[tuple[bool, ...]], Graph] | None
    has_custom_backward: bool  # from an autograd.Function or a tensor's hook
    base: "Template | None" = None  # the one that it is rewritten from
    is_divided: bool = False  # whether it takes one CP rank's share of the tokens
    _rewrite: Any = None

    def __post_init__(self) -> None:
        self._describe_results()
        self.digest = _digest(self.graph, self.weights)
        self._joints = {self.trains: self._with_sums(self.graph)}

    def _describe_results(self) -> None:
        self.results = [
            Result(value(node).dtype, shape(node), memory_order(value(node)), trains)
            for node, trains in zip(result(self.graph)[0], self.trains, strict=True)
        ]
        self.shapes = [evaluator(output.shape) for output in self.results]

    def rewritten(self, rewrite: Callable[[Graph], Graph], name: str) -> "Template":
        """Returns a template whose graphs are rewritten copies. They may take further inputs."""
        new = copy.copy(self)
        new.base, new.digest, new._rewrite = self, f"{self.digest}/{name}", rewrite
        new.graph = rewrite(self.graph)
        new._joints = {self.trains: Joint(new, new.graph)}
        added = len(result(new.graph)[1]) - len(self.differentiated)
        new.differentiated = [*self.differentiated, *[False] * added]
        new._describe_results()
        return new

    @functools.cached_property
    def sizes_read(self) -> frozenset[int]:
        """The places of the sizes that its graph uses."""
        sizes = [size for node in self.graph.nodes for size in symbolic_arguments(node)]
        sizes += [s for n in self.graph.nodes if is_tensor(n.meta.get("val")) for s in shape(n)]
        return frozenset(index_of(s) for x in sizes if is_symbolic(x) for s in x.free_symbols)

    @functools.cached_property
    def opaque_calls(self) -> list[Any]:
        nodes = filter(is_opaque, operations(self.graph))
        return [opaque_call(node) for node in nodes if not origin(node).backward]

    def joint(self, graded: tuple[bool, ...]) -> Joint:
        """Returns the graph for when only the results marked in `graded` get a gradient."""
        if graded not in self._joints:
            if self.base is not None:
                self._joints[graded] = Joint(self, self._rewrite(self.base.joint(graded).graph))
            elif any(graded):
                assert self.trace_backward is not None
                self._joints[graded] = self._with_sums(self.trace_backward(graded))
            else:
                self._joints[graded] = Joint(self, _forward_only(self.graph))
        return self._joints[graded]

    def _with_sums(self, graph: Graph) -> Joint:
        results, gradients = result(graph)
        kept = [None if index in self.weights else grad for index, grad in enumerate(gradients)]
        graph.output_node().args = ((results, kept),)
        for index, weight in self.weights.items():
            if gradients[index] is not None:
                total = total_of(graph, str(index), tuple(weight.shape), weight.master)
                accumulate(graph, total, gradients[index])
        remove_dead_nodes(graph)
        return Joint(self, graph)


def _forward_only(joint: Graph) -> Graph:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in joint.nodes:
        if node.op != "output" and not origin(node).backward:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    results, gradients = result(joint)
    graph.output((map_arg(results, copies.__getitem__), [None] * len(gradients)))
    remove_dead_nodes(graph)
    return graph


def _digest(graph: Graph, weights: dict[int, Weight]) -> str:
    """Returns a hash that is equal for equal graphs, in any process."""
    places = {node: f"%{index}" for index, node in enumerate(graph.nodes)}

    def described(node: Node) -> object:
        val = node.meta.get("val")
        kind = (tuple(val.shape), val.dtype) if is_tensor(val) else None  # type: ignore[union-attr]
        name = opaque_call(node).digest if is_opaque(node) else kernel_name(node)
        args = map_arg((node.args, node.kwargs), places.__getitem__)
        return name, node.meta.get("source"), args, kind, origin(node).checkpoint

    text = portable_repr((list(map(described, graph.nodes)), sorted(weights.items())))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


_MAX_KEPT = 256
_kept: dict[Template, object] = {}  # each one's key, least recently used first


def known_templates(key: object) -> list[Template]:
    """Returns this process's templates for `key`. A lone rank's models and `explain` share them."""
    return [template for template, known in reversed(_kept.items()) if known == key]


def keep_template(key: object, template: Template) -> None:
    _kept.pop(template, None)
    _kept[template] = key
    if len(_kept) > _MAX_KEPT:
        del _kept[next(iter(_kept))]
