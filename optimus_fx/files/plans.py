"""A plan as a `[plan]` table, by itself or in a job file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tomli_w
import torch
from pydantic import BeforeValidator, PlainValidator, TypeAdapter

from optimus_fx.files.tables import FORMAT_VERSION, File, Table, write_file
from optimus_fx.files.values import Flag, Size, choice, count, folded, is_auto, number, one_of

MAX_RANKS = 1 << 20
HOST = "host"
CHOICES = {
    "schedule": ("auto", "1f1b", "interleaved", "zero-bubble"),
    "fill": ("none", "coarse", "fine", "full"),
    "kernels": ("auto", "aten", "triton"),
    "recompute": ("none", "selective", "full", "auto"),
}
_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    "float64": torch.float64,
}
_OR_AUTO = BeforeValidator(lambda value: None if is_auto(value) else value)
_Degree = Annotated[int, count(MAX_RANKS)]


def _sharers(value: object) -> bool | int | str:
    words: dict[str, bool | str] = {"true": True, "false": False, HOST: HOST}
    if (word := folded(str(value))) in words:
        return words[word]
    if (replicas := number(value, {})) is None or replicas < 2 or replicas != int(replicas):
        raise ValueError(
            f'must be true, false, "{HOST}" or a number of replicas, 2 or more, not {value!r}'
        )
    return int(replicas)


class Degrees(Table):
    """The arguments of a `Parallel`."""

    dp: Annotated[_Degree | None, _OR_AUTO] = None
    pp: _Degree = 1
    tp: _Degree = 1
    ep: _Degree = 1
    cp: _Degree = 1
    fsdp: Annotated[Any, PlainValidator(_sharers)] = False


_BY_PATH = TypeAdapter(dict[str, Annotated[Degrees | None, _OR_AUTO]])


def _encoder(content: Any) -> Degrees | dict[str, Degrees | None] | None:
    """Reads one set of degrees for all encoders, or a set for each module path."""
    has_paths = isinstance(content, dict) and any(
        isinstance(value, dict) or (is_auto(value) and folded(key) != "dp")
        for key, value in content.items()
    )
    if has_paths:
        return _BY_PATH.validate_python(_by_path(content, ""))
    return None if is_auto(content) else Degrees.model_validate(content)


def _by_path(content: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Module paths keep their letter case. TOML reads a path with no quotes as nested tables."""
    flat: dict[str, Any] = {}
    for name, value in content.items():
        is_nested = isinstance(value, dict) and any(isinstance(x, dict) for x in value.values())
        flat |= _by_path(value, f"{prefix}{name}.") if is_nested else {prefix + name: value}
    return flat


def _paths(paths: object) -> list[str]:
    if not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ValueError(f"must be a list of module paths in quotes, not {paths!r}")
    return paths


class PlanTable(Table):
    """Only the keys that are given reach the `Plan`, which has the defaults."""

    llm: Annotated[Degrees | None, _OR_AUTO] = None
    encoder: Annotated[Any, PlainValidator(_encoder)] = None
    encoder_modules: Annotated[Any, PlainValidator(_paths)] = None
    microbatches: Annotated[int | None, count(1 << 20)] = None
    microbatch_size: Annotated[int | None, count()] = None
    schedule: Annotated[str | None, one_of(CHOICES["schedule"])] = None
    chunks: Annotated[Annotated[int, count(1 << 12)] | None, _OR_AUTO] = None
    fill: Annotated[str | None, one_of(CHOICES["fill"])] = None
    kernels: Annotated[str | None, one_of(CHOICES["kernels"])] = None
    inductor: Annotated[Flag | None, _OR_AUTO] = None
    sequence_parallel: Flag | None = None
    recompute: Annotated[str | None, one_of(CHOICES["recompute"])] = None
    dtype: Annotated[Any, PlainValidator(lambda value: _DTYPES[choice(value, _DTYPES)])] = None
    memory_limit: Size | None = None
    encoder_cache: Size | None = None


class PlanFile(File):
    """A job file is one too, whose other tables are not looked at."""

    cluster: Any = None
    llm: Any = None
    encoders: Any = None
    batch: Any = None
    plan: PlanTable


def write_plan(fields: Mapping[str, Any], path: Path) -> None:
    table = {}
    for key, value in fields.items():
        if key in ("memory_limit", "encoder_cache") and value:
            value = f"{value >> 30} GiB" if value % 2**30 == 0 else f"{value} B"
        if value is not None or key in ("llm", "encoder", "chunks"):
            table[key] = _plain(value)
    write_file(path, tomli_w.dumps({"version": FORMAT_VERSION, "plan": table}))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        unused = ("ep", 1), ("cp", 1)
        return {axis: n for axis, n in vars(value).items() if n and (axis, n) not in unused}
    if isinstance(value, Mapping):
        return {path: _plain(parallel) for path, parallel in value.items()} or "auto"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return "auto" if value is None else value
