"""A model's Python state: what a trace bakes in, and what a forward pass changes."""

import contextlib
import copy
import dataclasses
import enum
import numbers
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from optimus_fx.errors import CaptureError
from optimus_fx.torch_private import hook_handles

_VALUES = (type(None), str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device)
_COMMONEST = frozenset((type(None), bool, int, str))  # quicker to tell than a `Number`
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_DEPTH = 3
_MAX_MEMBERS = 1000  # a larger container, such as a vocabulary, is known by identity and length


@dataclasses.dataclass(frozen=True)
class _Identity:
    address: int
    item: object = dataclasses.field(compare=False)  # kept alive, so the address is not reused


def python_state(model: nn.Module) -> dict[str, object]:
    """A description of each attribute, by its path. It is equal while the attribute is.

    A module's own class and hooks are under its path and a colon.
    """
    described: dict[int, object] = {}  # many modules share one config

    def describe(item: Any, depth: int) -> object:
        if type(item) in _COMMONEST:
            return item if type(item) is bool else repr(item)
        if isinstance(item, _VALUES):
            return repr(item)  # NaN equals itself as text
        if torch.is_tensor(item) or callable(item) or depth == _DEPTH:
            return _Identity(id(item), item)
        if hasattr(item, "tobytes"):  # an array
            return hash(item.tobytes())
        if id(item) not in described:
            members = _members(item)
            described[id(item)] = (
                [(key, describe(member, depth + 1)) for key, member in members.items()]
                if len(members) <= _MAX_MEMBERS
                else (id(item), len(members))
            )
        return described[id(item)]

    state: dict[str, object] = {}
    for path, module in model.named_modules():
        state[f"{path}:"] = type(module), hook_handles(module)
        for name, item in _attributes(module).items():
            state[f"{path}.{name}".lstrip(".")] = describe(item, 0)
    return state


def changed_attributes(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    changed = (key for key in after if before.get(key) != after[key] and not key.endswith(":"))
    return {key for key in changed if key in before or not _is_setup_note(key, after[key])}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: item for name, item in vars(module).items() if name not in _BOOKKEEPING}


def _members(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, Mapping):
        return item
    if isinstance(item, list | tuple | set | frozenset):
        return dict(enumerate(item))
    if dataclasses.is_dataclass(item) and not hasattr(item, "__dict__"):
        return {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
    return getattr(item, "__dict__", {})


def _is_setup_note(path: str, item: object) -> bool:
    """Whether a new attribute is a library's note that it has set itself up, as by adding hooks."""
    return path.rpartition(".")[2].startswith("_") and item is True


@contextlib.contextmanager
def restoring_attributes(model: nn.Module) -> Iterator[None]:
    """Undo what tracing does to attributes, and to lists and dicts: they may hold fake tensors."""
    before = {module: _attributes(module) for module in model.modules()}
    items = (item for own in before.values() for item in own.values())
    contents: Any = [(item, copy.copy(item)) for item in items if isinstance(item, list | dict)]
    try:
        yield
    finally:
        for module, saved in before.items():
            for name, item in _attributes(module).items():
                if name not in saved and not _is_setup_note(name, item):
                    del vars(module)[name]
            vars(module).update(saved)
        for container, saved in contents:
            if _addresses(container) != _addresses(saved):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(saved)


def _addresses(container: list[Any] | dict[Any, Any]) -> list[tuple[object, int]]:
    return [(key, id(member)) for key, member in _members(container).items()]


@contextlib.contextmanager
def refusing_python_randomness() -> Iterator[None]:
    def draw_state() -> object:
        numpy = sys.modules.get("numpy")
        return random.getstate(), numpy and numpy.random.get_state()[1:3]

    before = repr(draw_state())
    yield
    if repr(draw_state()) != before:
        raise CaptureError(
            "The model's forward draws from `random` or `numpy.random`, and a graph would repeat "
            "that one draw for ever. Use torch's random functions, or draw in the collator."
        )
