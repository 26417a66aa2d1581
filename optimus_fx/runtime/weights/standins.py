"""Tensors that have their whole shape, but not their values, on this rank."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from optimus_fx.errors import CaptureError, PlanError
from optimus_fx.ir.graphs import aten
from optimus_fx.storage.chunks import InMemory, Stored
from optimus_fx.torch_private import (
    NO_TORCH_FUNCTION,
    as_parameter,
    become,
    before_setting_data,
    tree_map_only,
    without_storage,
    written_arguments,
)

Tensor = torch.Tensor
IS_COMPILED = "is_compiled_by_optimus"  # an attribute of a compiled model's parameters
IS_GATHERED = "is_gathered_by_optimus"  # and of those that are whole for a while
ALIASES = aten.detach.default, aten.alias.default


def whole(tensor: Tensor) -> Tensor:
    """Returns an ordinary tensor with all of `tensor`'s values. Collective if it is sharded."""
    return aten.alias_copy(tensor.detach()) if isinstance(tensor, StandIn) else tensor.detach()


def with_wholes(data: Any) -> Any:
    """Returns nested `data` with each stand-in replaced by a whole tensor in host memory."""
    return tree_map_only(StandIn, lambda tensor: whole(tensor).cpu(), data)


class StandIn(Tensor):
    """A base class that routes the methods that bypass PyTorch's dispatcher through it."""

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def like(cls, meta: Tensor, device: torch.device) -> Any:
        guard_assignments()
        with torch.inference_mode(False):  # autograd cannot make one of its views otherwise
            return without_storage(cls, meta, device, False)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if other is self:  # as `Module.to` does when there is nothing to move
            return
        if (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device):
            self._rebind(other)
        elif isinstance(self, nn.Parameter) and not hasattr(self, IS_COMPILED):  # it is a copy
            become(self, other.detach())
        else:
            raise CaptureError(
                f"{self!r} cannot become a {other.dtype} tensor of shape {tuple(other.shape)} on "
                f"{other.device}. Cast or resize the model before compile, which also moves it."
            )

    def _rebind(self, other: Tensor) -> None:
        self.detach().copy_(other)

    def tolist(self) -> Any:
        return whole(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = whole(self).numpy(force=force)
        values.flags.writeable = False  # a change would not reach the tensor
        return values

    def data_ptr(self) -> int:
        raise PlanError(
            f"{self!r} has no memory of its own to hand to a library. Take whole tensors from "
            "model.state_dict() on every rank, or use compiled.export(folder)."
        )

    untyped_storage = data_ptr  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = whole(self)
        is_parameter = isinstance(self, nn.Parameter)
        plain = nn.Parameter(plain, self.requires_grad) if is_parameter else plain
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return as_parameter(copy) if isinstance(self, nn.Parameter) else copy

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)


@functools.cache
def guard_assignments() -> None:
    """Guards `plain.data = sharded`, which would leave `plain` with no memory and crash later. A
    parameter, as of a moving average's model, takes the whole values. Other tensors refuse."""
    plain = inspect.getattr_static(Tensor, "data")

    def assign(parameter: Tensor, other: Tensor) -> None:
        plain.__set__(parameter, whole(other) if isinstance(other, StandIn) else other)

    def check(tensor: Tensor, other: Tensor) -> None:
        if isinstance(other, StandIn) and not isinstance(tensor, StandIn):
            raise PlanError(f"{other!r} cannot be another tensor's .data. Use tensor.copy_(...).")

    nn.Parameter.data = property(plain.__get__, assign)  # type: ignore[assignment]
    before_setting_data(check)


class Unread(StandIn):
    """A parameter that is still in its file. Each use reads it from there."""

    STATE = "label", "stored"  # the attributes that a parameter loses with this type
    label: str
    stored: Stored

    @staticmethod
    def of(label: str, stored: Stored, dtype: torch.dtype) -> "Unread":
        meta = torch.empty(stored.shape, dtype=dtype, device="meta")
        tensor = Unread.like(meta, torch.device("cpu"))
        tensor.label, tensor.stored = label, stored
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op in ALIASES:
            return Unread.of(first.label, first.stored, first.dtype)
        for arg in written_arguments(op, args, kwargs):
            if type(arg) is Unread:
                raise CaptureError(
                    f"{arg.label} cannot be changed before it is read from its file, which happens "
                    "at the first trace. Pass compile an `example`, and change it afterwards."
                )
        args, kwargs = tree_map_only(Unread, lambda t: t.stored.whole(t.dtype), (args, kwargs))
        result = op(*args, **kwargs)
        if not op.is_view:
            return result
        return tree_map_only(Tensor, lambda t: Unread.of(first.label, InMemory(t), t.dtype), result)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.label}, {self.dtype} of shape {tuple(self.shape)}, not yet read>"
