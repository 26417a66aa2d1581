"""Makes `state_dict()` of a sharded model give whole tensors, as `save_pretrained` needs."""

import copy
from typing import Any

import torch
from torch import nn

from optimus_fx.errors import PlanError
from optimus_fx.runtime.weights.standins import StandIn, whole
from optimus_fx.torch_private import DisableTorchFunctionSubclass, state_dict_hooks

Tensor = torch.Tensor
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class Gathered(Tensor):
    """A weight's copy in host memory. It refuses a change, which eager would make to the model."""

    parameter: int  # the id of the one that it copies

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = func.__name__, args[0] if args else None
        target = first[0] if type(first) in (list, tuple) and first else first
        is_write = name in _WRITES or (name[-1] == "_" and name[-2] != "_")
        if is_write and type(target) is Gathered and name != "requires_grad_":
            raise PlanError(
                "A sharded model's state_dict() holds copies, so a change to one would not reach "
                "the model. Change the parameter, or clone() the copy and use load_state_dict."
            )
        with DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            is_alias = type(first) is Gathered and type(result) is Tensor
            is_alias = is_alias and result.untyped_storage() is first.untyped_storage()  # type: ignore[union-attr]
            return result.as_subclass(Gathered) if is_alias else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)


def watch_state_dicts(model: nn.Module) -> None:
    for module in model.modules():
        has_weights = next(module.parameters(recurse=False), None) is not None
        if has_weights and _gather not in state_dict_hooks(module):
            module.register_state_dict_post_hook(_gather)


def _gather(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Collective. With `keep_vars`, the parameters themselves stay."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        item = state.get(prefix + name)
        if isinstance(item, StandIn) and item is not parameter:
            earlier = (own for own in state.values() if type(own) is Gathered)
            own = next((own for own in earlier if own.parameter == id(parameter)), None)
            if own is None:  # tied weights share one copy, as `save_pretrained` expects
                own = whole(parameter).cpu().as_subclass(Gathered)
                own.parameter = id(parameter)
            state[prefix + name] = own
