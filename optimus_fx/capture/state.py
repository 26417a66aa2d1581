"""What a forward pass changes of the model's Python state."""

import bisect
import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from optimus_fx.ir.graphs import is_within
from optimus_fx.torch_private import MODULE_MEMBERS

_BOOKKEEPING = frozenset(vars(nn.Module())) - {MODULE_MEMBERS[1]}


class SavedAttributes:
    """A shallow copy of modules' attributes, their buffers, and their lists' and dicts' items."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._dicts: list[tuple[str, dict[Any, Any]]] = []
        self._lists: list[tuple[str, list[Any]]] = []
        for path, module in modules.items():
            attrs = vars(module)
            self._dicts.append((path, attrs))
            for name in attrs.keys() - _BOOKKEEPING:
                if isinstance(attrs[name], dict | list):
                    holders: Any = self._dicts if isinstance(attrs[name], dict) else self._lists
                    holders.append(
                        (path if name in MODULE_MEMBERS else f"{path}.{name}", attrs[name])
                    )
        self._holders = [holder for _, holder in (*self._dicts, *self._lists)]
        self._views: list[Any] = [held.values() for _, held in self._dicts]
        self._views += [held for _, held in self._lists]
        self._lengths = list(map(len, self._holders))
        self._values = list(itertools.chain.from_iterable(self._views))
        self._keys = [tuple(held) for _, held in self._dicts]

    def _saved(self) -> Iterator[tuple[str, Any, Any]]:
        """Yields the path, the container and the old contents of each one that has changed."""
        values, ends = self._values, list(itertools.accumulate(self._lengths))
        suspects: Iterable[int] = range(len(ends))
        if list(map(len, self._holders)) == self._lengths:
            differs = map(operator.is_not, itertools.chain.from_iterable(self._views), values)
            places = itertools.compress(itertools.count(), differs)
            suspects = dict.fromkeys(bisect.bisect(ends, place) for place in places)
        for index in suspects:
            view, end = self._views[index], ends[index]
            before = values[end - self._lengths[index] : end]
            if len(view) != len(before) or not all(map(operator.is_, view, before)):
                if index < len(self._dicts):
                    yield *self._dicts[index], dict(zip(self._keys[index], before, strict=True))
                else:
                    yield *self._lists[index - len(self._dicts)], before

    def changes(self) -> dict[str, Any]:
        """Maps the path of each changed attribute to its new value, or to None if it is gone."""
        changed: dict[str, Any] = {}
        for path, holder, before in self._saved():
            if isinstance(holder, list):
                changed[path.lstrip(".")] = holder
                continue
            changed |= {f"{path}.{name}".lstrip("."): None for name in before if name not in holder}
            for name, value in holder.items():
                if name not in before and _is_setup_note(name, value):
                    continue
                old = before.get(name, changed)
                if old is not value and not (
                    type(value) in (int, float, str) and repr(old) == repr(value)
                ):
                    changed[f"{path}.{name}".lstrip(".")] = value
        return changed

    def restore(self, keeping: Collection[str] = ()) -> bool:
        """Undoes all changes but libraries' setup notes and those in the modules of `keeping`.
        Returns whether everything was restored."""
        is_exact = not keeping
        for path, holder, before in list(self._saved()):
            if any(is_within(path, kept) for kept in keeping):
                continue
            if isinstance(holder, list):
                holder[:] = before
                continue
            notes = {k: v for k, v in holder.items() if k not in before and _is_setup_note(k, v)}
            holder.clear()
            holder.update(before | notes)
            is_exact &= not notes
        return is_exact


def _is_setup_note(name: object, value: object) -> bool:
    """Whether a new attribute is a library's note that it has set itself up, as by adding hooks."""
    return str(name).startswith("_") and value is True


@contextlib.contextmanager
def swapping(tables: list[dict[str, Any]], swap: Callable[[Any], Any]) -> Iterator[None]:
    """Temporarily replaces each tensor in modules' `_parameters` or `_buffers` dicts."""
    before = list(map(dict, tables))
    try:
        for table in tables:
            table.update({name: swap(old) for name, old in table.items() if old is not None})
        yield
    finally:
        for table, saved in zip(tables, before, strict=True):
            table.update(saved)
