"""Helpers for all FX graphs here: what a node's `meta` holds, and how to read it.

`meta["val"]` is a meta-device tensor or a `SymbolicTensor`, or a tuple of them. A placeholder has a
`Source`. Any other node has an `Origin`, and a `Site` once it is placed.
"""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from optimus_fx.ir.sizes import Size, infer, is_symbolic, resized
from optimus_fx.torch_private import OpOverload, named_arguments

aten = torch.ops.aten

NOT_LOWERED = "not_lowered"  # the key in `meta` of why a node is not a Triton kernel

SourceKind = Literal[
    "parameter", "gradient", "buffer", "module", "constant", "batch", "activation", "scalar"
]


@dataclass(frozen=True)
class Source:
    """Where a placeholder's value comes from.

    A "gradient" is the tensor into which a parameter's gradient is summed. A "batch" tensor is one
    that the host pass computed, an "activation" is what a template takes from its record, and a
    "module" is an opaque one. The scalars are "loss_scale", "seed", "tp_rank", "sizes", "reached",
    "kept_features", "expert_loads", "is_padding", and the loss's pooled counts.
    """

    kind: SourceKind
    name: str


class Weight(NamedTuple):
    """A parameter as a whole. Graphs read it in `dtype`, and sum its gradient in `master`."""

    shape: torch.Size
    dtype: torch.dtype
    master: torch.dtype
    trains: bool


@dataclass(frozen=True)
class Origin:
    """Where a node came from in the model. `autograd` pairs backward nodes with forward ones.
    `checkpoint` numbers the call of `torch.utils.checkpoint` that it is in, if any."""

    module: str = ""
    backward: bool = False
    autograd: int | None = None
    checkpoint: int = 0


@dataclass(frozen=True)
class Site:
    """Where a node runs."""

    part: str
    stage: int
    backward: bool = False
    layer: str | None = None

    @property
    def home(self) -> tuple[str, int]:
        return self.part, self.stage


def source(node: Node) -> Source:
    return node.meta["source"]


def origin(node: Node) -> Origin:
    return node.meta.get("origin", Origin())


def site(node: Node) -> Site:
    return node.meta["site"]


def value(node: Any) -> Any:
    return node.meta["val"]


def shape(node: Any) -> tuple[Size, ...]:
    return tuple(node.meta["val"].shape)


def arguments(node: Node) -> tuple[Any, ...]:
    """`node.args`, for code that knows their types from the operator."""
    return node.args


def named(node: Node) -> dict[str, Any]:
    """An ATen call's arguments by their names, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    return named_arguments(node.target, node.args, node.kwargs)


def is_source(node: Node, *kinds: SourceKind) -> bool:
    return node.op == "placeholder" and source(node).kind in kinds


def calls(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def operations(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def after_results(node: Node) -> Node:
    """The last of a kernel and the nodes that take its results, which must stay together."""
    while calls(node.next, operator.getitem) or node.next.op == "placeholder":
        node = node.next
    return node


def result(graph: Graph) -> Any:
    return graph.output_node().args[0]


def has_tag(node: Node, tag: Any) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags


def is_backward(node: Node) -> bool:
    """Needs a node that has been placed."""
    return node.op == "call_function" and site(node).backward


def is_view(node: Node) -> bool:
    """Whether a node aliases its input, and moves no data."""
    is_alias = isinstance(node.target, OpOverload) and node.target.is_view
    return is_alias or node.target is operator.getitem


def is_attention(node: Node) -> bool:
    return kernel_name(node).startswith(
        ("_scaled_dot_product", "varlen_attention", "ranged_attention")
    )


def layer_forward(call: object, *inputs: object) -> None:
    """Marks a template's forward in a record's graph. Lowering puts its segments there."""
    raise TypeError("layer_forward marks a place in a graph, and cannot be called")


def layer_backward(call: object, *inputs: object) -> None:
    """Marks the backward of a `layer_forward`, whose last result is its first input."""
    raise TypeError("layer_backward marks a place in a graph, and cannot be called")


def is_layer(node: object) -> bool:
    return calls(node, layer_forward, layer_backward)


def is_opaque(node: Node) -> bool:
    """Whether a node runs a module's untraced code, forward or backward."""
    return hasattr(node.target, "opaque_call")


