"""Refuses a schedule that is over the memory limit, and says what is too large."""

from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import LLM
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.words import in_bytes


def check_memory(timeline: Timeline, limit: int | None, called: str = "memory_limit") -> None:
    fullest, llm = timeline.fullest, timeline.work.llm
    if limit is None or fullest.peak <= limit:
        return
    largest = sorted(fullest.at_peak.items(), key=lambda pair: -pair[1])
    parts = ", ".join(f"{in_bytes(size)} of {name}" for name, size in largest if size)
    rank = fullest.pp_rank * llm.tp * llm.cp
    raise PlanError(
        f"Rank {rank} needs {in_bytes(fullest.peak)} with the least filling, "
        f"which is {in_bytes(fullest.peak - limit)} over {called}. It holds {parts}. "
        f"{_remedy(largest[0][0], timeline)}"
    )


def _remedy(largest: str, timeline: Timeline) -> str:
    if largest == "encoder activations" and not timeline.policy.is_bounded:
        return (
            "Use fill='fine' or 'full', which hold only a few microbatches of encoder activations."
        )
    if largest.endswith("activations"):
        return "Use smaller microbatches, recompute='full', or a larger tp or cp."
    work = timeline.work
    owner, parts = "the LLM", [LLM]
    if largest.startswith("encoder"):
        owner, parts = "an encoder", [name for name in work.grids if name != LLM]
    sharding = "" if all(work.grids[name].fsdp for name in parts) else "fsdp=True or "
    return f"Use {sharding}a larger pp or tp for {owner}, or more ranks."
