"""Deals a layer's rows to the CP ranks, so that each has as many, and as much attention to do.

A *document* is a run of rows that attend only to each other: a sample, an image or a frame.
"""

import heapq

import numpy as np

from optimus_fx.capture.packing.rows import FILLER, Array
from optimus_fx.capture.packing.visibility import Visibility

# Whole documents need no exchange of keys, which is worth this much more than the mean on a rank.
_MOST_ROWS, _MOST_SCORES = 1.07, 1.25
_SHORT = 1 / 8  # of a rank's rows; shorter documents are cut as one, so that windows stay few


def owners_of(needed: Array, seen: Visibility | None, ranks: int) -> Array:
    """Returns each row's rank, or `FILLER` for one that is not `needed`."""
    rows, owners = np.flatnonzero(needed), np.full(len(needed), FILLER)
    documents = np.array_split(rows, ranks) if seen is None else _documents(rows, seen)
    if (whole := _deal_whole(np.array(list(map(len, documents))), ranks)) is not None:
        for document, rank in zip(documents, whole, strict=True):
            owners[document] = rank
        return owners
    limit = _SHORT * len(rows) / ranks
    short = np.concatenate([rows[:0], *(x for x in documents if len(x) < limit)])
    # A causal query costs more the later it is, so each rank takes an early and a late piece.
    zigzag = np.r_[:ranks, ranks - 1 : -1 : -1]
    for turn, document in enumerate([*(x for x in documents if len(x) >= limit), short]):
        pieces = np.arange(len(document)) * 2 * ranks // max(len(document), 1)
        owners[document] = (zigzag[pieces] + turn) % ranks
    return owners


def by_owner(rows: Array, owners: Array, ranks: int) -> list[Array]:
    return [rows[owners[rows] == rank] for rank in range(ranks)]


def _documents(rows: Array, seen: Visibility) -> list[Array]:
    reach = np.maximum.accumulate(seen.end[rows])
    reach_back = np.minimum.accumulate(seen.first[rows][::-1])[::-1]
    return np.split(
        rows, 1 + np.flatnonzero((reach[:-1] <= rows[1:]) & (reach_back[1:] > rows[:-1]))
    )


def _deal_whole(lengths: Array, ranks: int) -> Array | None:
    """Gives the longest first to the rank that has least. Returns None if that is too uneven."""
    owners, loads = np.zeros(len(lengths), int), [(0, rank) for rank in range(ranks)]
    for index in np.argsort(-lengths, kind="stable"):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + lengths[index], owners[index]))
    rows, scores = (np.bincount(owners, costs, ranks) for costs in (lengths, lengths**2.0))
    is_even = rows.max() <= _MOST_ROWS * rows.mean() + 1
    return owners if is_even and scores.max() <= _MOST_SCORES * scores.mean() else None
