"""The planner's result: the best few plans, and why the others fell out."""

from collections.abc import Callable

from tabulate import tabulate

from optimus_fx.planner.candidates import Candidate, parallel_of
from optimus_fx.planner.ranking import Ranking
from optimus_fx.words import in_bytes


def ranking_table(
    ranking: Ranking,
    world_size: int,
    limit: int | None,
    mfu: Callable[[float], float] | None = None,
) -> str:
    """Formats a ranking. Only a job gives `mfu`, which adds the MFU and microbatch columns."""
    rows, searched = [], [candidate.llm for candidate in ranking.estimates]
    for place, (candidate, timeline) in enumerate(ranking.finalists, start=1):
        llm, peak = candidate.llm, timeline.fullest.peak
        sharding = parallel_of(llm, llm, world_size).fsdp
        row = {
            "": place,
            "dp": world_size // llm.replica_size,
            "pp": llm.pp,
            "tp": llm.tp,
            "ep": llm.ep if any(x.ep > 1 for x in searched) else None,
            "cp": llm.cp if any(x.cp > 1 for x in searched) else None,
            "fsdp": sharding if any(x.fsdp for x in searched) else None,
            "chunks": llm.chunks,
            "encoder pp,tp": " ".join(f"{g.pp},{g.tp}" for _, g in candidate.encoders) or None,
            "microbatch": mfu and candidate.microbatch,
            "recompute": candidate.recompute,
            "schedule": timeline.schedule,
            "seconds": f"{timeline.seconds:.4g}",
            "MFU": mfu and f"{mfu(timeline.seconds):.1%}",
            "memory": in_bytes(peak) + (" (too much)" if limit and peak > limit else ""),
        }
        rows.append({header: cell for header, cell in row.items() if cell is not None})
    reasons = [
        f"{len(lost):>8,} {kind}.\n"
        f"{'':9}Such as {_describe(lost[0][0], world_size, bool(mfu))}: {lost[0][1]}"
        for kind, lost in sorted(ranking.dropped.items(), key=lambda pair: -len(pair[1]))
    ]
    table = tabulate(rows, "keys", disable_numparse=True)
    return "\n".join([table, "", "Of the other candidates:", *reasons] if reasons else [table])


def _describe(candidate: Candidate, world_size: int, has_microbatch: bool) -> str:
    llm = candidate.llm
    encoders = "".join(f" encoder={grid.pp},{grid.tp}" for _, grid in candidate.encoders)
    microbatch = f" microbatch={candidate.microbatch}" if has_microbatch else ""
    degrees = f"{parallel_of(llm, llm, world_size).degrees} chunks={llm.chunks}"
    return f"{degrees}{encoders}{microbatch} recompute={candidate.recompute}"
