"""Checks that the ranks of a replica have lowered the same graphs."""

import zlib
from collections.abc import Sequence

from optimus_fx.errors import CaptureError
from optimus_fx.ir.graphs import kernel_name, value
from optimus_fx.passes.calls import Body, Lowered


def fingerprint(lowered: Lowered) -> int:
    """Returns a checksum of the graphs that is the same in every process."""
    if fingerprint not in lowered.derived:
        scopes = [(_of_body(scope.body), scope.binding) for scope in lowered.scopes]
        lowered.derived[fingerprint] = zlib.crc32(repr(scopes).encode())
    return lowered.derived[fingerprint]


def _of_body(body: Body) -> int:
    if fingerprint not in body.derived:
        described = [
            (
                node.name,
                kernel_name(node),
                getattr(value(node), "shape", None),
                [item for item in node.args if isinstance(item, int | float)],
            )
            for segment in body.segments
            for node in segment.nodes
        ]
        body.derived[fingerprint] = zlib.crc32(repr(described).encode())
    return body.derived[fingerprint]


def check_graphs(fingerprints: Sequence[object], replica_size: int) -> None:
    for rank, graphs in enumerate(fingerprints):
        first = rank - rank % replica_size
        if graphs != fingerprints[first]:
            raise CaptureError(
                f"Ranks {first} and {rank} traced different graphs from the same batch. Build the "
                "same model on every rank, with a forward that does not depend on the rank."
            )
