"""Builds an ATen graph of forward and backward, from code that runs on fake tensors.

Sizes may be symbolic. PyTorch then notes all that the code assumes of them, as *guards*.
"""

import contextlib
import hashlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from optimus_fx.capture.normalize import normalize
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import Origin, Source, aten, calls, is_random, operations, origin, value
from optimus_fx.ir.sizes import SymbolicTensor, cancelled, plain
from optimus_fx.torch_private import (
    SYMBOLIC_NUMBERS,
    DisableTorchFunction,
    FakeTensor,
    Symbols,
    TorchDispatchMode,
    enable_python_dispatcher,
    hint_of,
    is_mutating,
    newest_autograd_number,
    outside_tracing,
    running_autograd_number,
    tree_leaves,
    tree_map_only,
)

Tensor = torch.Tensor
_LIBRARY = torch.library.Library("optimus_fx", "FRAGMENT")
# An operator, so that it passes through functionalization. The tracer alone implements it.
_LIBRARY.define("call(Tensor[] inputs, int index) -> Tensor[]")
_CALL = torch.ops.optimus_fx.call.default
# These take CPU operands for a GPU's tensor, and wait until they have copied them.
_UPLOADING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten.copy_


class Call(NamedTuple):
    """Kernels that the tracer does not see. `results` makes fake tensors for what they return, and
    `node` gives the target and arguments, from the nodes of its inputs."""

    results: Callable[[], list[Tensor]]
    node: Callable[[list[Node]], tuple[Any, tuple[Any, ...]]]


@dataclass(frozen=True, eq=False)
class _Boxed:
    """Wraps a symbolic number, which FX refuses as an argument. Later guards may fix its value."""

    number: Any


def _unboxed(arg: Any) -> Any:
    return arg.number if isinstance(arg, _Boxed) else arg


