"""Hands the ATen kernels of a segment to Inductor, which fuses the light ones among them."""

import functools
import itertools
import logging
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from optimus_fx.ir.graphs import calls, is_attention, is_random, is_view, value
from optimus_fx.ir.sizes import is_symbolic, is_tensor
from optimus_fx.torch_private import (
    OpOverload,
    compile_symbolically,
    compile_with_inductor,
    is_mutating,
)

logger = logging.getLogger("optimus_fx")

# Describes a call: each tensor's sizes, strides, dtype and device, and each other input itself.
_Kinds = tuple[Any, ...]
_Function = Callable[..., Any]
# One compilation. It gives the function for a call's form and numbers, or None if its guards fail.
_Version = Callable[[_Kinds, list[int]], _Function | None]

_MAX_CODES = 4096
_MAX_VERSIONS = 256  # of one code
_MAX_REMEMBERED = 64  # the kinds of call for which one code skips the guards
_MAX_COMPILATIONS = 16  # for one `Fused`


def fuse(module: GraphModule) -> GraphModule:
    """Each run of pure ATen nodes becomes a call of a `Fused`. Triton kernels, random draws and
    sums into gradients stay outside, so masks and aliasing are the same as without Inductor."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    members = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.find_nodes(op="get_attr")
    }
    # A list, since FX's iterator starts again when `groupby` asks past its end.
    for is_pure, nodes in itertools.groupby(list(module.graph.nodes), _is_pure):
        run = list(nodes)
        inside = _fusable(run) if is_pure else {}
        for node in (node for node in run if node not in inside):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if inside:
            read = (arg for node in inside for arg in node.all_input_nodes)
            inputs = list(dict.fromkeys(arg for arg in read if arg not in inside))
            outputs = [node for node in inside if any(user not in inside for user in node.users)]
            name = f"inductor_{len(members)}"
            members[name] = Fused(inputs, list(inside), outputs)
            call = graph.call_module(name, tuple(copies[node] for node in inputs))
            for index, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
    return GraphModule(members, graph, "Segment")


def _is_pure(node: Node) -> bool:
    if calls(node, operator.getitem):
        return _is_pure(node.all_input_nodes[0])
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return False
    has_effect = is_mutating(node.target) or is_random(node.target, node.args, node.kwargs)
    return not has_effect and not is_attention(node) and node.meta.get("val") is not None


def _fusable(run: Sequence[Node]) -> dict[Node, None]:
    """Returns the run without the views of its inputs, or nothing if that is a single kernel."""
    inside: dict[Node, None] = {}
    for node in run:
        if not is_view(node) or any(arg in inside for arg in node.all_input_nodes):
            inside[node] = None
    leaving = (node for node in inside if any(user not in inside for user in node.users))
    is_worthwhile = sum(not is_view(node) for node in inside) > 1
    returns_tuple = any(isinstance(value(node), tuple | list) for node in leaving)
    return inside if is_worthwhile and not returns_tuple else {}


@dataclass(frozen=True)
class _Code:
    text: str
    graph: Graph = field(compare=False)


class Fused(nn.Module):
    """A run of ATen nodes that Inductor compiles. Modules with the same code share compilations.

    It takes tensors and ints. A call that no compilation can serve compiles with a symbol for each
    size that is one in the graph, and each other size, stride and int that it has seen change.
    """

    def __init__(self, inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> None:
        super().__init__()
        self.graph = Graph()
        copies = {node: self.graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
        for node in nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = self.graph.create_node("call_function", node.target, args, kwargs)
        self.graph.output(tuple(copies[node] for node in outputs))
        self._code = _Code(self.graph.python_code("self").src, self.graph)
        self._first: _Kinds | None = None
        self._varies = [_varying(node) for node in inputs]
        self._changed: set[int] = set()  # positions among a call's numbers
        self._compilations = 0

    def forward(self, *inputs: torch.Tensor | int) -> Any:
        # Strides are known only now: a tensor from another rank or kernel has its own.
        kinds = tuple(
            [
                (arg.shape, arg.stride(), arg.dtype, arg.device)
                if isinstance(arg, torch.Tensor)
                else arg
                for arg in inputs
            ]
        )
        if self._first is None:
            self._first = kinds
            self._changed.update(_positions(kinds, self._varies))
        shared = _compiled(self._code)
        function = shared.remembered.get(kinds)
        if function is None:
            if len(shared.remembered) >= _MAX_REMEMBERED:
                shared.remembered.clear()
            function = shared.remembered[kinds] = self._find_or_compile(shared, kinds)
        return function(*inputs)

    def _find_or_compile(self, shared: "_Compiled", kinds: _Kinds) -> _Function:
        form, numbers = _split(kinds)
        first_form, first_numbers = _split(self._first or ())
        if form == first_form:
            self._changed.update(at for at, old in enumerate(first_numbers) if old != numbers[at])
        for version in shared.versions:
            if function := version(form, numbers):
                return function
        self._compilations += 1
        try:
            if self._compilations > _MAX_COMPILATIONS:
                raise RuntimeError(f"{_MAX_COMPILATIONS} compilations did not cover their inputs")
            version = _compile(self.graph, kinds, self._changed)
            function = version(form, numbers)
            assert function is not None, "the guards refuse the call that they were made for"
        except Exception as error:  # other ranks wait for this one, and the result is the same
            logger.warning("Inductor failed, so these kernels run one by one: %s", error)
            function = _uncompiled(self.graph)
            # This fallback serves all calls that no earlier version does, so none fails again.
            shared.versions.append(lambda *_: function)
        else:
            shared.versions.append(version)
        return function


def _varying(node: Node) -> list[bool]:
    """Says of each of an input's sizes, or of the input if it is a size, whether it is symbolic."""
    val: Any = node.meta.get("val")
    return list(map(is_symbolic, val.shape if is_tensor(val) else [val]))


