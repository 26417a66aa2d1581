"""Sets of a tensor's rows. A tensor of `count` rows is cut, in order, into that many equal runs.

A mask has a boolean for each row. *Ids* list the rows of a packed tensor, in which `FILLER` marks a
row that only rounds its length up. Nothing reads what is computed for that, so it has no gradient.
The ids of a tensor that CP has *divided* are a matrix, with the rows of each rank.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Array = np.ndarray
FILLER = -1
_LEAST_ROWS = 2  # a size of 1 would need a trace of its own


class Packing(NamedTuple):
    """Packed lengths are multiples of `multiple`. A head's chunk has at least `chunk_rows`. With
    `spares_encoders`, what depends on no token id stays whole, to be cached by image. So many
    `ranks` divide the rows."""

    multiple: int
    chunk_rows: int
    spares_encoders: bool
    ranks: int = 1


def regridded(live: Array, count: int) -> Array:
    """Returns a mask of `count` rows that covers `live`."""
    if len(live) == count:
        return live
    common = math.lcm(len(live), count)
    return np.logical_or.reduce(live.repeat(common // len(live)).reshape(count, -1), 1)


def union(first: Array, second: Array) -> Array:
    if first is second:
        return first
    common = math.lcm(len(first), len(second))
    return regridded(first, common) | regridded(second, common)


def never_empty(live: Array) -> Array:
    """Keeps one row, so that the weights before it get a gradient of zeros, as in eager mode."""
    return live if live.any() else np.arange(len(live)) == 0


def filled(of_ranks: Sequence[Array], multiple: int) -> Array:
    """Returns the ids of these rows, which are divided if there are several ranks."""
    length = -(-max(*map(len, of_ranks), _LEAST_ROWS) // multiple) * multiple
    return stacked([padded(ids, length, FILLER) for ids in of_ranks])


def padded(numbers: Array, length: int, fill: int) -> Array:
    missing = length - len(numbers)
    return np.append(numbers, [fill] * missing) if missing else numbers


def stacked(of_ranks: Sequence[Array]) -> Array:
    return np.stack(of_ranks) if len(of_ranks) > 1 else of_ranks[0]


def is_divided(ids: Array) -> bool:
    return ids.ndim > 1


def through(ids: Array, rows: Array | None) -> Array:
    """Returns `rows[ids]`, with fillers kept. No `rows` means the same rows."""
    return ids if rows is None else np.where(ids == FILLER, FILLER, rows[ids])


def split(ids: Array, pieces: int) -> Array:
    """Returns the ids of the same data, with each row cut into `pieces`."""
    if pieces == 1:
        return ids
    cut = ids[..., None] * pieces + np.arange(pieces)
    return np.where(ids[..., None] == FILLER, FILLER, cut).reshape(*ids.shape[:-1], -1)


def positions(ids: Array, count: int) -> Array:
    """Returns where each of `count` rows lies among all `ids`, or `FILLER` if it is absent."""
    places = np.full(count + 1, FILLER)
    places[ids.ravel()] = np.arange(ids.size)
    return places[:-1]


def as_index(ids: Array) -> Array:
    """A filler repeats a real row, since a row of zeros could make a norm divide by zero."""
    is_real = ids != FILLER
    return ids if is_real.all() else np.where(is_real, ids, max(ids.flat[is_real.argmax()], 0))
