"""Works out, from the keys that each packed row sees, the inputs of a packed layer's attention."""

from typing import NamedTuple

import numpy as np

from optimus_fx.capture.packing.rows import (
    FILLER,
    Array,
    as_index,
    padded,
    positions,
    stacked,
    through,
)
from optimus_fx.capture.packing.templates import Variant
from optimus_fx.capture.packing.visibility import Visibility
from optimus_fx.capture.ranged import CAUSAL, FULL, Window, cut_windows


class Attending(NamedTuple):
    """A variant, with the further inputs and sizes that it takes."""

    variant: Variant
    inputs: list[Array]
    sizes: list[int]


def attending(ids: Array, selected: Array | None, is_key: Array, seen: Visibility) -> Attending:
    """A rank's `ids` have its keys first. Only the `selected` ones are queries, if any are."""
    rows, queries = np.atleast_2d(ids, ids if selected is None else selected)
    ranges, gathers = _ranges(rows, queries, is_key, seen)
    counts = np.count_nonzero(queries != FILLER, 1)
    windows = [cut_windows(*own) for own in ranges]
    kind = None if gathers or selected is not None else _plain_kind(windows, counts)
    ranks = len(rows)
    variant = Variant(
        kind is None, kind == CAUSAL, selected is not None, ranks > 1, ranks * gathers
    )

    if variant.is_ranged:
        listed = [np.array(own or [Window(0, 0, 0, 0, FULL)]).ravel() for own in windows]
    else:
        listed = [np.unique([0, *(x.end_query for x in own), rows.shape[1]]) for own in windows]
    # Ranks that have fewer windows get empty ones.
    longest, fill = max(map(len, listed)), 0 if variant.is_ranged else rows.shape[1]
    inputs = [[padded(own, longest, fill) for own in listed], *[ranges] * variant.is_ranged]
    if variant.selects:
        pairs = zip(queries, rows, strict=True)
        inputs.append([as_index(through(x, positions(own, len(is_key)))) for x, own in pairs])
    if gathers:
        gathered = rows.ravel()
        is_real_key = (gathered != FILLER) & is_key[gathered]
        order = np.where(is_real_key, gathered, len(is_key)).argsort(kind="stable")
        inputs += [[order] * ranks, [order.argsort()] * ranks]
    scores = max(2, *(sum(window.scores for window in own) for own in windows))
    sizes = [longest, queries.shape[1] * variant.selects, scores * variant.is_ranged]
    return Attending(variant, list(map(stacked, inputs)), sizes)


def _ranges(
    rows: Array, queries: Array, is_key: Array, seen: Visibility
) -> tuple[list[Array], bool]:
    """Returns each rank's ranges of keys, and whether those count all ranks' keys, since some query
    sees another rank's."""

    def among(keys: Array, own: Array) -> Array:
        before = np.append(0, keys.cumsum())
        return np.stack([before[seen.first[own]], before[seen.end[own]]]) * (own != FILLER)

    of_all = [among(is_key, own) for own in queries]
    if len(rows) == 1:
        return of_all, False
    held = (is_key & (positions(own, len(is_key)) != FILLER) for own in rows)
    of_own = list(map(among, held, queries))
    gathers = not np.array_equal(np.diff(of_own, axis=1), np.diff(of_all, axis=1))
    return (of_all if gathers else of_own), gathers


def _plain_kind(of_ranks: list[list[Window]], counts: Array) -> int | None:
    """Returns the windows' kind if varlen attention serves: each row has a window of its own."""
    windows = [window for own in of_ranks for window in own]
    kinds = {window.kind for window in windows if window.end_key - window.first_key > 1}
    is_square = all(window[:2] == window[2:4] for window in windows)
    is_whole = sum(window.end_query - window.first_query for window in windows) == counts.sum()
    return kinds.pop() if is_square and is_whole and kinds in ({FULL}, {CAUSAL}) else None
