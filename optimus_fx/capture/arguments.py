"""Splits the arguments of a layer call into tensors, sizes and the structure around them."""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from optimus_fx.capture import masks
from optimus_fx.errors import CaptureError

Tensor = torch.Tensor
_CONSTANTS = (type(None), bool, str, float, bytes, enum.Enum, torch.dtype, torch.device)


class TensorKind(NamedTuple):
    """`shape` has None for each size that a template leaves open, which is any but 0 and 1."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]
    trains: bool
    is_activation: bool


class FieldIsRead(CaptureError):
    def __init__(self, field: str) -> None:
        super().__init__(f"it reads {field}, which it had ignored")
        self.field = field


class Unread:
    """Replaces a batch field that a layer only passes on, such as sample names. Any use raises."""

    def __init__(self, field: str) -> None:
        object.__setattr__(self, "field", field)

    def _raise(self, *_: object) -> Any:
        raise FieldIsRead(object.__getattribute__(self, "field"))

    def __getattribute__(self, name: str) -> Any:
        return Unread._raise(self)  # `isinstance` comes here too, for `__class__`


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
for _name in (
    *("bool", "len", "iter", "getitem", "contains", "call", "str", "repr", "format", "int"),
    *("float", "index", "hash", "eq", "ne", "lt", "le", "gt", "ge", "neg"),
    *(side + operation for operation in _ARITHMETIC for side in ("", "r")),
):
    setattr(Unread, f"__{_name}__", Unread._raise)


class Arguments:
    """A call's flattened arguments. Calls with equal `structure` may share a template."""

    def __init__(self, describe: Callable[["Arguments", Any], Any]) -> None:
        self.tensors: list[Any] = []
        self.originals: list[Tensor] = []  # the tensors before they got stand-ins
        self.sizes: list[int] = []  # in the order of `structure`
        self.starts: list[int] = []  # where each tensor's sizes begin
        self.objects: list[Any] = []
        self.describe = describe
        self.structure: Any = None

    def add(self, arg: Any) -> Any:
        kind = type(arg)
        if kind is int:
            if arg < 2:
                return "constant", arg, kind
            self.sizes.append(arg)
            return ("size",)
        if kind is tuple or kind is list:
            return kind, *map(self.add, arg)
        if kind is dict:
            return kind, tuple(arg), *map(self.add, arg.values())
        if kind is Unread:
            return "unread", object.__getattribute__(arg, "field")
        if isinstance(arg, Tensor):
            return self.describe(self, arg)
        if isinstance(arg, _CONSTANTS):
            return "constant", arg, kind
        self.objects.append(arg)
        return ("object",)

    def add_tensor(
        self, tensor: Any, like: Tensor, trains: bool, is_activation: bool
    ) -> TensorKind:
        self.tensors.append(tensor)
        self.starts.append(len(self.sizes))
        self.sizes += [size for size in like.shape if size > 1]
        shape = tuple([None if size > 1 else size for size in like.shape])
        return TensorKind(like.dtype, shape, trains, is_activation)


def rebuild(
    structure: Any,
    tensor: Callable[[TensorKind], Any],
    size: Callable[[], Any],
    objects: Iterator[Any],
    mask: Callable[[Tensor, Any, masks.Form], Tensor] = masks.whole_mask,
) -> Any:
    """Rebuilds the arguments from `structure`, asking the callbacks for each tensor and size."""

    def build(entry: Any) -> Any:
        if type(entry) is TensorKind:
            return tensor(entry)
        kind, *rest = entry
        if kind is tuple or kind is list:
            return kind(map(build, rest))
        if kind is dict:
            return dict(zip(rest[0], map(build, rest[1:]), strict=True))
        if kind == "mask":
            return mask(build(rest[1]), build(rest[2]), rest[0])
        if kind == "unread":
            return Unread(rest[0])
        return rest[0] if kind == "constant" else size() if kind == "size" else next(objects)

    return build(structure)


def without_constants(structure: Any) -> Any:
    """Blanks out the floats and strings in `structure`, since their values may never recur."""
    if type(structure) is tuple:
        return tuple(map(without_constants, structure))
    return None if isinstance(structure, float | str) else structure
