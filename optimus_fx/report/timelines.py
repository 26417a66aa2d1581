"""Exports a step's timeline, before and after filling."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from optimus_fx.report.perfetto import write_trace
from optimus_fx.report.spans import Chart, chart_of
from optimus_fx.schedule.search import Request, schedule
from optimus_fx.schedule.timeline import Timeline
from optimus_fx.words import suggest

_SUFFIXES = (".json", ".png", ".svg", ".pdf")


def check_path(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        hint = suggest(path.suffix.lower(), _SUFFIXES)
        raise ValueError(f"{path} must end in .json for Perfetto, or .png, .svg or .pdf.{hint}")
    if not path.parent.is_dir():
        raise ValueError(f"{path} cannot be written: there is no folder {path.parent}.")


def before_and_after(timeline: Timeline, fill: str) -> dict[str, Timeline]:
    work = replace(timeline.work, turns=None)
    before = {} if fill == "none" else {"fill='none'": schedule(work, Request("none"))}
    return {**before, f"fill={fill!r}": timeline}


def export(timelines: Mapping[str, Timeline], path: Path) -> None:
    export_charts({title: chart_of(timeline) for title, timeline in timelines.items()}, path)


def export_charts(charts: Mapping[str, Chart], path: Path) -> None:
    """Writes a Perfetto trace or a picture, as the path's suffix says."""
    check_path(path)
    if path.suffix.lower() == ".json":
        write_trace(charts, path)
    else:
        from optimus_fx.report.picture import write_picture  # matplotlib is slow to import

        write_picture(charts, path)
