"""Chooses the view, and checks its filters."""

from tabulate import tabulate

from optimus_fx.compiler.step import CompiledStep
from optimus_fx.ir.graphs import is_within
from optimus_fx.report.experts import Loads, experts_view
from optimus_fx.report.kernels import kernels_view
from optimus_fx.report.measured import profile_summary
from optimus_fx.report.nodes import after_table, before_table
from optimus_fx.report.summary import summary
from optimus_fx.runtime.timing.profiling import Measured
from optimus_fx.words import spans_of, suggest

VIEWS = ("summary", "before", "after", "kernels", "traces", "experts")


def table(
    step: CompiledStep,
    own_rank: int,
    rank: int | None,
    view: str | None,
    part: str | None,
    microbatch: int | None,
    measured: Measured | None = None,
    loads: Loads | None = None,
) -> str:
    is_filtered = part is not None or microbatch is not None
    view = view or ("after" if is_filtered else "summary")
    if view not in VIEWS:
        raise ValueError(f"view must be one of {VIEWS}, not {view!r}.{suggest(view, VIEWS)}")
    check_index("rank", rank, step.layout.world_size)
    check_index("microbatch", microbatch, len(step.microbatches))
    if measured and rank is not None and rank not in measured.times:
        profiled = spans_of(list(measured.times))
        raise ValueError(f"This rank's profile has ranks {profiled}, its replica.")
    if view in ("summary", "traces", "experts"):
        if is_filtered:
            raise ValueError(f"part and microbatch filter the other views, not the {view}.")
        if view == "experts":
            if rank not in (None, own_rank):
                raise ValueError(f"Only rank {rank} knows its experts' loads. Ask there.")
            return experts_view(loads or {}, step.layout.ep_rank(own_rank))
        if view == "traces":
            headers = "trace", "seconds", "of", "made because"
            return tabulate(step.history, headers, floatfmt=".1f")
        return profile_summary(measured, rank) if measured else summary(step, rank)
    parts = _parts(step, part)
    if view == "kernels":
        return kernels_view(step, parts, microbatch)
    if view == "before":
        return before_table(step, rank, parts, microbatch or 0)
    rank = own_rank if rank is None else rank
    return after_table(step, rank, parts, microbatch, measured.times[rank] if measured else ())


def check_index(name: str, index: int | None, count: int) -> None:
    if index is not None and index not in range(count):
        raise ValueError(f"{name} must be from 0 to {count - 1}, not {index!r}.")


def _parts(step: CompiledStep, part: str | None) -> set[str]:
    layout = step.layout
    if part == "encoder":
        return set(layout.encoders)
    names = {name for name in layout.parts if part is None or is_within(name, part)}
    if not names:
        choices = [*layout.parts, "encoder"]
        hint = suggest(str(part), choices)
        raise ValueError(f"part must be one of {choices}, not {part!r}.{hint}")
    return names
