"""What the compiler needs to know of the module tree: its layers, and its Python state."""

import contextlib
import random
import sys
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from optimus_fx.errors import CaptureError
from optimus_fx.graphs import prefixes
from optimus_fx.torch_private import hook_handles

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_SCALARS = frozenset({bool, int, float, str, type(None)})
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

Attribute = tuple[str, str]  # a module's path, and a name in it


@dataclass(frozen=True)
class Outline:
    """Module paths. `layers` are where a pipeline may be cut; `lists` only hold other modules."""

    layers: frozenset[str]
    lists: frozenset[str]


def outline(model: nn.Module) -> Outline:
    """A layer has two or more matrices, and is an item of a container or one of like siblings."""
    matrices = Counter(
        path
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.dim() > 1
        for path in prefixes(name)
    )
    items, siblings, lists = [], [], []
    for parent_path, parent in model.named_modules():
        if isinstance(parent, nn.ModuleList | nn.ModuleDict):
            lists.append(parent_path)
        classes = Counter(type(child) for child in parent.children())
        for name, child in parent.named_children():
            path = f"{parent_path}.{name}".lstrip(".")
            if isinstance(parent, _CONTAINERS):
                items.append(path)
            elif classes[type(child)] > 1 and not isinstance(child, _CONTAINERS):
                siblings.append(path)

    def holders(paths: Collection[str]) -> set[str]:
        return {prefix for path in paths for prefix in prefixes(path)[:-1]}

    blocks = {path for path in items + siblings if matrices[path] > 1}
    blocks -= holders(blocks.intersection(items))
    # A plain stack of linear layers has no blocks; then each of its items is a layer.
    stacks = holders(blocks)
    blocks |= {
        path for path in items if matrices[path] == 1 and path.rpartition(".")[0] not in stacks
    }
    layers = {path for path in blocks if blocks.isdisjoint(prefixes(path)[:-1])}
    return Outline(frozenset(layers), frozenset(lists))


def python_state(model: nn.Module, ignored: Collection[Attribute] = ()) -> Hashable:
    """What a trace bakes in: each module's class, hooks and attributes, `training` among them."""
    described: dict[int, Hashable] = {}  # many modules share one config

    def describe(item: object) -> Hashable:
        if type(item) not in _SCALARS and id(item) not in described:
            described[id(item)] = _contents(item)
        return described.get(id(item), item)

    return tuple(
        (
            id(type(module)),
            hook_handles(module),
            tuple(
                (name, describe(item))
                for name, item in vars(module).items()
                if name not in _BOOKKEEPING and (path, name) not in ignored
            ),
        )
        for path, module in model.named_modules()
    )


def _contents(item: object) -> Hashable:
    """One level deep: the scalars in a list, a dict, or an object such as a config."""
    if torch.is_tensor(item) or callable(item):
        return id(item)
    members = item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", ())
    named = members.items() if isinstance(members, Mapping) else enumerate(members)
    return tuple((key, member) for key, member in named if type(member) in _SCALARS)


@dataclass
class Reassigned:
    """The former values of attributes that a forward pass set; None for a new one."""

    scalars: dict[Attribute, object] = field(default_factory=dict)
    others: dict[Attribute, object] = field(default_factory=dict)


@contextlib.contextmanager
def watching_attributes(model: nn.Module) -> Iterator[Reassigned]:
    """Only scalars keep their new value: anything else may hold a fake tensor."""
    before = {path: (module, dict(vars(module))) for path, module in model.named_modules()}
    former = Reassigned()
    try:
        yield former
    finally:
        for path, (module, saved) in before.items():
            for name, item in list(vars(module).items()):
                if name in saved and item is saved[name]:
                    continue
                if type(item) not in _SCALARS:
                    former.others[path, name] = saved.get(name)
                    del vars(module)[name]
                    vars(module).update({name: saved[name]} if name in saved else {})
                elif repr(item) != repr(saved.get(name)):
                    former.scalars[path, name] = saved.get(name)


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
