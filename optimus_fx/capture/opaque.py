"""A module that cannot be traced runs its own code under autograd, as one node of a template."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from optimus_fx.capture.arguments import rebuild
from optimus_fx.capture.deferred import Deferred, trains
from optimus_fx.capture.hugging_face import standard_kernels
from optimus_fx.capture.interception import listening
from optimus_fx.capture.state import swapping
from optimus_fx.capture.tracer import Call, Tracer
from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import Source, portable_repr
from optimus_fx.torch_private import (
    MODULE_MEMBERS,
    autograd_bookkeeping,
    hint_of,
    tree_flatten,
    tree_unflatten,
)

Tensor = torch.Tensor
# A set, to which an opaque backward adds the id of each parameter that it gives a gradient.
REACHED = Source("scalar", "reached")
# A result's size is a number times some of the call's sizes, which are given by their places.
Dimension = tuple[int, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class OpaqueCall:
    """One way in which an opaque module, or a custom `function`, is called."""

    reason: str
    function: Any
    through_hooks: bool
    structure: Any
    replaced: frozenset[str]  # the keyword arguments that were hidden or dropped
    weights: int  # how many weights follow the arguments' tensors
    differentiated: tuple[bool, ...]
    autocast: torch.dtype | None
    leaves: tuple[Any, ...] = ()  # of its result, with `Tensor` in place of each tensor
    tree: Any = None
    results: tuple[tuple[torch.dtype, tuple[Dimension, ...], bool], ...] = ()
    reads: Any = None  # what its code read when it was probed
    kept: int = 1  # bytes saved for backward, for each element of the first tensor

    @property
    def digest(self) -> str:
        described = self.function, self.through_hooks, self.structure, self.results, self.autocast
        return hashlib.sha256(portable_repr(described).encode()).hexdigest()[:16]

    def run(self, module: Any, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        given, remaining = iter(tensors), iter(sizes)

        def tensor(kind: Any) -> Tensor:
            for _ in range(kind.shape.count(None)):
                next(remaining)
            return next(given)

        args, kwargs = rebuild(self.structure, tensor, remaining.__next__, iter(()))
        kind = tensors[0].device.type if tensors else "cpu"
        with torch.autocast(kind, self.autocast, self.autocast is not None):
            if self.function is not None:
                return self.function.apply(*args, **kwargs)
            with using_weights(module, list(given)):
                return (module if self.through_hooks else module.forward)(*args, **kwargs)

    def shapes(self, sizes: Sequence[Any]) -> list[list[Any]]:
        return [
            [math.prod((sizes[at] for at in places), start=factor) for factor, places in dimensions]
            for _, dimensions, _ in self.results
        ]


def parameters_of(module: nn.Module | None) -> list[nn.Parameter]:
    return [] if module is None else list(module.parameters())


@contextlib.contextmanager
def using_weights(module: nn.Module, weights: Sequence[Tensor]) -> Iterator[None]:
    """Puts `weights` in place of the module's parameters, which may hold only a rank's pieces."""
    given = dict(zip(map(id, module.parameters()), weights, strict=True))
    tables = [vars(child)[MODULE_MEMBERS[0]] for child in module.modules()]
    with swapping(tables, lambda old: given.get(id(old))), standard_kernels(module.modules()):
        yield


def nodes_of(call: OpaqueCall) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the functions that the call's forward and backward nodes run."""

    def opaque(module: Any, sizes: Sequence[int], *tensors: Tensor) -> tuple[Any, ...]:
        with autograd_bookkeeping(True), torch.set_grad_enabled(any(call.differentiated)):
            pairs = zip(tensors, call.differentiated, strict=True)
            inputs = [tensor.detach().requires_grad_(wants) for tensor, wants in pairs]
            leaves, _ = tree_flatten(call.run(module, inputs, sizes))
        results = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        actual = [(result.dtype, list(result.shape)) for result in results]
        dtypes = (dtype for dtype, _, _ in call.results)
        expected = list(zip(dtypes, call.shapes(sizes), strict=True))
        if actual != expected:
            raise CaptureError(
                f"The opaque {type(module).__name__ if module else call.function.__name__} "
                f"returned {actual}, where its first call suggested {expected}. The shapes of an "
                "opaque module's results must follow from those of its inputs: pad them, or move "
                "the code that evens them out into the same module."
            )
        return *(result.detach() for result in results), (module, inputs, results)

    def opaque_backward(saved: Any, reached: set[int], *given: Tensor | None) -> tuple[Any, ...]:
        module, inputs, results = saved
        pairs = [pair for pair in zip(results, given, strict=True) if pair[1] is not None]
        pairs = [pair for pair in pairs if pair[0].requires_grad]
        weights = inputs[len(inputs) - call.weights :]
        # Checkpointed code runs again in backward.
        with (
            autograd_bookkeeping(True),
            using_weights(module, weights) if module else contextlib.nullcontext(),
        ):
            if pairs:
                torch.autograd.backward(*zip(*pairs, strict=True))
        named = zip(parameters_of(module), weights, strict=True)
        reached.update(id(parameter) for parameter, weight in named if weight.grad is not None)
        wanted = (tensor for tensor in inputs if tensor.requires_grad)
        return tuple(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in wanted)

    opaque.opaque_call = opaque_backward.opaque_call = call  # type: ignore[attr-defined]
    return opaque, opaque_backward


