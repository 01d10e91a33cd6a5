"""How far the dispatcher's choice lies behind the best candidate, judged from saved times alone."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from attnhub.dispatch.distance import family
from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.prediction import predict
from attnhub.dispatch.table import Table
from attnhub_bench.tables import render

MEAN_TARGET, WORST_TARGET = 0.05, 0.25
SHOWN = 12


class Regret(NamedTuple):
    timed: Measurement
    chosen: str
    basis: str
    expected_us: float

    @property
    def best(self) -> str:
        return min(self.timed.times, key=self.timed.times.__getitem__)

    @property
    def behind(self) -> float:
        return self.timed.times[self.chosen] / self.timed.times[self.best] - 1


def regrets(timed: Sequence[Measurement], shipped: Sequence[Sequence[Measurement]]) -> list[Regret]:
    """Each call is left out of the shipped measurements, so those can be scored against themselves."""
    whole = [Table(source) for source in shipped]
    measured = {one.profile for source in shipped for one in source}
    found = []
    for one in timed:
        tables = whole
        if one.profile in measured or one.profile.twin in measured:
            tables = [Table(_others(one, source)) for source in shipped]
        estimates = {label: time for label, time in one.estimates.items() if label in one.times}
        if estimates:
            predictions = predict(one.profile, one.device.cores, estimates, Table(), tables)
            label, prediction = min(predictions.items(), key=lambda item: item[1].cost)
            found.append(Regret(one, label, prediction.basis, prediction.microseconds))
    return found


def _others(one: Measurement, source: Sequence[Measurement]) -> list[Measurement]:
    same = one.profile, one.profile.twin
    return [other for other in source if family(other.profile) == family(one.profile) and other.profile not in same]


def meets_target(found: Sequence[Regret]) -> bool:
    behind = [regret.behind for regret in found]
    return bool(behind) and statistics.fmean(behind) <= MEAN_TARGET and max(behind) < WORST_TARGET


def format_regrets(found: Sequence[Regret]) -> str:
    """The worst calls, then a line for each pass."""
    header = ["call", "chosen", "basis", "best", "expected us", "chosen us", "best us", "behind"]
    worst = sorted(found, key=lambda regret: regret.behind, reverse=True)[:SHOWN]
    lines = [render(header, [_row(regret) for regret in worst], labels=4), ""]
    for which in ("forward", "backward"):
        if behind := [regret.behind for regret in found if regret.timed.profile.which == which]:
            lines.append(f"{which}: {len(behind)} calls, mean {statistics.fmean(behind):.1%}, worst {max(behind):.1%}")
    verdict = "met" if meets_target(found) else "MISSED"
    return "\n".join([*lines, f"target (mean within {MEAN_TARGET:.0%}, worst under {WORST_TARGET:.0%}): {verdict}"])


def _row(regret: Regret) -> list[str]:
    p, times = regret.timed.profile, regret.timed.times
    sizes = f"b={p.b} h={p.hq}/{p.hk} d={p.d} q={p.q_len} kv={p.kv_len} keys={p.keys}"
    uses = [feature for feature in p.features if feature not in ("lse", "grouped_heads")]
    microseconds = [f"{time:.1f}" for time in (regret.expected_us, times[regret.chosen], times[regret.best])]
    call = " ".join([p.which, p.dtype, sizes, *uses])
    return [call, regret.chosen, regret.basis, regret.best, *microseconds, f"{regret.behind:.1%}"]
