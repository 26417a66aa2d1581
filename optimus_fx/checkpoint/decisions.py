"""What a run decided by the clock: its layout, and the times from which it schedules.

They fix the order of every sum, so a resumed run that takes them over goes on bit for bit. They are
only a hint: a checkpoint loads without them, as it must if the plan or their form has changed.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from optimus_fx.cost.model import Timings
from optimus_fx.cost.timings_file import timings_from
from optimus_fx.ir.grid import Grid
from optimus_fx.partitioner.layout import Bucket, Layout, Part, Placement
from optimus_fx.partitioner.sharding import Shard
from optimus_fx.runtime.engine import Engine
from optimus_fx.storage.chunks import Stored


def decisions_of(engine: Engine) -> bytes:
    """Returns the layout and timings as JSON. Call it on a replica's first rank."""
    layout, timings = dataclasses.asdict(engine.layout), dataclasses.asdict(engine.compiler.timings)
    content = {"premises": _premises(engine), "layout": layout, "timings": timings}
    return json.dumps(content, default=list).encode()


def follow_decisions(
    engine: Engine, of_rank: Callable[[int], bytes | None], weights: Mapping[str, Stored]
) -> None:
    """Collective. Adopts the saved decisions if all ranks can. Rereads `weights` if they move."""
    world, premises = engine.world, _premises(engine)
    decisions: tuple[Layout, Timings] | None = None

    def read(rank: int) -> tuple[Layout, Timings] | None:
        try:
            content = json.loads(of_rank(rank) or "")
            if content["premises"] != premises:
                return None
            return _layout_from(content["layout"]), timings_from(content["timings"])
        except (ValueError, KeyError, TypeError):  # another release wrote them
            return None

    def can_follow() -> bool:
        nonlocal decisions
        first = read(0)
        decisions = first and read(world.rank - world.rank % first[0].llm.size)
        return decisions is not None and engine.can_take(decisions[0])

    if all(world.agree(can_follow)) and decisions:
        layout, timings = decisions
        engine.use_timings(timings)
        engine.take(layout, weights)


def _premises(engine: Engine) -> str:
    kinds = [(p.dtype, p.requires_grad) for p in engine.store.parameters.values()]
    return repr((engine.compiler.given_plan, engine.world.size, engine.world.device.type, kinds))


def _layout_from(content: dict[str, Any]) -> Layout:
    def placement(saved: dict[str, Any]) -> Placement:
        shard = saved["shard"] and Shard(saved["shard"]["dim"], bytes(saved["shard"]["owners"]))
        homes = frozenset((part, stage) for part, stage in saved["homes"])
        return Placement(homes, tuple(saved["shape"]), shard, saved["summed"])

    def bucket(saved: dict[str, Any]) -> Bucket:
        ranks, names = tuple(saved["ranks"]), tuple(saved["names"])
        return dataclasses.replace(Bucket(**saved), ranks=ranks, names=names)

    parts = content["parts"].items()
    built: dict[str, Any] = {
        "llm": Grid(**content["llm"]),
        "parts": {name: Part(**saved | {"grid": Grid(**saved["grid"])}) for name, saved in parts},
        "parameters": {name: placement(saved) for name, saved in content["parameters"].items()},
        "buckets": tuple(map(bucket, content["buckets"])),
        "reduction_order": tuple(content["reduction_order"]),
    }
    return Layout(**content | built)