def trace_opaque(
    tracer: Tracer, call: OpaqueCall, handle: Tensor | None, weights: list[Tensor], given: Any
) -> Any:
    """Traces the call as one node each way. `given` is `(args, kwargs)`, with fake tensors."""
    tensors: list[Tensor] = []
    sizes: list[Any] = []

    def collect(arg: Any) -> None:
        if type(arg) in (list, tuple, dict):
            for member in arg.values() if type(arg) is dict else arg:
                collect(member)
        elif issubclass(type(arg), Tensor):
            tensors.append(arg)
            sizes.extend(size for size in arg.shape if hint_of(size) > 1)
        elif type(arg) in (int, torch.SymInt) and hint_of(arg) > 1:
            sizes.append(arg)

    collect(given)
    forward, backward = nodes_of(call)
    reached = tracer.scalar(REACHED)
    handles = [] if handle is None else [handle]

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *inputs: Tensor) -> Any:
            def results() -> list[Tensor]:
                pairs = zip(call.shapes(sizes), call.results, strict=True)
                kept = [inputs[0].numel() * call.kept if inputs else 1]
                fakes = [tracer.empty(shape, dtype) for shape, (dtype, _, _) in pairs]
                return [*fakes, tracer.empty(kept, torch.uint8)]

            def node(nodes: list[Any]) -> Any:
                return forward, (nodes[0] if handles else None, sizes, *nodes[len(handles) :])

            *outputs, context.saved = tracer.call(Call(results, node), [*handles, *inputs])
            context.kinds = [(tensor.shape, tensor.dtype) for tensor in inputs]
            context.set_materialize_grads(False)
            pairs = zip(outputs, call.results, strict=True)
            context.mark_non_differentiable(*(output for output, result in pairs if not result[2]))
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *gradients: Tensor | None) -> Any:
            def results() -> list[Tensor]:
                pairs = zip(context.kinds, call.differentiated, strict=True)
                return [tracer.empty(*kind) for kind, is_wanted in pairs if is_wanted]

            def node(nodes: list[Any]) -> Any:
                rest = iter(nodes[2:])
                incoming = (None if gradient is None else next(rest) for gradient in gradients)
                return backward, (*nodes[:2], *incoming)

            present = [gradient for gradient in gradients if gradient is not None]
            grads = iter(tracer.call(Call(results, node), [context.saved, reached, *present]))
            return tuple(next(grads) if is_wanted else None for is_wanted in call.differentiated)

    with listening(None):
        outputs = iter(Function.apply(*tensors, *weights))
    return tree_unflatten(
        [next(outputs) if leaf is Tensor else leaf for leaf in call.leaves], call.tree
    )


def differentiated(tensors: Sequence[Deferred]) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and trains(tensor) for tensor in tensors)
