"""Moves microbatches from replicas that would finish late to those that would wait for them.

Costs are formulas of this step's sizes, so the same batches always move alike. A microbatch keeps
its seeds and the step's counts, so only the order of a sum depends on where it runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from optimus_fx.capture.batch import Home, Microbatch
from optimus_fx.runtime.ranks.world import World

_NEIGHBOURS = 8  # replicas that trade among themselves, so that traffic is the same in any world
# Assumed costs of a move: a second host pass, and pickling and sending the batch over gloo.
_MOVE_SECONDS, _BYTES_A_SECOND = 0.03, 5e8
_UNEVEN = 0.01  # the loads' standard deviation, over their mean


class Load(NamedTuple):
    seconds: float  # that a microbatch adds to its replica's step
    price: float  # seconds, to move it


def load_of(microbatch: Microbatch, seconds: float) -> Load:
    nbytes = sum(tensor.nbytes for tensor in microbatch.tensors.values())
    return Load(seconds, _MOVE_SECONDS + nbytes / _BYTES_A_SECOND)


def is_uneven(replicas: int, milliseconds: float, squares: float, microbatches: int) -> bool:
    """Whether a move may pay, from the sums of the replicas' loads and of their squares."""
    mean = milliseconds / replicas
    least = max(_UNEVEN * mean, 1e3 * _MOVE_SECONDS)
    return microbatches > replicas and squares / replicas - mean**2 > least**2


def deal(loads: Sequence[Sequence[Load]]) -> list[list[int]]:
    """Returns the replica that is to run each replica's microbatches. The latest replica hands one
    over, or swaps one, for as long as that saves more than its price. None is left empty."""
    seconds, prices = np.array([load for own in loads for load in own]).T
    homes = np.repeat(np.arange(len(loads)), list(map(len, loads)))
    owners = homes.copy()
    while True:
        totals = np.bincount(owners, seconds, len(loads))
        late, unmoved = totals.argmax(), owners == homes
        given, taken = (np.flatnonzero(unmoved & side) for side in (homes == late, homes != late))
        # The options are each other microbatch, and then nothing from each replica.
        nothing = np.zeros(len(loads) * ((owners == late).sum() > 1))
        partners = np.append(homes[taken], np.arange(len(nothing)))
        shift = seconds[given, None] - np.append(seconds[taken], nothing)
        price = np.maximum(prices[given, None], np.append(prices[taken], nothing))
        gains = np.minimum(shift, totals[late] - totals[partners] - shift) - price
        if not gains.size or gains.max() <= 0:
            return [own.tolist() for own in np.split(owners, np.cumsum(list(map(len, loads)))[:-1])]
        row, column = np.unravel_index(gains.argmax(), gains.shape)
        owners[given[row]], owners[taken[column : column + 1]] = partners[column], late


def trade(
    world: World,
    replica_size: int,
    microbatches: Sequence[Microbatch],
    loads: Sequence[Load],
    seeds: Sequence[int],
) -> tuple[list[int], list[Microbatch]]:
    """Collective. Returns the indices of the microbatches that stay, and those that arrive. Each
    rank trades with the ranks that have its place in other replicas."""
    span = _NEIGHBOURS * replica_size
    groups = [
        tuple(range(first + place, min(first + span, world.size), replica_size))
        for first in range(0, world.size, span)
        for place in range(replica_size)
    ]
    world.make_groups("host", groups)
    group = next(ranks for ranks in groups if world.rank in ranks)
    own, dealt = group.index(world.rank), deal(world.gather(list(loads), group))
    stay = [index for index, owner in enumerate(dealt[own]) if owner == own]
    if all(owner == home for home, owners in enumerate(dealt) for owner in owners):
        return stay, []
    parcels: list[list[object]] = [[] for _ in group]
    for index, (microbatch, owner) in enumerate(zip(microbatches, dealt[own], strict=True)):
        if owner != own:
            home = Home(world.rank // replica_size, index, seeds[index])
            parcels[owner].append((microbatch.portable(), microbatch.is_cut, home))
    arrived = (sent for parcel in world.all_to_all(parcels, group) for sent in parcel)
    return stay, [
        replace(Microbatch.of(given, is_cut), home=home) for given, is_cut, home in arrived
    ]