def _positions(kinds: _Kinds, varies: Sequence[list[bool]]) -> Iterator[int]:
    at = 0
    for kind, flags in zip(kinds, varies, strict=True):
        if count := len(_split((kind,))[1]):
            yield from itertools.compress(itertools.count(at), flags)
        at += count


@dataclass(frozen=True)
class _Compiled:
    """All that has been compiled for one code, and the function that each recent call got."""

    versions: deque[_Version] = field(default_factory=lambda: deque(maxlen=_MAX_VERSIONS))
    remembered: dict[_Kinds, _Function] = field(default_factory=dict)  # faster than an LRUCache


@functools.lru_cache(maxsize=_MAX_CODES)
def _compiled(code: _Code) -> _Compiled:
    return _Compiled()


def _split(kinds: _Kinds) -> tuple[_Kinds, list[int]]:
    """Splits a call into its form, which a compilation fixes, and its sizes, strides and ints."""
    form: list[Any] = []
    numbers: list[int] = []
    for kind in kinds:
        if isinstance(kind, tuple):
            sizes, strides, dtype, device = kind
            form.append((len(sizes), dtype, device))
            numbers += (*sizes, *strides)
        elif type(kind) is int:
            form.append(int)
            numbers.append(kind)
        else:
            form.append(kind)
    return tuple(form), numbers


def _uncompiled(graph: Graph) -> GraphModule:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return GraphModule(nn.Module(), copy)


def _compile(graph: Graph, kinds: _Kinds, changed: set[int]) -> _Version:
    """Compiles `graph` for a call, with symbols for the numbers at the `changed` positions."""
    form, numbers = _split(kinds)
    tensors = [at for at, kind in enumerate(kinds) if isinstance(kind, tuple)]
    symbols: dict[int, torch.SymInt] = {}

    def prepare(new_symbol: Any) -> tuple[GraphModule, list[Any], list[Any]]:
        def open_number(at: int, is_size: bool) -> Any:
            # PyTorch takes a symbolic size to be at least 2.
            if at not in changed or (is_size and numbers[at] < 2):
                return numbers[at]
            symbols[at] = new_symbol(numbers[at], is_size)
            return symbols[at]

        examples = list(_examples(kinds, open_number))
        described: list[Any] = []
        for kind, example in zip(kinds, examples, strict=True):
            if isinstance(kind, tuple):
                described += (*example.shape, *example.stride())
            elif type(kind) is int:
                described.append(example)
        module = _with_symbols_first(graph, examples, list(symbols.values()))
        return module, [*symbols.values(), *(examples[at] for at in tensors)], described

    if changed:
        compiled, guards_hold = compile_symbolically(prepare)
    else:
        compiled, guards_hold = compile_with_inductor(*prepare(None)[:2]), numbers.__eq__
    positions = list(symbols)
    symbols.clear()  # they would keep the whole shape environment alive

    def version(new_form: _Kinds, new_numbers: list[int]) -> _Function | None:
        if new_form != form or not guards_hold(new_numbers):
            return None
        if not positions and len(tensors) == len(form):
            return compiled
        values = [new_numbers[at] for at in positions]
        return lambda *inputs: compiled(*values, *[inputs[at] for at in tensors])

    return version


def _examples(kinds: _Kinds, open_number: Callable[[int, bool], Any]) -> Iterator[Any]:
    """Yields example inputs for a call. `open_number` gives each number, or a symbol for it."""
    at = 0
    for kind in kinds:
        if type(kind) is int:
            yield open_number(at, False)
            at += 1
        elif isinstance(kind, tuple):
            sizes, strides, dtype, device = kind
            rank = len(sizes)
            new_sizes = [open_number(at + dim, True) for dim in range(rank)]
            # A stride that spans an inner dimension stays a product, so Inductor sees it is dense.
            new_strides, spans = list(strides), {0: 0, 1: 1}
            for dim in sorted(range(rank), key=strides.__getitem__):
                stride = strides[dim]
                if stride not in spans:
                    spans[stride] = open_number(at + rank + dim, True)
                new_strides[dim] = spans[stride]
                spans.setdefault(stride * sizes[dim], spans[stride] * new_sizes[dim])
            yield torch.empty_strided(new_sizes, new_strides, dtype=dtype, device=device)
            at += 2 * rank
        else:
            yield kind


def _with_symbols_first(graph: Graph, examples: list[Any], symbols: list[Any]) -> GraphModule:
    """Copies `graph` to take the symbols and then the tensors. Other inputs become constants.

    Inductor's cache on disk keeps guards only on symbols that are inputs.
    """
    copy = Graph()
    by_symbol = {id(symbol): copy.placeholder(f"symbol_{i}") for i, symbol in enumerate(symbols)}
    copies: dict[Node, Any] = {}
    for node, example in zip(graph.find_nodes(op="placeholder"), examples, strict=True):
        is_tensor = isinstance(example, torch.Tensor)
        copies[node] = copy.node_copy(node) if is_tensor else by_symbol.get(id(example), example)
    copy.output(copy.graph_copy(graph, copies))
    return GraphModule(nn.Module(), copy)
