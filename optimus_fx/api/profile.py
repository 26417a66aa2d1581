"""What `step(batch, profile=True)` measured."""

import os
from pathlib import Path

from optimus_fx.cost.timings_file import write_timings
from optimus_fx.report.measured import measured_chart
from optimus_fx.report.spans import chart_of
from optimus_fx.report.table import table
from optimus_fx.report.timelines import export_charts
from optimus_fx.runtime.timing.profiling import Measured
from optimus_fx.runtime.timing.stragglers import Straggler


class Profile:
    """Made by `CompiledModel.profile`. Printing it gives the summary."""

    def __init__(self, measured: Measured, rank: int) -> None:
        self._measured, self._rank = measured, rank

    @property
    def step_seconds(self) -> float:
        """The slowest rank's step time, without tracing, scheduling and the optimizer."""
        return self._measured.seconds

    @property
    def tokens_per_second(self) -> float:
        """The throughput of all replicas, padding included."""
        return self._measured.tokens / self._measured.seconds

    @property
    def mfu(self) -> float:
        return self._measured.mfu

    @property
    def stragglers(self) -> list[Straggler]:
        """The slow ranks and links. Each has `ranks` (two for a link) and a `reason`."""
        return self._measured.stragglers

    def table(
        self,
        rank: int | None = None,
        *,
        view: str | None = None,
        part: str | None = None,
        microbatch: int | None = None,
    ) -> str:
        """As `CompiledModel.table`, with measured times, for the ranks of this replica."""
        return table(self._measured.step, self._rank, rank, view, part, microbatch, self._measured)

    def export_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes this replica's predicted and measured step, in the formats of `Explanation`."""
        predicted = chart_of(self._measured.step.timeline)
        export_charts(
            {"predicted": predicted, "measured": measured_chart(self._measured)}, Path(path)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the measured times, for `compile(model, plan, profile=path)` to start from."""
        write_timings(self._measured.timings, Path(path))

    def __repr__(self) -> str:
        return self.table()
