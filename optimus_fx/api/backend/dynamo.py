"""The entry point. It takes each graph that Dynamo captures through AOTAutograd."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from cachetools import LRUCache
from torch.fx import GraphModule, Node

from optimus_fx.api.backend.joint import lower_joint
from optimus_fx.compiler.lowering import check_triton, tries_kernels, uses_inductor
from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import SourceKind, ancestors, result
from optimus_fx.passes.fuse import fuse
from optimus_fx.passes.lowering.choices import KernelChoices
from optimus_fx.plan import Plan
from optimus_fx.torch_private import DEPENDS_ON_VALUES, is_module_state, trace_with_autograd
from optimus_fx.words import suggest

logger = logging.getLogger("optimus_fx")

_OPTIONS = ("kernels", "inductor")
_MAX_SHAPES = 64
# An attribute of a graph's results, which carries the text's dataflow across a graph break.
_IS_TEXT = "optimus_is_text"


def optimus(
    module: GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles a graph. `options` may set a `Plan`'s `kernels` (Triton on a CPU) and `inductor`."""
    for name in options or {}:
        if name not in _OPTIONS:
            hint = suggest(name, _OPTIONS)
            raise PlanError(f"The optimus backend takes {_OPTIONS}, not {name!r}.{hint}")
    devices = [arg.device for arg in examples if torch.is_tensor(arg)]
    device = next((other for other in devices if other.type != "cpu"), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise PlanError(f"The optimus backend runs on CUDA or a CPU, not on {device.type}.")
    defaults: dict[str, Any] = {"kernels": "auto" if device.type == "cuda" else "triton"}
    plan = Plan(**defaults | dict(options or {}))
    check_triton(plan)
    return _LazyGraph(module, plan, device).run


@functools.cache
def _choices(device: torch.device) -> KernelChoices:
    return KernelChoices(device, alone=True)


class _LazyGraph:
    """Compiles a graph for each set of sizes that it meets, since the lowering needs them fixed."""

    def __init__(self, module: GraphModule, plan: Plan, device: torch.device) -> None:
        self._module, self._plan, self._device = module, plan, device
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._numbers = {index for index, node in enumerate(self._inputs) if _is_number(node)}
        self._compiled: LRUCache[object, Callable[..., Any]] = LRUCache(_MAX_SHAPES)

    def run(self, *args: Any) -> Any:
        storages: dict[int, int] = {}
        key = tuple(self._describe(index, arg, storages) for index, arg in enumerate(args))
        try:
            compiled = self._compiled[key]  # `get` would hash the long key once more
        except KeyError:
            compiled = self._compiled[key] = self._compile(args)
        try:
            return compiled(args)
        except DEPENDS_ON_VALUES:  # raised by tracing, so nothing has run
            logger.warning("A graph whose sizes depend on a tensor's values stays as ATen.")
            self._compiled[key] = lambda args: self._module(*args)
            return self._module(*args)

    def _describe(self, index: int, arg: Any, storages: dict[int, int]) -> object:
        if not torch.is_tensor(arg) or index in self._numbers:
            return arg.item() if index in self._numbers else arg
        if isinstance(arg, torch.nn.Parameter):
            return arg.shape
        sharer = storages.setdefault(arg.untyped_storage().data_ptr(), index)
        layout = arg.shape, arg.stride(), arg.storage_offset()
        return *layout, sharer, getattr(arg, _IS_TEXT, None)

    def _compile(self, args: Sequence[Any]) -> Callable[..., Any]:
        traced = [i for i, a in enumerate(args) if torch.is_tensor(a) and i not in self._numbers]
        fixed = [None if index in traced else arg for index, arg in enumerate(args)]
        for index in self._numbers:
            fixed[index] = SimpleNamespace(item=args[index].item().__pos__)
        kinds = [_kind(self._inputs[index], args[index]) for index in traced]
        text = {place for place, i in enumerate(traced) if getattr(args[i], _IS_TEXT, False)}
        choices = _choices(self._device) if tries_kernels(self._plan, self._device) else None

        def function(*tensors: torch.Tensor) -> Any:
            given = dict(zip(traced, tensors, strict=True))
            return self._module(*(given.get(index, arg) for index, arg in enumerate(fixed)))

        def rewrite(joint: GraphModule, forward_results: int) -> None:
            if self._plan.kernels == "triton" or choices:
                text.update(lower_joint(joint, forward_results, kinds, text, self._device, choices))

        @functools.cache
        def are_text() -> list[bool]:
            read = {self._inputs[traced[place]] for place in text}
            return [
                isinstance(node, Node) and not read.isdisjoint(ancestors([node]))
                for node in result(self._module.graph)
            ]

        finish = fuse if uses_inductor(self._plan, self._device) else lambda module: module
        compiled = trace_with_autograd(function, rewrite, finish)

        def run(args: Sequence[Any]) -> Any:
            results = compiled(*(args[index] for index in traced))
            for output, is_text in zip(results, are_text(), strict=True):
                if torch.is_tensor(output):
                    setattr(output, _IS_TEXT, is_text)
            return results

        return run


def _is_number(node: Node) -> bool:
    """Whether an input is a varying float, which Dynamo passes as a tensor and reads at once."""
    return bool(node.users) and all(user.target == "item" for user in node.users)


def _kind(node: Node, tensor: torch.Tensor) -> SourceKind:
    """Classifies an input. Integers that an earlier graph made without text count as a buffer."""
    if isinstance(tensor, torch.nn.Parameter):
        return "parameter"
    is_derived = hasattr(tensor, _IS_TEXT) and not tensor.is_floating_point()
    return "buffer" if is_module_state(node) or is_derived else "batch"
