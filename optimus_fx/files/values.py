"""Reads the values of plan and job files as people type them. Each reader's error completes a
sentence that begins with the key."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import PlainValidator

from optimus_fx.words import suggest

Units = Mapping[str, float]
# Memory is sold in powers of two, so 80GB and 80 GiB are the same. Rates are in powers of ten.
_BYTES = {"b": 1.0} | {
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


def folded(name: str) -> str:
    """Names are the same in any letter case, and with hyphens, underscores or spaces."""
    return re.sub(r"[-_ ]", "_", name.strip().lower())


def number(value: object, units: Units) -> float | None:
    """Reads a number in the base unit, or text with one of the `units`."""
    if isinstance(value, str) and (match := _QUANTITY.fullmatch(value)):
        scale = {"": 1.0, **units}.get(match[2].lower())
        value = None if scale is None else float(match[1].replace("_", "")) * scale
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if isinstance(value, int) or math.isfinite(value) else None


def is_auto(value: object) -> bool:
    return str(value).lower() == "auto"


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"must be text in quotes, not {value!r}")
    return value.strip()


def choice(value: object, choices: Collection[str]) -> str:
    given, known = text(value), {folded(name): name for name in choices}
    if folded(given) not in known:
        hint = suggest(given.lower(), choices)
        raise ValueError(f"must be one of {', '.join(choices)}, not {given!r}.{hint}")
    return known[folded(given)]


def one_of(choices: Collection[str]) -> PlainValidator:
    return PlainValidator(lambda value: choice(value, choices))


def count(most: int = 2**62) -> PlainValidator:
    def read(value: object) -> int:
        if (whole := number(value, {})) is None or whole < 1 or whole != int(whole):
            raise ValueError(f"must be a whole number, 1 or more, not {value!r}")
        if whole > most:
            raise ValueError(f"is {value}, and the limit is {most:,}")
        return int(whole)

    return PlainValidator(read)


def _quantity(value: Any, units: Units, least: float, most: float, example: str) -> float:
    if isinstance(value, str) and units is BYTE_RATES:
        value = re.sub(r"(?<=[KMGT])b/s", "bit/s", value).replace("Bps", "B/s")
    if (amount := number(value, units)) is None or not least <= amount <= most:
        raise ValueError(f'must be such as "{example}", from {least:g} to {most:g}, not {value!r}')
    return amount


def quantity(units: Units, least: float, most: float, example: str) -> PlainValidator:
    return PlainValidator(lambda value: _quantity(value, units, least, most, example))


def size_in_bytes(value: object) -> int:
    """A small number with no unit is likelier to mean gigabytes than bytes, so it is refused."""
    least = 1 if number(value, {}) is None else 2**20
    return round(_quantity(value, _BYTES, least, 2**50, "80 GiB"))


def _flag(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"must be true or false, not {value!r}")
    return str(value).lower() == "true"


Text = Annotated[str, PlainValidator(text)]
Flag = Annotated[bool, PlainValidator(_flag)]
Size = Annotated[int, PlainValidator(size_in_bytes)]
