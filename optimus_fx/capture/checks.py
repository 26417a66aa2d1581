"""Quick checks that some Python values are still the very same objects."""

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

from optimus_fx.errors import CaptureError

MISSING = object()
_MAX_VALUES = 20_000


class Uncheckable(CaptureError):
    """What the code reads is too large to check, or changes whenever it is read."""


class Checks:
    """Remembered values to compare with. Every layer call does so, so the loops run in C."""

    def __init__(self) -> None:
        self.copies: list[tuple[Callable[[], object], object, str]] = []
        self._getters: list[Callable[[Any, Any], Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._labels: list[str] = []
        self._sized: list[Any] = []
        self._lengths: list[int] = []

    def add(self, getter: Callable[[Any, Any], Any], key: Any, label: str) -> Any:
        if len(self._values) > _MAX_VALUES:
            raise Uncheckable(f"it reads {label}, which holds too much to check")
        self._getters.append(getter)
        self._keys.append(key)
        self._values.append(getter(key, MISSING))
        self._labels.append(label)
        return self._values[-1]

    def add_length(self, container: Any) -> None:
        if not any(container is known for known in self._sized):
            self._sized.append(container)
            self._lengths.append(len(container))

    def __bool__(self) -> bool:
        return bool(self._values or self._sized or self.copies)

    def hold(self) -> bool:
        """Whether each value is still the same object, and each length and copy is equal."""
        if list(map(len, self._sized)) != self._lengths:
            return False
        now = map(operator.call, self._getters, self._keys, itertools.repeat(MISSING))
        if not all(map(operator.is_, now, self._values)):
            return False
        return not self.copies or all(read() == copy for read, copy, _ in self.copies)

    def change(self) -> str:
        entries = zip(self._labels, self._getters, self._keys, self._values, strict=True)
        for label, getter, key, before in entries:
            with contextlib.suppress(IndexError):
                if getter(key, MISSING) is not before:
                    return label
        return next((label for read, copy, label in self.copies if read() != copy), "")

    def shared(self) -> "Checks":
        """Returns another layer's equal checks if there are any, as those are in the CPU cache."""
        holders = (*self._getters, *(read for read, _, _ in self.copies))
        key = (
            tuple(map(id, (*map(_holder, holders), *self._values, *self._sized))),
            (*self._keys, *self._lengths, *(copy for _, copy, _ in self.copies)),
        )
        return _SHARED.setdefault(key, self)


def _holder(getter: Any) -> object:
    if isinstance(getter, functools.partial):
        return getter.args[0]
    return getattr(getter, "__self__", getter)


_SHARED: weakref.WeakValueDictionary[object, Checks] = weakref.WeakValueDictionary()
