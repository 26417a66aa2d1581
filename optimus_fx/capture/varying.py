"""Notices that a length varies, and decides when a trace for any length is worth its cost."""

import weakref
from collections import deque
from collections.abc import Sequence

from optimus_fx.batch import Dimension, Microbatch, Signature
from optimus_fx.capture.trace import Trace

# Such a trace costs several ordinary ones, so it waits for this many different lengths.
_LENGTHS_SEEN = 3
# It is not tried while too many have failed, or have not yet served a second microbatch.
_CREDIT, _FAILURE_COST = 24, 8


class VaryingLengths:
    def __init__(self) -> None:
        self._credit = _CREDIT
        self._unused: weakref.WeakSet[Trace] = weakref.WeakSet()
        self._proven: list[frozenset[Dimension]] = []
        self._failures: deque[tuple[Signature, frozenset[Dimension], str]] = deque(maxlen=_CREDIT)

    def worth_trying(
        self, microbatch: Microbatch, earlier: Sequence[Signature]
    ) -> frozenset[Dimension] | None:
        """The dimensions to leave open, if any."""
        signature = microbatch.signature()
        if self._credit <= 0 or self._failure(signature):
            return None
        candidates = [*self._proven, *filter(None, map(signature.resized, reversed(earlier)))]
        for dimensions in candidates:
            if (microbatch.length(dimensions) or 0) < 2 or any(not dim for _, dim in dimensions):
                continue  # the first dimension counts samples or images, which forward often reads
            seen = {own.sizes.get(min(dimensions)) for own in (signature, *earlier)} - {None}
            if len(seen) >= _LENGTHS_SEEN or dimensions in self._proven:
                return dimensions
        return None

    def note_success(self, trace: Trace) -> None:
        assert trace.any_length is not None
        self._credit -= 1
        self._unused.add(trace)
        self._proven = list(dict.fromkeys([*self._proven, trace.any_length.dimensions]))

    def note_use(self, trace: Trace) -> None:
        if trace in self._unused:
            self._unused.remove(trace)
            self._credit += 1

    def note_failure(self, signature: Signature, dims: frozenset[Dimension], reason: str) -> None:
        self._credit -= _FAILURE_COST
        self._failures.append((signature, dims, reason))

    def obstacle(self, signature: Signature) -> str:
        """What an ordinary trace serves, and if more was tried, why not more."""
        reason = self._failure(signature)
        if not reason and self._credit <= 0:
            reason = self._failures[-1][2] if self._failures else "no trace is ever reused"
        return f"one length: {reason}" if reason else "one length"

    def _failure(self, signature: Signature) -> str:
        """One holds for nearby lengths only, since forward may take another path at others."""
        for failed, dimensions, reason in self._failures:
            if (resized := failed.resized(signature)) is not None and resized <= dimensions:
                old, new = (own.sizes[min(dimensions)] for own in (failed, signature))
                if old / 2 < new < old * 2:
                    return reason
        return ""
