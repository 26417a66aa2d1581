"""The rates that the formulas take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    latency: float  # seconds
    bandwidth: float  # bytes a second, in one direction


@dataclass(frozen=True)
class Links:
    """One for each kind of traffic."""

    tensor: Link
    pipeline: Link
    data: Link


@dataclass(frozen=True)
class Hardware:
    name: str
    flop_rate: float
    memory_bandwidth: float
    launch_seconds: float
    links: Links


# Round assumptions, not measurements. A live run corrects them; `explain` uses them as they are.
_LOOPBACK = Link(latency=2e-4, bandwidth=1e9)
_NETWORK = Link(latency=2e-5, bandwidth=4e10)
ASSUMED = {
    "cpu": Hardware("one CPU core", 4e10, 8e9, 8e-6, Links(_LOOPBACK, _LOOPBACK, _LOOPBACK)),
    "cuda": Hardware(
        "an H100-class GPU", 6e14, 2.5e12, 5e-6, Links(Link(1e-5, 3e11), _NETWORK, _NETWORK)
    ),
}
