"""What a trace is kept under, and why none of those that are kept fits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from optimus_fx.batch import Microbatch, Signature
from optimus_fx.capture.host import LookUp
from optimus_fx.capture.trace import Trace

_MOST_NAMED = 3


class Key(NamedTuple):
    state: dict[str, object]  # of the model
    signature: Signature


def fits_shapes(trace: Trace, known: Key, microbatch: Microbatch, key: Key) -> bool:
    resized = known.signature.resized(key.signature)
    if resized is None or trace.any_length is None:
        return resized == frozenset()
    length = microbatch.length(trace.any_length.dimensions)
    if length is None or not resized <= trace.any_length.dimensions:
        return False
    return trace.any_length.admits(length)


def why_new(
    traces: dict[Trace, Key], microbatch: Microbatch, key: Key, inputs: Callable[[Trace], LookUp]
) -> str:
    """How the microbatch differs from the trace that comes nearest to serving it."""
    if not traces:
        return "it is the first"
    alike = {trace: known for trace, known in reversed(traces.items()) if known.state == key.state}
    if not alike:
        changes = (_changed(known.state, key.state) for known in traces.values())
        names = [name.rstrip(":") or "a hook" for name in min(changes, key=len)]
        return f"{_listed(names)} changed"
    for trace, known in alike.items():
        if fits_shapes(trace, known, microbatch, key):
            return trace.host.failure(inputs(trace))
    differences = (_differences(trace, known, microbatch, key) for trace, known in alike.items())
    return _listed(min(differences, key=len))


def _differences(trace: Trace, known: Key, microbatch: Microbatch, key: Key) -> list[str]:
    old, new = known.signature, key.signature
    open_ones = trace.any_length.dimensions if trace.any_length else frozenset()
    length = microbatch.length(open_ones)
    resized = (name for name, _ in set(_changed(old.sizes, new.sizes)) - open_ones)
    found = [
        f"{name} is {_described(new, name)}, not {_described(old, name)}"
        for name in sorted({*_changed(old.kinds, new.kinds), *resized})
    ]
    if length is not None:
        return found or [f"forward takes another path at length {length}"]
    return found or ["the arguments are in another order, or their lengths differ"]


def _described(signature: Signature, name: str) -> str:
    kind = signature.kinds.get(name, "absent")
    if not isinstance(kind, tuple):
        return str(kind)
    sizes = [signature.sizes[name, dim] for dim in range(kind[1])]
    return f"{str(kind[0]).removeprefix('torch.')}{sizes}"


def _changed(old: Mapping, new: Mapping) -> list:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _listed(items: list[str]) -> str:
    more = f"; and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return "; ".join(items[:_MOST_NAMED]) + more
