"""Pads the steps of replicas that share experts or weights, until all make the same exchanges.

A padding microbatch sends no token away, and its loss and gradients are dropped. While it runs, the
rank's experts serve the other replicas' tokens, and its shards their gathers.
"""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from optimus_fx.capture.batch import Microbatch
from optimus_fx.runtime.ranks.world import World


def padding(world: World, signed: Sequence[tuple[int, Microbatch]]) -> list[Microbatch]:
    """Collective. `signed` has this replica's microbatches with their signatures, the cheapest
    first. Returns those to add: its own again, or another replica's of a kind that it lacks."""
    of_ranks = world.exchange(Counter(signature for signature, _ in signed), world.everyone)
    cheapest, added = dict(reversed(signed)), []
    for signature, count in sorted(functools.reduce(operator.or_, of_ranks).items()):
        holders = [rank for rank, counts in enumerate(of_ranks) if signature in counts]
        if len(holders) < world.size:
            own = cheapest[signature] if world.rank == holders[0] else None
            offers = world.exchange(own and (own.portable(), own.is_cut, own.home), world.everyone)
            arguments, is_cut, home = offers[holders[0]]
            cheapest.setdefault(signature, replace(Microbatch.of(arguments, is_cut), home=home))
        missing = count - of_ranks[world.rank][signature]
        added += [replace(cheapest[signature], is_padding=True) for _ in range(missing)]
    return added
