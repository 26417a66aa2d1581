"""Reads a TOML file into tables whose values are checked as they are taken."""

import codecs
import math
import re
import tomllib
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from optimus_fx.errors import OptimusError, PlanError
from optimus_fx.words import suggest

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20

Units = Mapping[str, float]

# Memory is sold in powers of two, so 80GB and 80 GiB are the same. Rates are in powers of ten.
BYTES = {"b": 1.0} | {
    f"{prefix}{ending}": 1024.0**power
    for power, prefix in enumerate("kmgt", start=1)
    for ending in ("", "b", "ib")
}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
BYTE_RATES = {
    f"{prefix}{unit}": scale * size
    for prefix, scale in _PREFIXES.items()
    for unit, size in (("b/s", 1.0), ("bit/s", 1 / 8), ("bps", 1 / 8))
}
FLOP_RATES = {f"{p}{unit}": s for p, s in _PREFIXES.items() for unit in ("flop/s", "flops")}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
FRACTIONS = {"%": 0.01}

_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*(?:[eE][+-]?\d+)?)\s*([^\d\s]*)\s*")
# TOML wants `80GB` in quotes, and `True` in lower case.
_BARE_VALUE = re.compile(
    r"^(\s*[\w-]+\s*=\s*)(\d[\d.]*[ ]?(?![eE][+-]?\d|[xob][\da-fA-F])[A-Za-zµ%][A-Za-z/]*"
    r"|True|TRUE|False|FALSE)(?=\s*(#|$))",
    re.MULTILINE,
)


def folded(name: str) -> str:
    """Names are the same in any letter case, and with hyphens, underscores or spaces."""
    return re.sub(r"[-_ ]", "_", name.strip().lower())


def read_file(path: Path, error: type[OptimusError], keys: Collection[str]) -> "Table":
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise error(f"{path} is larger than the limit, {MAX_FILE_BYTES:,} bytes.")
    try:
        content = tomllib.loads(_BARE_VALUE.sub(r'\1"\2"', _decoded(data)))
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid TOML: {cause}.") from None
    table = Table(content, path, "", error)
    if (version := table.count("version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise error(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade optimus_fx."
        )
    return table.only(("version", *keys))


def _decoded(data: bytes) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")


class Table:
    """A getter's `default` stands for a missing key. With none, the key is required."""

    def __init__(
        self, content: Mapping[str, Any], path: Path, place: str, error: type[OptimusError]
    ) -> None:
        self.path, self.content, self._place, self._error = path, content, place, error
        self._values = {folded(key): value for key, value in content.items()}

    def only(self, keys: Collection[str]) -> "Table":
        if len(self._values) < len(self.content):
            names = list(map(folded, self.content))
            self.refuse(max(names, key=names.count), "is given twice")
        for key in self._values:
            if key not in keys:
                hint = suggest(key, keys) or f" The keys are {', '.join(keys)}."
                raise self._error(f"{self.path}: {self._place}{key} is not a known key.{hint}")
        return self

    def refuse(self, key: str, complaint: str) -> NoReturn:
        ending = "" if complaint.endswith((".", "?")) else "."
        raise self._error(f"{self.path}: {self._place}{key} {complaint}{ending}")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        if key not in self._values and default is None:
            self.refuse(key, "is missing")
        return self._values.get(key, default)

    def is_auto(self, key: str) -> bool:
        return str(self._values.get(key)).lower() == "auto"

    def within(self, key: str, content: Any) -> "Table":
        if not isinstance(content, dict):
            self.refuse(key, f"must be a table, not {content!r}")
        return Table(content, self.path, f"{self._place}{key}.", self._error)

    def table(self, key: str, keys: Collection[str], default: Any = None) -> "Table":
        return self.within(key, self.get(key, default)).only(keys)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str) or not value.strip():
            self.refuse(key, f"must be text in quotes, not {value!r}")
        return value.strip()

    def name(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value, known = self.text(key, default), {folded(choice): choice for choice in choices}
        if folded(value) not in known:
            hint = suggest(value.lower(), choices)
            self.refuse(key, f"must be one of {', '.join(choices)}, not {value!r}.{hint}")
        return known[folded(value)]

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if str(value).lower() not in ("true", "false"):
            self.refuse(key, f"must be true or false, not {value!r}")
        return str(value).lower() == "true"

    def count(self, key: str, default: int | None = None, most: int = 2**62) -> int:
        value = self.get(key, default)
        number = _number(value, {})
        if number is None or number < 1 or number != int(number):
            self.refuse(key, f"must be a whole number, 1 or more, not {value!r}")
        if number > most:
            self.refuse(key, f"is {value}, and the limit is {most:,}")
        return int(number)

    def quantity(self, key: str, units: Units, least: float, most: float, example: str) -> float:
        """A number in the base unit, or text with a unit."""
        value = self.get(key)
        if isinstance(value, str) and units is BYTE_RATES:
            value = re.sub(r"(?<=[KMGT])b/s", "bit/s", value).replace("Bps", "B/s")
        number = _number(value, units)
        if number is None or not least <= number <= most:
            self.refuse(
                key, f'must be such as "{example}", from {least:g} to {most:g}, not {value!r}'
            )
        return number

    def size(self, key: str) -> int:
        """A small number with no unit is likelier to mean gigabytes than bytes, so is refused."""
        has_unit = _number(self.get(key), {}) is None
        return round(self.quantity(key, BYTES, 1 if has_unit else 2**20, 2**50, "80 GiB"))


def _number(value: object, units: Units) -> float | None:
    if isinstance(value, str) and (found := _QUANTITY.fullmatch(value)):
        scale = {"": 1.0, **units}.get(found[2].lower())
        value = None if scale is None else float(found[1].replace("_", "")) * scale
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) or math.isfinite(value) else None


def write_file(path: Path, text: str) -> None:
    """A write that fails leaves the previous file whole. Several ranks may write at once."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(path)
    except OSError as cause:
        partial.unlink(missing_ok=True)
        raise PlanError(f"{path} cannot be written: {cause.strerror}.") from None
