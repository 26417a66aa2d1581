"""What a layer's Python code reads, so that a template is used only while all of it is the same.

While the code runs, `Reads` notes the names. A `Snapshot` follows those names from any layer.
Layers whose snapshots have one description compute alike, and so share a template.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import logging
import numbers
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from optimus_fx.capture.checks import MISSING, Checks, Uncheckable
from optimus_fx.capture.hugging_face import is_output_collector
from optimus_fx.capture.interception import Stub, patched
from optimus_fx.clock import collector_paused
from optimus_fx.torch_private import MODULE_MEMBERS

_VALUES = (type(None), str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device, range)
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_CONTAINERS = (list, tuple, collections.deque)
# Their code is the machinery of tracing, whose state is no input of the model.
_LIBRARIES = frozenset(
    {"torch", "sympy", "mpmath", "numpy", "optimus_fx", *sys.stdlib_module_names}
)
_MACHINERY = {"__dict__", "__class__", "_call_impl", "_wrapped_call_impl", "_compiled_call_impl"}


class UsesPythonRandom(Uncheckable):
    def __init__(self) -> None:
        super().__init__("it draws from `random` or `numpy.random`")


class Reads:
    def __init__(self) -> None:
        self.attributes: dict[type, set[str]] = collections.defaultdict(set)  # of modules
        self.code: dict[types.CodeType, dict[str, Any]] = {}  # that has run, with its globals
        self.names: set[str] = set()  # that the code mentions

    @contextlib.contextmanager
    def tracking(self, is_isolated: bool = False) -> Iterator[None]:
        """An outer `tracking` sees the same, unless this one `is_isolated`."""
        thread, outer = threading.get_ident(), sys.gettrace()
        read = object.__getattribute__
        read = read if is_isolated else vars(nn.Module).get("__getattribute__", read)

        def attribute(module: nn.Module, name: str) -> Any:
            if threading.get_ident() == thread:
                is_own = name == "__dict__" and _is_library(sys._getframe(1).f_globals, "torch.nn")
                self.attributes[type(module)].update(() if is_own else (name,))
            return read(module, name)

        def call(frame: types.FrameType, event: Any, argument: object) -> None:
            code = frame.f_code
            if code not in self.code and _is_model_code(frame.f_globals):
                self.code[code] = frame.f_globals
                self.names.update(code.co_names, (x for x in code.co_consts if type(x) is str))
            if hasattr(outer, "is_ours") and not is_isolated:
                outer(frame, event, argument)  # type: ignore[misc]

        call.is_ours = True  # type: ignore[attr-defined]
        # The collector's callbacks and finalizers would pass for the model's own code.
        with patched(nn.Module, "__getattribute__", attribute), collector_paused():
            sys.settrace(call)
            try:
                yield
            finally:
                sys.settrace(outer)


def _is_library(names: dict[str, Any], package: str) -> bool:
    return str(names.get("__name__")).startswith((package, "optimus_fx"))


def _is_model_code(names: dict[str, Any]) -> bool:
    name = str(names.get("__name__"))
    return name.partition(".")[0] not in _LIBRARIES or name.startswith("torch.nn.modules.")


def _current(variable: contextvars.ContextVar[Any], _: object, default: object) -> object:
    return variable.get(default)


def _item(items: Sequence[Any], index: int, _: object) -> object:
    return items[index]


def _exports(module: types.ModuleType, name: str) -> bool:
    """Not what a library has only imported, through which every other module could be reached."""
    member = vars(module).get(name, MISSING)
    if isinstance(member, types.ModuleType) and not _is_model_code(vars(module)):
        return member.__name__.startswith(module.__name__)
    return member is not MISSING


class Snapshot:
    """All that `reads` reaches from the `roots`. Its `tensors` are inputs, so they may change."""

    def __init__(self, roots: Sequence[Any], reads: Reads, path: str) -> None:
        self.roots = roots
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []  # of those
        self._reads, self._names = reads, sorted(reads.names)
        self._seen: dict[object, int] = {}
        self._alive: list[object] = []
        # The checks of its modules, of its code, and of each other object. Like layers have most
        # of them in common.
        self._modules, self._code = Checks(), Checks()
        self._objects: list[Checks] = []
        self._common = self._code  # where the next one goes
        described = [self._describe(root, path) for root in roots]
        for code, names in reads.code.items():
            for name in code.co_names:
                if name in names:
                    described.append(self._once(names, name, name))
                elif name in sys.modules:  # a function may import it
                    described.append(self._describe(sys.modules[name], name))
        self.description = described
        self._groups = [
            self._modules,
            *(own.shared() for own in (self._code, *self._objects) if own),
        ]
        del self._code, self._objects, self._common, self._seen

    def holds(self) -> bool:
        return all(map(Checks.hold, self._groups))

    def change(self) -> str:
        """The name of something that no longer holds."""
        changes = filter(None, map(Checks.change, self._groups))
        return next(changes, "a hook, or a container's length")

    def _follow(self, getter: Any, key: Any, label: str, checks: Checks | None = None) -> object:
        """`getter` takes the key and a default."""
        checks = self._common if checks is None else checks
        return self._describe(checks.add(getter, key, label), label)

    def _once(self, names: Any, name: str, label: str, owner: object = None) -> object:
        key = id(owner or names), name
        if key in self._seen:
            return None
        self._seen[key] = len(self._seen)
        getter = names.get if owner is None else _getter_of_class(owner)
        return self._follow(getter, name, label, self._code)

    def _describe(self, item: Any, label: str) -> object:
        if item is MISSING or isinstance(item, _VALUES):
            return type(item), repr(item)  # NaN equals itself as text
        if isinstance(item, tuple) and not hasattr(item, "__dict__"):
            return type(item), [self._describe(member, label) for member in item]
        if id(item) in self._seen:
            return self._seen[id(item)]
        self._seen[id(item)] = len(self._seen)
        self._alive.append(item)
        if isinstance(item, torch.Tensor):
            self.tensors.append(item)
            self.names.append(label)
            return "a tensor"
        return type(item), self._contents(item, label)

    def _contents(self, item: Any, label: str) -> object:
        if isinstance(item, nn.Module):
            return self._module(item, label)
        if isinstance(item, Stub):
            own = item.original or self._inherited(type(item.module), ["forward"], label)
            held = item.module, item.handle
            return self._describe(held, label), self._describe(own, label) if item.original else own
        if isinstance(item, types.FunctionType):
            return item.__code__, item.__code__ in self._reads.code and self._function(item, label)
        if isinstance(item, types.MethodType):
            return self._describe((item.__func__, item.__self__), label)
        if isinstance(item, functools.partial):
            return self._describe((item.func, item.args, item.keywords), label)
        if isinstance(item, staticmethod | classmethod):
            return self._describe(item.__func__, label)
        if isinstance(item, property):
            return self._describe(item.fget, label)
        if isinstance(item, types.ModuleType):
            names = [name for name in self._names if _exports(item, name)]
            return item, [self._once(vars(item), name, f"{label}.{name}") for name in names]
        if isinstance(item, type):
            return item, self._of_class(item, label)
        if isinstance(item, contextvars.ContextVar):
            if is_output_collector(item):
                return None
            return self._follow(functools.partial(_current, item), None, label)
        if isinstance(item, _GENERATORS) or isinstance(
            getattr(item, "__self__", None) if callable(item) else None, _GENERATORS
        ):
            raise UsesPythonRandom
        if item is os.environ:
            read = functools.partial(dict.get, vars(item)["_data"])
            return [self._follow(read, item.encodekey(x), x) for x in self._names if x.isupper()]
        if isinstance(item, np.ndarray):
            return item.shape, item.dtype, self._copy(item.tobytes, label)
        if isinstance(item, set | frozenset):
            return self._copy(functools.partial(frozenset, item), label)
        if self._common is not self._code:
            return self._object(item, label)
        self._objects.append(Checks())
        self._common = self._objects[-1]
        try:
            return self._object(item, label)
        finally:
            self._common = self._code

    def _copy(self, read: Callable[[], object], label: str) -> object:
        self._common.copies.append((read, read(), label))
        return self._common.copies[-1][1]

    def _object(self, item: Any, label: str) -> object:
        package = type(item).__module__.partition(".")[0]
        if isinstance(item, logging.Logger) or package in ("torch", "typing", "optimus_fx"):
            return _Identity(item)
        found: list[object] = []
        if isinstance(item, dict):
            found.append(self._items(item, label))
        elif isinstance(item, _CONTAINERS):
            self._common.add_length(item)
            found += [
                self._follow(functools.partial(_item, item), at, label) for at in range(len(item))
            ]
        if isinstance(getattr(item, "__dict__", None), dict):
            found.append(self._items(vars(item), label, by_name=True))
        slots = (name for kind in type(item).__mro__ for name in vars(kind).get("__slots__", ()))
        read = functools.partial(getattr, item)
        found += [self._follow(read, name, label) for name in slots if not name.startswith("__")]
        if not found and not isinstance(item, _CONTAINERS):
            return _Identity(item)
        return found, self._describe(type(item), label)

    def _items(self, items: dict[Any, Any], label: str, by_name: bool = False) -> list[object]:
        self._common.add_length(items)
        get = functools.partial(dict.get, items)
        return [
            (
                self._describe(key, label),
                self._follow(get, key, f"{label}.{key}" if by_name else f"{label}[{key!r}]"),
            )
            for key in list(dict.keys(items))
        ]

    def _function(self, function: types.FunctionType, label: str) -> object:
        def follow(owner: object, attribute: str, label: str) -> object:
            return self._follow(functools.partial(getattr, owner), attribute, label, self._code)

        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        defaults, attributes = ("__defaults__", "__kwdefaults__"), vars(function)
        return (
            [follow(cell, "cell_contents", name) for name, cell in cells],
            [follow(function, name, label) for name in defaults if getattr(function, name)],
            [self._once(attributes, name, label) for name in self._names if name in attributes],
        )

    def _of_class(self, kind: type, label: str) -> object:
        """Python calls special methods without naming them."""
        bases = [own for own in kind.__mro__ if _is_model_code({"__name__": own.__module__})]
        names = [
            name
            for own in bases
            for name, member in vars(own).items()
            if name in self._reads.names
            or getattr(getattr(member, "__func__", member), "__code__", None) in self._reads.code
        ]
        return self._inherited(kind, names, label)

    def _inherited(self, kind: type, names: Sequence[str], label: str) -> list[object]:
        """Up the whole chain, since `super()` reads past the first that has the name."""
        self._code.add_length(_getter_of_class(kind).__self__)  # type: ignore[attr-defined]
        return [
            self._once(vars(own), name, f"{own.__name__}.{name}", own)
            for name in names
            for own in kind.__mro__
            if own not in (nn.Module, object) and name in vars(own)
        ]

    def _module(self, module: nn.Module, label: str) -> object:
        own, kind, checks = vars(module), type(module), self._modules
        names = self._reads.attributes.get(kind, set())
        names = (names | own.keys() if "__dict__" in names else names) - _MACHINERY
        found = [self._follow(functools.partial(getattr, module), "__class__", label, checks)]
        for name in sorted(names):
            holders = (own[members] for members in MODULE_MEMBERS if name in own[members])
            holder = own if name in own else next(holders, own)
            if name in MODULE_MEMBERS:
                found.append(self._items(own[name], label, by_name=True))
            elif name.startswith(("_forward_", "_backward_")) and name in own:
                found.append(self._hooks(own[name]))
            else:
                found.append(self._follow(holder.get, name, f"{label}.{name}".lstrip("."), checks))
        return found, self._inherited(kind, sorted(names - own.keys()), label)

    def _hooks(self, hooks: dict[int, Any]) -> list[object]:
        """Without their keys, which number all the hooks of the process."""
        self._modules.add_length(hooks)
        return [self._follow(hooks.get, key, "a hook", self._modules) for key in hooks]


@functools.lru_cache(maxsize=1024)
def _getter_of_class(kind: type) -> Callable[[Any, Any], Any]:
    """Of the dict behind the class's read-only view, which is slow and new at each `vars`."""
    return gc.get_referents(vars(kind))[0].get


class _Identity:
    """Equal only for the same object, which it keeps alive so that no other takes its address."""

    def __init__(self, item: object) -> None:
        self.item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.item is self.item
