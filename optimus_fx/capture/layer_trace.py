"""Runs one layer's Python code on fake tensors with symbolic sizes, to make its template."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Graph
from torch.overrides import TorchFunctionMode

from optimus_fx.capture import attention, masks, overrides
from optimus_fx.capture.arguments import Arguments, rebuild
from optimus_fx.capture.interception import Listener, Stub, apply_function, call_module, listening
from optimus_fx.capture.opaque import OpaqueCall, parameters_of, trace_opaque
from optimus_fx.capture.reads import Reads, Snapshot
from optimus_fx.capture.symbolic_builtins import sizes_as_numbers
from optimus_fx.capture.template import Template
from optimus_fx.capture.tracer import Tracer
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import Origin, Source, SourceKind, Weight, is_within, joined
from optimus_fx.ir.sizes import checker, is_symbolic, symbol
from optimus_fx.torch_private import (
    FakeTensor,
    autograd_bookkeeping,
    has_backward_hooks,
    tree_flatten,
    tree_map_only,
)

Tensor = torch.Tensor
# Gives the kind of a tensor that is not an argument, and its sizes that may vary.
Describe = Callable[[Tensor], tuple[Any, list[int]]]


class NoTemplate(CaptureError):
    """The layer's code must run for every microbatch. The message says why."""


class LoopsOverSize(BaseException):
    """The running module has a loop whose length is a size. The model's code must not catch it."""

    def __init__(self, path: str) -> None:
        self.path = path


class LayerTrace(TorchFunctionMode, Listener):
    """Traces one unit. `opaque` has each opaque module's or function's calls, in dry-run order."""

    def __init__(
        self,
        device: torch.device,
        paths: Mapping[int, str],
        path: str,
        describe: Describe,
        opaque: Mapping[object, Iterator[OpaqueCall]],
        may_be_opaque: Callable[[str], bool],
    ) -> None:
        TorchFunctionMode.__init__(self)
        Listener.__init__(self)
        self._tracer = Tracer(device)
        self._paths, self._path, self._describe, self._opaque = paths, path, describe, opaque
        self._may_be_opaque = may_be_opaque
        self._stack, self._has_custom_backward = [""], False
        self._sizes: list[Any] = []
        self._inputs: list[Tensor] = []
        self._weights: dict[int, Weight] = {}
        self._extra: dict[int, tuple[Tensor, Any, Tensor]] = {}
        self._masks: dict[int, tuple[Tensor, Tensor, masks.Form]] = {}

    def template(
        self, function: Callable[..., Any], given: Arguments, reads: Reads, root: object
    ) -> Template:
        tracer, hints = self._tracer, iter(given.sizes)
        tracer.where = lambda: Origin(self._stack[-1], checkpoint=self.checkpoint)
        with autograd_bookkeeping(True), tracer.tracing(), listening(self), reads.tracking():
            args, kwargs = rebuild(
                given.structure,
                lambda kind: self._input(kind, hints),
                lambda: self._size(next(hints)),
                iter(given.objects),
                self._mask,
            )
            arguments = list(self._inputs)
            with self, sizes_as_numbers(reads, self._range):
                leaves, tree = tree_flatten(function(args, kwargs))
                leaves = tree_map_only(Tensor, self._fake, leaves)
                leaves, results = _classify_leaves(leaves, arguments)
                trains = tuple(tensor.requires_grad for tensor in results)
                trace_backward = _backward_tracer(tracer, results, self._inputs)
                gradients = trace_backward(trains)
        tracer.where = Origin
        graph = tracer.finish((results, gradients))
        snapshot = Snapshot((root, *given.objects), reads, self._path)
        places = {id(tensor): place for place, tensor in enumerate(snapshot.tensors)}
        for tensor, name in zip(snapshot.tensors, snapshot.names, strict=True):
            if isinstance(tensor, FakeTensor):
                raise NoTemplate(f"it keeps a tensor that it computes, in {name}")
        if not places.keys() >= self._extra.keys():
            raise NoTemplate("it reaches a tensor in a way that cannot be followed")
        sizes = [tracer.size(size) for size in self._sizes]
        return Template(
            reads=reads,
            description=snapshot.description,
            finds=[(places[key], kind) for key, (_, kind, _) in self._extra.items()],
            weights=self._weights,
            differentiated=[tensor.requires_grad for tensor in self._inputs],
            admits=checker(tracer.symbols.guards()),
            pinned=tuple(None if is_symbolic(size) else size for size in sizes),
            leaves=[(kind, tracer.size(leaf)) for kind, leaf in leaves],
            tree=tree,
            graph=graph,
            trains=trains,
            constants=tracer.constants,
            trace_backward=_lazy_backward(tracer, results, trace_backward)
            if sum(trains) > 1
            else None,
            has_custom_backward=self._has_custom_backward,
        )

    def _range(self, *bounds: Any) -> range:
        """Replaces `range`, which would unroll a loop for the current sizes only."""
        path = joined(self._path, self._stack[-1])
        is_open = any(is_symbolic(self._tracer.size(bound)) for bound in bounds)
        if is_open and self._may_be_opaque(path):
            raise LoopsOverSize(path)
        return range(*bounds)

    def _size(self, hint: int) -> torch.SymInt:
        self._sizes.append(self._tracer.symbols.new(hint, symbol(len(self._sizes))))
        return self._sizes[-1]

    def _input(self, kind: Any, hints: Iterator[int]) -> Tensor:
        name: SourceKind
        if isinstance(kind, Weight):
            name, self._weights[len(self._inputs)] = "parameter", kind
        else:
            name = "activation" if kind.is_activation else "batch"
        sizes = [self._size(next(hints)) if size is None else size for size in kind.shape]
        fake = self._tracer.empty(sizes, kind.dtype)
        fake.requires_grad = kind.trains and torch.is_grad_enabled()
        self._inputs.append(self._tracer.placeholder(Source(name, str(len(self._inputs))), fake))
        return fake

    def _mask(self, keys: Tensor, queries: Any, form: masks.Form) -> Tensor:
        whole = masks.whole_mask(keys, queries, form)
        self._masks[id(whole)] = whole, keys, form
        return whole

    def _fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._extra:
            kind, hints = self._describe(tensor)
            with torch.enable_grad():  # its first use may be under `no_grad`, and a later one not
                self._extra[id(tensor)] = tensor, kind, self._input(kind, iter(hints))
        return self._extra[id(tensor)][2]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs or {}))
        self._has_custom_backward |= func.__name__ == "register_hook"
        if func == overrides.SET_DATA:
            raise NoTemplate(overrides.SET_DATA_ADVICE)
        if overrides.holds_tensors(func, args):
            return overrides.stacked(args[0], kwargs)
        if func is F.scaled_dot_product_attention:
            args, kwargs = (), masks.attention_arguments(args, kwargs)
            masks.check_sizes(kwargs)
            if id(kwargs["attn_mask"]) in self._masks and not kwargs["is_causal"]:
                return attention.attend_to_keys(kwargs, *self._masks[id(kwargs["attn_mask"])][1:])
            return attention.attend(kwargs)
        if getattr(func, "namespace", None) == "optimus_fx":
            with listening(None):  # its backward is ours, and no custom function of the model's
                return func(*args, **kwargs)
        args, kwargs = overrides.with_wide_norms(func, args, kwargs)
        with overrides.plain_kernels(func):
            return func(*args, **kwargs)

    def on_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        path = self._paths.get(id(module), "")
        is_held = path and is_within(path, self._path)
        self._stack.append(path[len(self._path) :].lstrip(".") if is_held else self._stack[-1])
        try:
            if has_backward_hooks(module):
                return self.on_opaque(vars(module)["forward"], args, kwargs)
            return call_module(module, *args, **kwargs)
        finally:
            self._stack.pop()

    def on_forward(self, module: nn.Module, forward: Stub, args: Any, kwargs: Any) -> Any:
        if forward.handle is None:
            return forward.forward(*args, **kwargs)
        return self.on_opaque(forward, args, kwargs)

    def on_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in self._opaque:
            return self.on_opaque(function, args, kwargs)
        self._has_custom_backward = True
        args, kwargs = tree_map_only(Tensor, self._fake, (args, kwargs))
        return apply_function(function, *args, **kwargs)

    def on_opaque(self, root: Any, args: Any, kwargs: Any) -> Any:
        module, handle = (root.module, root.handle) if isinstance(root, Stub) else (None, None)
        weights = list(map(self._fake, parameters_of(module)))
        handle = None if handle is None else self._fake(handle)
        call = next(self._opaque[root])
        kwargs = {name: arg for name, arg in kwargs.items() if name not in call.replaced}
        given = tree_map_only(Tensor, self._fake, (args, kwargs))
        return trace_opaque(self._tracer, call, handle, weights, given)


