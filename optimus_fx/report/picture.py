"""Draws charts one above the other, on one time axis."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from optimus_fx.report import spans as names
from optimus_fx.report.spans import Chart

# From Okabe and Ito's palette, which readers with any colour vision can tell apart.
_COLOURS = {
    names.LLM_FORWARD: "#56B4E9",
    names.LLM_BACKWARD: "#0072B2",
    names.LLM_WEIGHTS: "#009E73",
    names.ENCODER_FORWARD: "#F0C442",
    names.ENCODER_BACKWARD: "#D55E00",
    "TP": "#999999",
    "CP": "#000000",
    "EP": "#cc79a7",
    "FSDP": "#E69F00",
    "DP": "#CC79A7",
}
_LEGEND = {axis: f"{axis} collectives" for axis in ("TP", "CP", "FSDP", "DP")}
_LEGEND["EP"] = "EP all-to-alls"
# Each track's offset and height within its row.
_TRACKS = {
    names.COMPUTE: (-0.42, 0.6),
    **dict.fromkeys(names.LINKS.values(), (0.2, 0.1)),
    names.DATA_LINK: (0.32, 0.1),
}
_INCHES_A_ROW = 0.42
_MOST_INCHES = 40


def write_picture(charts: Mapping[str, Chart], path: Path) -> None:
    """Draws `charts`, which are keyed by title. The file's suffix chooses the format."""
    rows = sum(len(chart.rows) for chart in charts.values())
    height = min(1.0 + 0.4 * len(charts) + _INCHES_A_ROW * rows, _MOST_INCHES)
    figure = Figure(figsize=(12, height), layout="constrained")
    panels = figure.subplots(len(charts), sharex=True, squeeze=False)[:, 0]
    shown: set[str] = set()
    for axes, (title, chart) in zip(panels, charts.items(), strict=True):
        shown |= _draw(axes, chart)
        axes.set_title(f"{title}: {chart.seconds * 1e3:,.1f} ms", loc="left", fontsize=11)
    panels[-1].set_xlim(0, 1.005e3 * max(chart.seconds for chart in charts.values()))
    simulated = "" if "measured" in charts else " (simulated)"
    panels[-1].set_xlabel(f"milliseconds{simulated}; white is idle")
    handles = [Patch(color=c, label=_LEGEND.get(k, k)) for k, c in _COLOURS.items() if k in shown]
    figure.legend(
        handles=handles, loc="outside upper center", ncols=len(handles), frameon=False, fontsize=9
    )
    figure.savefig(path, dpi=150)


def _draw(axes: Axes, chart: Chart) -> set[str]:
    """Draws one chart, and returns the categories that it shows."""
    bars = defaultdict(list)
    for span in chart.spans:
        if span.track in _TRACKS:
            bar = 1e3 * span.start, 1e3 * (span.end - span.start)
            bars[span.row, span.track, span.category].append(bar)
    for (row, track, category), extents in bars.items():
        offset, height = _TRACKS[track]
        style: dict[str, Any] = {"facecolors": _COLOURS[category], "linewidth": 0, "snap": False}
        axes.broken_barh(extents, (row + offset, height), rasterized=len(extents) > 500, **style)
    count = len(chart.rows)
    axes.axvline(1e3 * chart.seconds, color="black", linewidth=0.8)
    axes.set_yticks(range(count), chart.rows, fontsize=9)
    axes.set_ylim(count - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)
    return {category for _, _, category in bars}
