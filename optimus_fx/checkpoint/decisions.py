"""What a run decided by the clock: its layout, and the times from which it schedules.

They fix the order of every sum, so a resumed run that takes them over goes on bit for bit. They are
only a hint: a checkpoint loads without them, as it must if the plan or these classes have changed.
"""

import dataclasses
import pickle
import re
from collections.abc import Callable, Mapping

from optimus_fx.cost.hardware import Link, Links
from optimus_fx.cost.model import Timings
from optimus_fx.partitioner.layout import Bucket, Layout, Part, Placement
from optimus_fx.partitioner.sharding import Shard
from optimus_fx.runtime.engine import Engine
from optimus_fx.schedule.work import Grid
from optimus_fx.storage.chunks import Stored
from optimus_fx.storage.folders import unpickle

_CLASSES = Layout, Part, Placement, Bucket, Shard, Grid, Timings, Links, Link
_NAMES = re.compile("|".join(re.escape(f"{c.__module__}.{c.__name__}") for c in _CLASSES))


def decisions_of(engine: Engine) -> bytes:
    """On a replica's first rank."""
    return _premises(engine) + pickle.dumps((engine.layout, engine.compiler.timings))


def follow_decisions(
    engine: Engine, of_rank: Callable[[int], bytes | None], weights: Mapping[str, Stored]
) -> None:
    """Collective. `weights` are read again if the engine has placed them otherwise."""
    world, premises = engine.world, _premises(engine)
    found: list[tuple[Layout, Timings]] = []

    def read(rank: int) -> tuple[Layout, Timings] | None:
        if not (data := of_rank(rank)) or not data.startswith(premises):
            return None
        try:
            return unpickle(data.removeprefix(premises), _NAMES)
        except pickle.UnpicklingError:
            return None

    def can_follow() -> bool:
        first = read(0)
        own = first and read(world.rank - world.rank % first[0].llm.size)
        found.extend([own] if own else [])
        return own is not None and engine.can_take(own[0])

    if all(world.agree(can_follow)):
        layout, timings = found[0]
        engine.use_timings(timings)
        engine.take(layout, weights)


def _premises(engine: Engine) -> bytes:
    fields = [[field.name for field in dataclasses.fields(kind)] for kind in _CLASSES]
    kinds = [(item.dtype, item.requires_grad) for item in engine.store.parameters.values()]
    return repr(
        (engine.compiler.given_plan, engine.world.size, engine.world.device.type, fields, kinds)
    ).encode()
