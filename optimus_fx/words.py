"""Phrases that messages and tables share."""

import difflib
from collections.abc import Iterable, Sequence


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the closest choice, or an empty string."""
    choices = list(choices)
    close = [choice for choice in choices if choice.endswith(f".{word}")]
    close = close or difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def spans_of(numbers: Sequence[int]) -> str:
    """`0-3,8-11`."""
    members = set(numbers)
    starts = [number for number in sorted(members) if number - 1 not in members]
    ends = [number for number in sorted(members) if number + 1 not in members]
    words = [f"{a}-{b}" if b > a else f"{a}" for a, b in zip(starts, ends, strict=True)]
    return shortened(words, ",")


def named_ranks(ranks: Sequence[int]) -> str:
    """`rank 2`, or `ranks 0-3`."""
    return f"rank{'s' * (len(ranks) > 1)} {spans_of(ranks)}"


def shortened(words: list[str], separator: str) -> str:
    return separator.join(words if len(words) <= 8 else [*words[:3], "...", *words[-2:]])


def in_bytes(size: float) -> str:
    unit, bits = ("GiB", 30) if size >= 2**30 else ("MiB", 20) if size >= 2**20 else ("KiB", 10)
    return f"{size / 2**bits:,.1f} {unit}"
