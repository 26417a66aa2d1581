"""Writes timelines in the Trace Event format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from optimus_fx.report.spans import COMPUTE, Chart


def write_trace(charts: Mapping[str, Chart], path: Path) -> None:
    """Writes each row of each chart as a process, with a thread for compute and for each link."""
    with path.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for index, event in enumerate(_events(charts)):
            file.write(("," if index else "") + "\n" + json.dumps(event))
        file.write("\n]}\n")


def _events(charts: Mapping[str, Chart]) -> Iterator[dict[str, object]]:
    first = 1
    threads: dict[tuple[int, str], int] = {}
    for title, chart in charts.items():
        for row, row_name in enumerate(chart.rows):
            name = f"{title}, {row_name}"
            yield {"ph": "M", "name": "process_name", "pid": first + row, "args": {"name": name}}
        for span in sorted(chart.spans, key=lambda span: span.track != COMPUTE):
            process = first + span.row
            is_new = (process, span.track) not in threads
            thread = threads.setdefault((process, span.track), len(threads) + 1)
            where = {"pid": process, "tid": thread}
            if is_new:
                yield {"ph": "M", "name": "thread_name", **where, "args": {"name": span.track}}
            # Whole nanoseconds, or rounding would make neighbours overlap.
            start, end = round(1e9 * span.start), round(1e9 * span.end)
            times = {"ts": start / 1e3, "dur": max(end - start - 1, 0) / 1e3}
            described = {"name": span.name, "cat": span.category, "args": {"kernels": span.detail}}
            yield {"ph": "X", **where, **times, **described}
        first += len(chart.rows)