def opaque_call(node: Any) -> Any:
    return node.target.opaque_call


def is_module_call(node: Node) -> bool:
    """Whether a node stands for many kernels that the passes cannot see."""
    return is_layer(node) or is_opaque(node)


def is_triton(node: Node) -> bool:
    return kernel_name(node).startswith("triton.")


def is_matmul(node: Node) -> bool:
    return calls(node, aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def is_random(op: object, args: Any, kwargs: Any) -> bool:
    """Whether a call may draw random numbers. Attention does so only with dropout. Its backward is
    tagged as random too, but only repeats the forward's draws from the seed that it is given."""
    if hasattr(op, "opaque_call"):
        return True
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = named_arguments(op, args, kwargs)
    return given.get("dropout_p") != 0 and "philox_seed" not in given


def portable_repr(described: object) -> str:
    """Returns a `repr` without the index of any device, in which the ranks of a host differ."""
    return re.sub(r"(device\(type='\w+'), index=\d+\)", r"\1)", repr(described))


def is_accumulation(node: Node) -> bool:
    """Whether a node adds to a parameter's gradient: the only side effect a graph may have."""
    return any(is_source(argument, "gradient") for argument in node.all_input_nodes)


def kernel_name(node: Node) -> str:
    target = node.target
    if isinstance(target, OpOverload):
        return target.overloadpacket.__name__
    if isinstance(target, str):
        return node.op
    is_launcher = ".triton_kernels." in str(getattr(target, "__module__", ""))
    return f"triton.{target.__name__}" if is_launcher else target.__name__


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")


def joined(module: str, path: str) -> str:
    return f"{module}.{path}".strip(".")


def prefixes(path: str) -> list[str]:
    """`a.b.c` gives `a`, `a.b` and `a.b.c`."""
    words = path.split(".")
    return [".".join(words[: count + 1]) for count in range(len(words))]


def add_source(graph: Graph, origin_of_value: Source, val: Any) -> Node:
    """Returns a source's placeholder, and adds it if the graph lacks it."""
    key = f"{origin_of_value.kind}_{origin_of_value.name}"
    for node in graph.find_nodes(op="placeholder", sort=False):
        if node.target == key:
            return node
    with graph.inserting_before(next(iter(graph.nodes), None)):
        node = graph.placeholder(key)
    node.meta.update(source=origin_of_value, val=val)
    return node


def emit(
    graph: Graph, like: Node, target: Callable[..., Any], *args: Any, val: Any = None, **kwargs: Any
) -> Node:
    """Add a call that has the origin and site of `like`. Without `val`, the call infers it."""
    node = graph.call_function(target, args, kwargs)
    if val is None:
        meta_args: Any = map_arg(args, value)
        meta_kwargs: Any = map_arg(kwargs, value)
        val = infer(target, meta_args, meta_kwargs)
    node.meta.update(like.meta, val=val)
    return node


def ancestors(nodes: Iterable[Node], follow: Callable[[Node], bool] = bool) -> set[Node]:
    """`nodes` and all that they depend on, going only through nodes that pass `follow`."""
    seen, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.all_input_nodes if follow(node) else []
    return seen


def remove_dead_nodes(graph: Graph) -> None:
    """Drop all that feeds neither the result, a gradient nor the cache, placeholders too."""
    for node in reversed(graph.nodes):
        if node.users or node.op == "output":
            continue
        if not is_accumulation(node) and kernel_name(node) not in ("keep_feature", "note_load"):
            graph.erase_node(node)


def symbolic_arguments(node: Node) -> list[Size]:
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    return list(filter(is_symbolic, leaves))


def with_sizes(nodes: Iterable[Node], change: Callable[[Size], Size]) -> dict[Node, Node]:
    """Copies nodes to a new graph, changing each symbolic size. Inputs become placeholders."""
    graph = Graph()
    copies: dict[Node, Node] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = {**node.meta, "val": resized(value(node), change)}
        return copies[node]

    for node in nodes:
        copy = copies[node] = graph.node_copy(node, copy_of)
        copy.meta["val"] = resized(node.meta.get("val"), change)
        if symbolic_arguments(copy):
            copy.args, copy.kwargs = map_aggregate((copy.args, copy.kwargs), change)
    return copies