class Tracer(TorchDispatchMode):
    def __init__(self, device: torch.device, symbols: Symbols | None = None) -> None:
        super().__init__()
        self.device, self.symbols = device, symbols or Symbols()
        self.graph = Graph()
        self.constants: dict[str, Tensor] = {}
        self.where: Callable[[], Origin] = Origin  # of the forward code that is running
        self._nodes: dict[int, Node] = {}  # by a tensor's id; the node keeps it alive
        self._calls: list[Call] = []
        self._modules: dict[int, str] = {}  # paths, by autograd's sequence number
        self._in_backward = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        try:
            with enable_python_dispatcher(), self.symbols.mode, self:
                yield
        finally:
            torch.clear_autocast_cache()

    def empty(self, sizes: Sequence[Any], dtype: torch.dtype, order: Any = None) -> Tensor:
        """Returns a fake tensor that is not yet in the graph."""
        dense = tuple(range(len(sizes)))
        order = dense if order is None else tuple(order)
        if order == dense and all(type(size) is int for size in sizes):
            # A model has thousands of weights, and this way is quicker.
            with outside_tracing(), DisableTorchFunction():
                meta = torch.empty(tuple(sizes), dtype=dtype, device="meta")
                return FakeTensor(self.symbols.mode, meta, self.device)
        with outside_tracing(), enable_python_dispatcher(), self.symbols.mode:
            return torch.empty_permuted(tuple(sizes), order, dtype=dtype, device=self.device)

    def placeholder(self, source: Source, fake: Tensor, **notes: Any) -> Tensor:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder(f"{source.kind}_{source.name}")
        node.meta.update(notes, source=source, val=fake)
        self._nodes[id(fake)] = node
        return fake

    def scalar(self, source: Source, dtype: torch.dtype = torch.int64) -> Tensor:
        for node in self.graph.find_nodes(op="placeholder"):
            if node.meta["source"] == source:
                return value(node)
        return self.placeholder(source, self.empty((), dtype))

    def node_of(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            raise CaptureError(
                f"a tensor of shape {tuple(tensor.shape)} reaches an operator behind the tracer"
            )
        return self._nodes[id(tensor)]

    def call(self, call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._calls.append(call)
        return list(_CALL(list(inputs), len(self._calls) - 1))

    def gradients(
        self, outputs: Sequence[Tensor], given: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """Traces the backward. With edges, `grad` leaves function modes on for custom backwards."""
        roots, edges = (list(map(get_gradient_edge, side)) for side in (outputs, inputs))
        self._in_backward = True
        # Eager's backward runs outside autocast, on the types that forward chose.
        with (
            torch.autocast(self.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            grads = torch.autograd.grad(roots, edges, given, retain_graph=True, allow_unused=True)
        if any(grad is not None and grad.layout != torch.strided for grad in grads):
            raise CaptureError("A weight has a sparse gradient. Build it with sparse=False.")
        return grads

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watcher = sys.gettrace()
        sys.settrace(None)  # nothing below is the model's code, and there is much of it
        try:
            return self._dispatch(op, args, kwargs)
        finally:
            sys.settrace(watcher)

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.lift_fresh.default:
            op, args = aten.lift_fresh_copy.default, (self._constant(args[0]),)
        if self.device.type == "cuda":
            args, kwargs = self._with_early_uploads(op, args, kwargs)
        output = self._calls[args[1]].results() if op is _CALL else op(*args, **kwargs)
        if not any(map(torch.is_tensor, tree_leaves(output))):
            return output
        if self._in_backward and is_random(op, args, kwargs):
            raise CaptureError("it draws random numbers in the backward pass")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        args, kwargs = map_aggregate((args, kwargs), self._argument)
        node = self.graph.call_function(op, args, kwargs)
        has_gradient = op is not aten.detach.default and any(t.requires_grad for t in tensors)
        node.meta.update(val=output, origin=self._origin(has_gradient))
        if torch.is_tensor(output):
            self._nodes[id(output)] = node
            return output
        for index, result in enumerate(output):
            if torch.is_tensor(result):
                getter = self.graph.call_function(operator.getitem, (node, index))
                getter.meta.update(val=result, origin=origin(node))
                self._nodes[id(result)] = getter
        return output

    def _with_early_uploads(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Keeps a layer's own CPU tensors from making the host wait for the GPU's whole queue."""

        def upload(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu:
                return tensor
            return self._dispatch(aten._to_copy.default, (tensor,), {"device": self.device})

        if op is aten._to_copy.default and args[0].is_cpu:
            is_upload = (kwargs.get("device") or args[0].device).type == "cuda"
            return args, {**kwargs, "non_blocking": True} if is_upload else kwargs
        if op.overloadpacket in _UPLOADING and args[0].is_cuda:
            return tree_map_only(Tensor, upload, args), kwargs
        return args, kwargs

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, SYMBOLIC_NUMBERS):
            return _Boxed(arg)
        return self.node_of(arg) if isinstance(arg, Tensor) else arg

    def _constant(self, real: Tensor) -> Tensor:
        if isinstance(real, FakeTensor):
            return real
        with outside_tracing():
            described = real.dtype, real.shape, real.device.type, real.tolist()
            name = hashlib.sha256(repr(described).encode()).hexdigest()[:16]
            self.constants[name] = real.clone()
        for node in self.graph.find_nodes(op="placeholder"):
            if node.meta["source"] == Source("constant", name):
                return value(node)
        return self.placeholder(Source("constant", name), real)

    def _origin(self, has_gradient: bool) -> Origin:
        if self._in_backward:
            running = running_autograd_number()
            return Origin("" if running is None else self._modules.get(running, ""), True, running)
        # Later operations without a gradient see the same number, so only the first may claim it.
        where, newest = self.where(), newest_autograd_number()
        if where.backward or not has_gradient or newest in self._modules:
            return where
        self._modules[newest] = where.module
        return Origin(where.module, False, newest, where.checkpoint)

    def finish(self, results: Any, complete: Callable[[Graph], None] | None = None) -> Graph:
        """Returns a graph of `results`, with no fake tensor and no operator that works in place,
        so that its edges are its only dependencies. More may be traced afterwards.

        `complete` gets the graph before its dead nodes are dropped.
        """
        output = tree_map_only(Tensor, self.node_of, results)
        graph = self.graph
        if any(is_mutating(node.target) for node in graph.nodes):
            graph, output = self._functional(output)
        plain_graph = self._plain(graph, output)
        if complete is not None:
            complete(plain_graph)
        normalize(plain_graph)
        return plain_graph

    def _functional(self, output: Any) -> tuple[Graph, Any]:
        again = Tracer(self.device, self.symbols)
        again._calls = self._calls
        sources = self.graph.find_nodes(op="placeholder")
        inputs = []
        for node in sources:
            val = value(node)
            fake = self.empty(val.shape, val.dtype) if isinstance(val, FakeTensor) else val
            notes = {key: note for key, note in node.meta.items() if key not in ("source", "val")}
            inputs.append(again.placeholder(node.meta["source"], fake, **notes))

        def replay(*tensors: Tensor) -> Any:
            values: dict[Node, Any] = dict(zip(sources, tensors, strict=True))
            for node in operations(self.graph):
                again.where = lambda node=node: origin(node)  # type: ignore[misc]
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                args, kwargs = map_aggregate((args, kwargs), _unboxed)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            outputs.append(map_arg(output, values.__getitem__))
            return [leaf for leaf in tree_leaves(outputs[0]) if leaf is not None]

        outputs: list[Any] = []
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), again.tracing():
            flat = iter(torch.func.functionalize(replay)(*inputs))
        for node in operations(again.graph):
            if calls(node, aten.copy_.default) and not node.users:
                again.graph.erase_node(node)  # a write to an input, which stays as it is
            elif is_mutating(node.target):
                raise CaptureError(
                    f"Cannot trace module {origin(node).module!r}: {node.target} works in place "
                    "and has no out-of-place form. Use an operation that returns its result."
                )
        return again.graph, map_arg(output, lambda _: again.node_of(next(flat)))

    def size(self, number: Any) -> Any:
        """Turns a symbolic number into an expression. Anything else stays as it is."""
        if not isinstance(number, SYMBOLIC_NUMBERS):
            return number
        return plain(cancelled(self.symbols.expression(number)))

    def _plain(self, traced: Graph, output: Any) -> Graph:
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in traced.nodes:
            target, (args, kwargs) = node.target, map_arg((node.args, node.kwargs), copies.get)
            if target is _CALL:
                target, args = self._calls[args[1]].node(list(args[0]))
            args, kwargs = map_aggregate((args, kwargs), lambda arg: self.size(_unboxed(arg)))
            copies[node] = graph.create_node(node.op, target, args, kwargs)
            copies[node].meta = {**node.meta, "val": self._value(value(node))}
        graph.output(map_arg(output, copies.__getitem__))
        return graph

    def _value(self, fake: Any) -> Any:
        if isinstance(fake, tuple | list):
            return tuple(map(self._value, fake))
        if not isinstance(fake, Tensor):
            return self.size(fake)
        sizes, strides = (list(map(hint_of, dims)) for dims in (fake.shape, fake.stride()))
        offset = hint_of(fake.storage_offset())
        span = sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
        storage = torch.empty(offset + span + 1, dtype=fake.dtype, device="meta")
        example = storage.as_strided(sizes, strides, offset)
        shape = tuple(map(self.size, fake.shape))
        is_static = all(type(size) is int for size in shape)
        return example if is_static else SymbolicTensor(shape, example)
