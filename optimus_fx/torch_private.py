"""Every private PyTorch name that optimus_fx uses, so that an upgrade breaks one file."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._pytree import (
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "keystr",
    "outside_tracing",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]


def newest_autograd_number() -> int:
    """The sequence number of the autograd node that was created last."""
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node whose backward is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call of `op` changes in place."""
    written = []
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            written += [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return written


def is_mutating(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with defaults filled in."""
    return {
        argument.name: args[position]
        if position < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(op._schema.arguments)
    }


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def hook_handles(module: torch.nn.Module) -> tuple[int, ...]:
    """Changes when a forward or backward hook is added or removed."""
    forward = (*module._forward_pre_hooks, *module._forward_hooks)
    return (*forward, *module._backward_pre_hooks, *module._backward_hooks)


def mark_impure(module: torch.nn.Module) -> None:
    """Keep FX's dead-code elimination from dropping calls of `module`."""
    module._is_impure = True  # type: ignore[assignment]
