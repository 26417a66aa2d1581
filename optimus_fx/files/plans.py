"""A plan as a `[plan]` table, by itself or in a job file."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from optimus_fx.files.tables import FORMAT_VERSION, Table, folded, write_file

JOB_TABLES = ("cluster", "llm", "encoders", "batch", "plan")
MAX_RANKS = 1 << 20

_AXES = ("dp", "pp", "tp")
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    "float64": torch.float64,
}


class Degrees(dict[str, int]):
    """The arguments of a `Parallel`."""


def fields_in(table: Table, choices: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Those of a `Plan`. The value "auto" leaves one to the planner."""
    fields: dict[str, Any] = {}
    for key in table:
        if key in choices:
            fields[key] = table.name(key, choices[key])
        elif key in ("llm", "encoder", "chunks", "inductor") and table.is_auto(key):
            fields[key] = None
        else:
            fields[key] = _READERS[key](table, key)
    return fields


def _parallel(table: Table) -> Degrees:
    table.only(_AXES)
    axes = (axis for axis in table if not (axis == "dp" and table.is_auto(axis)))
    return Degrees({axis: table.count(axis, most=MAX_RANKS) for axis in axes})


def _encoder(table: Table, key: str) -> Degrees | dict[str, Degrees | None]:
    own = table.within(key, table.get(key))
    if not any(
        isinstance(item, dict) or own.is_auto(folded(name))
        for name, item in own.content.items()
        if folded(name) != "dp"
    ):
        return _parallel(own)
    return _by_path(own, "")


def _by_path(table: Table, prefix: str) -> dict[str, Degrees | None]:
    """Module paths keep their letter case. TOML reads one with no quotes as nested tables."""
    found: dict[str, Degrees | None] = {}
    for name, item in table.content.items():
        if str(item).lower() == "auto":
            found[prefix + name] = None
        elif any(isinstance(inner, dict) for inner in table.within(name, item).content.values()):
            found |= _by_path(table.within(name, item), f"{prefix}{name}.")
        else:
            found[prefix + name] = _parallel(table.within(name, item))
    return found


def _paths(table: Table, key: str) -> list[str]:
    paths = table.get(key)
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        table.refuse(key, f"must be a list of module paths in quotes, not {paths!r}")
    return paths


_READERS: dict[str, Any] = {
    "llm": lambda table, key: _parallel(table.within(key, table.get(key))),
    "encoder": _encoder,
    "encoder_modules": _paths,
    "microbatches": lambda table, key: table.count(key, most=1 << 20),
    "chunks": lambda table, key: table.count(key, most=1 << 12),
    **dict.fromkeys(("sequence_parallel", "inductor"), lambda table, key: table.flag(key, False)),
    "dtype": lambda table, key: _DTYPES[table.name(key, _DTYPES)],
    **dict.fromkeys(("memory_limit", "encoder_cache"), Table.size),
}


def write_plan(fields: Mapping[str, Any], path: Path) -> None:
    lines = [f"version = {FORMAT_VERSION}", "", "[plan]"]
    for key, value in fields.items():
        if key in ("memory_limit", "encoder_cache") and value:
            value = f"{value >> 30} GiB" if value % 2**30 == 0 else f"{value} B"
        if value is not None or key in ("llm", "encoder", "chunks"):
            lines.append(f"{key} = {_toml(value)}")
    write_file(path, "\n".join(lines))


def _toml(value: object) -> str:
    if dataclasses.is_dataclass(value):
        degrees = (f"{axis} = {size}" for axis, size in vars(value).items() if size)
        return f"{{ {', '.join(degrees)} }}"
    if isinstance(value, Mapping):
        items = (f"{_toml(name)} = {_toml(item)}" for name, item in value.items())
        return f"{{ {', '.join(items)} }}" if value else _toml(None)
    if isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    return json.dumps("auto" if value is None else value, ensure_ascii=False)
