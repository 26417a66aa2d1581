"""What optimus_fx refuses. In a distributed run, every rank raises the same error."""

import difflib
from collections.abc import Iterable, Sequence


class OptimusError(Exception):
    """Base of every refusal."""


class PlanError(OptimusError, ValueError):
    """The plan is malformed, or does not fit the ranks, the model or the optimizer."""


class CaptureError(OptimusError, RuntimeError):
    """The model cannot be traced into a graph that computes what it does."""


class BatchError(OptimusError, ValueError):
    """The batch is malformed, cannot be split, or differs within a replica."""


class CheckpointError(OptimusError, RuntimeError):
    """A checkpoint cannot be written, or does not belong to this model."""


class RankError(OptimusError, RuntimeError):
    """Another rank has failed, is in another call, or does not answer."""


class JobError(OptimusError, ValueError):
    """A job file is malformed, or past the limits on size."""


class ScheduleError(OptimusError, RuntimeError):
    """The verifier rejected a program. This is a fault in optimus_fx."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or nothing."""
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


def shortened(words: list[str], separator: str) -> str:
    return separator.join(words if len(words) <= 8 else [*words[:3], "...", *words[-2:]])
