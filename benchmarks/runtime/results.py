"""The tables of one case: times, ratios and memory."""

import statistics
from typing import NamedTuple

from tabulate import tabulate

from benchmarks.harness.timing import Seconds, speedup
from benchmarks.runtime.cases import FLOOR, PEERS, Case, ours


class Results(NamedTuple):
    labels: dict[str, str]
    seconds: Seconds
    peak_bytes: dict[str, int]

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def peers(self) -> list[str]:
        """The floor trains no model, so it is not one."""
        return [name for name in self.seconds if name in PEERS and name != FLOOR]


def _table(rows: list[tuple], headers: tuple[str, ...]) -> str:
    return tabulate(rows, headers, disable_numparse=True) if rows else ""


def times(results: Results) -> str:
    best = min(results.peers() or results.seconds, key=results.median)
    rows = [
        (
            results.labels[name],
            f"{results.median(name):.2f} ({min(own):.2f}-{max(own):.2f})",
            speedup(results.seconds, name, best)[1],
            f"{results.peak_bytes.get(name, 0) / 2**20:.0f}",
        )
        for name, own in results.seconds.items()
    ]
    against = "against the best peer" if results.peers() else "against the fastest"
    columns = 4 if results.peak_bytes else 3
    return _table([row[:columns] for row in rows], ("", "seconds", against, "peak MiB")[:columns])


def ratios(case: Case, results: Results) -> str:
    rows = []
    for title, against, is_cost, fill in case.comparisons:
        own, others = ours(case.layouts[0], fill), [n for n in against if n in results.seconds]
        if own not in results.seconds or not others:
            continue
        other = min(others, key=results.median)
        _, text = speedup(results.seconds, *((other, own) if is_cost else (own, other)))
        rows.append((title, own, results.labels[other], text))
    return _table(rows, ("", "ours", "against", "ratio"))


def memory(case: Case, results: Results) -> str:
    peaks = results.peak_bytes
    plans = [name for name in map(ours, case.layouts) if name in peaks]
    rows = [
        (results.labels[peer], *(f"{peaks[own] / peaks[peer]:.2f}x" for own in plans))
        for peer in results.peers()
    ]
    return _table(rows if plans else [], ("Our peak memory, over that of", *plans))


def tables(case: Case, results: Results) -> str:
    return "\n\n".join(filter(None, (times(results), ratios(case, results), memory(case, results))))
