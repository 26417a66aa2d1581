"""What a run decided by the clock: its layout, and the times from which it schedules.

They fix the order of every sum, so a resumed run that takes them over goes on bit for bit. They are
only a hint: a checkpoint loads without them, as it must if the plan or their form has changed.
"""

import hashlib
from collections.abc import Callable, Mapping

from pydantic import ConfigDict, TypeAdapter

from optimus_fx.cost.model import Timings
from optimus_fx.partitioner.layout import Layout
from optimus_fx.runtime.engine import Engine
from optimus_fx.storage.chunks import Stored

_JSON = TypeAdapter(
    tuple[str, Layout, Timings], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)


def decisions_of(engine: Engine) -> bytes:
    """Returns the layout and timings as JSON. Call it on a replica's first rank."""
    return _JSON.dump_json((_premises(engine), engine.layout, engine.compiler.timings))


def follow_decisions(
    engine: Engine, of_rank: Callable[[int], bytes | None], weights: Mapping[str, Stored]
) -> None:
    """Collective. Adopts the saved decisions if all ranks can. Rereads `weights` if they move."""
    world, premises = engine.world, _premises(engine)
    decisions: tuple[Layout, Timings] | None = None

    def read(rank: int) -> tuple[Layout, Timings] | None:
        try:
            saved_premises, layout, timings = _JSON.validate_json(of_rank(rank) or "")
        except ValueError:  # another release wrote them
            return None
        return (layout, timings) if saved_premises == premises else None

    def can_follow() -> bool:
        nonlocal decisions
        first = read(0)
        decisions = first and read(world.rank - world.rank % first[0].llm.replica_size)
        return decisions is not None and engine.can_take(decisions[0])

    if all(world.agree(can_follow)) and decisions:
        layout, timings = decisions
        engine.use_timings(timings)
        engine.take(layout, weights)


def _premises(engine: Engine) -> str:
    kinds = [(p.dtype, p.requires_grad) for p in engine.store.parameters.values()]
    # A field that another release lacked would be read as its default, so the schema must match.
    world, schema = engine.world, _JSON.json_schema()
    premises = engine.compiler.given_plan, world.size, world.device.type, kinds, schema
    return hashlib.sha256(repr(premises).encode()).hexdigest()
