"""Makes `state_dict()` of a sharded model give whole tensors, as `save_pretrained` needs."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from optimus_fx.errors import PlanError
from optimus_fx.runtime.weights.sharded import version_of_sharded
from optimus_fx.runtime.weights.standins import StandIn, whole
from optimus_fx.torch_private import (
    DisableTorchFunctionSubclass,
    state_dict_hooks,
    tree_leaves,
    version_of,
)

Tensor = torch.Tensor


@dataclass
class _Origin:
    """A sharded `tensor`, and all its `values` as of its `version`."""

    tensor: Any
    values: Tensor
    version: int | None

    def write_back(self) -> None:
        if self.version != version_of_sharded(self.tensor):
            raise PlanError(
                "A sharded model's state_dict() holds copies, and this one is older than the "
                "last change. Call state_dict() again before you change it."
            )
        self.tensor.detach().copy_(self.values)
        self.version = version_of_sharded(self.tensor)


class Gathered(Tensor):
    """A sharded tensor's copy in host memory. As in eager, changing it changes the original."""

    origin: _Origin

    @staticmethod
    def of(tensor: Tensor) -> "Gathered":
        """Collective. Gathers `tensor` into host memory."""
        with torch.inference_mode(False):  # so that it counts its changes
            values = whole(tensor).cpu()
            return Gathered._alias(values, _Origin(tensor, values, version_of_sharded(tensor)))

    @staticmethod
    def _alias(values: Tensor, origin: _Origin) -> "Gathered":
        tensor = values.as_subclass(Gathered)
        tensor.origin = origin
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is Gathered]
        with DisableTorchFunctionSubclass():
            before = list(map(version_of, given))
            result = func(*args, **(kwargs or {}))
            for tensor, version in zip(given, before, strict=True):
                if version_of(tensor) != version:
                    tensor.origin.write_back()
            first = given[0] if given else None
            if first is None or type(result) is not Tensor or result.layout is not torch.strided:
                return result
            is_alias = result.untyped_storage() is first.untyped_storage()
            return Gathered._alias(result, first.origin) if is_alias else result

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """An alias that, unlike the usual `.data`, counts its changes."""
        return self.detach()

    def cpu(self, *_: Any, **__: Any) -> Tensor:
        """Copies if the original is on a GPU, as eager does."""
        return self if self.origin.tensor.is_cpu else self.clone()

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
    """Collective. Swaps a module's stand-ins in `state` for copies, except under `keep_vars`."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        if isinstance(entry, StandIn) and entry is not parameter:
            earlier = (other for other in state.values() if type(other) is Gathered)
            tied = next((other for other in earlier if other.origin.tensor is parameter), None)
            # Tied weights share one copy, as `save_pretrained` expects.
            state[prefix + name] = Gathered.of(parameter) if tied is None else tied
