"""A run's rows by line and contender, and the ratios between contenders."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnhub_bench.cases import Pass
from attnhub_bench.contenders.own import OWN
from attnhub_bench.results import FAILURES, Row

Line = tuple[str, Pass]  # a case and a pass
Metric = Callable[[Row], float]


def device_us(row: Row) -> float:
    return row.device_us or 0


def host_us(row: Row) -> float:
    return row.host_us or 0


class Comparison:
    """Lines and contenders keep the run's order, but that `ours` begins with the leading contender."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.variants: dict[Line, dict[str, list[Row]]] = {}
        for row in rows:
            self.variants.setdefault((row.case, row.pass_), {}).setdefault(row.contender, []).append(row)
        self.best = {
            line: {name: min(variants, key=_rank) for name, variants in by_name.items()}
            for line, by_name in self.variants.items()
        }
        own = {row.contender: row.own for row in rows}
        self.names, self.peers = list(own), [name for name in own if not own[name]]
        self.ours = sorted((name for name in own if own[name]), key=lambda name: name != OWN)

    def least(self, names: Sequence[str], metric: Metric = device_us) -> dict[Line, float]:
        """The best of these contenders, on each line where one is correct."""
        found = {
            line: [metric(row) for name, row in best.items() if name in names and row.status == "ok"]
            for line, best in self.best.items()
        }
        return {line: min(values) for line, values in found.items() if values}

    def ratios(self, names: Sequence[str], base: str, metric: Metric = device_us) -> dict[Line, float]:
        """The best of `names` over `base`."""
        below = self.least([base], metric)
        return {line: above / below[line] for line, above in self.least(names, metric).items() if line in below}

    def speedups(self) -> dict[Line, float]:
        """The best peer's device time over the leading contender's."""
        return self.ratios(self.peers, self.ours[0]) if self.ours else {}


def _rank(row: Row) -> tuple[bool, bool, float]:
    """The fastest correct variant comes first, or else the one that says most about why there is none."""
    return row.status != "ok", row.status not in FAILURES, device_us(row)