def _classify_leaves(leaves: list[Any], arguments: list[Tensor]) -> tuple[list[Any], list[Tensor]]:
    """Labels each leaf an argument, result or constant. Also returns the distinct results."""
    places = {id(tensor): ("argument", place) for place, tensor in enumerate(arguments)}
    results: list[Tensor] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor) and id(leaf) not in places:
            places[id(leaf)] = "result", len(results)
            results.append(leaf)
        elif not isinstance(leaf, Tensor | torch.SymInt | None | int | float | str):
            raise NoTemplate(f"it returns a {type(leaf).__name__}")
    return [places[id(x)] if isinstance(x, Tensor) else ("constant", x) for x in leaves], results


def _backward_tracer(
    tracer: Tracer, results: list[Tensor], inputs: list[Tensor]
) -> Callable[[tuple[bool, ...]], list[Tensor | None]]:
    given = [
        tracer.placeholder(Source("activation", f"grad_{index}"), tracer.empty(x.shape, x.dtype))
        for index, x in enumerate(results)
    ]

    def trace(graded: tuple[bool, ...]) -> list[Tensor | None]:
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        roots, gradients = (list(itertools.compress(side, graded)) for side in (results, given))
        grads = tracer.gradients(roots, gradients, wanted) if roots else [None] * len(wanted)
        by_input = dict(zip(map(id, wanted), grads, strict=True))
        return [by_input.get(id(tensor)) for tensor in inputs]

    return trace


def _lazy_backward(
    tracer: Tracer, results: list[Tensor], trace: Callable[[tuple[bool, ...]], Any]
) -> Callable[[tuple[bool, ...]], Graph]:
    """Traces a backward on demand, for when some results, and so their weights, get no gradient."""

    def graph(graded: tuple[bool, ...]) -> Graph:
        with autograd_bookkeeping(True), tracer.tracing():
            gradients = trace(graded)
        return tracer.finish((results, gradients))

    return graph
