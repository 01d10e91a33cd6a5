"""A run as one table: a line for each case and pass, a column for each contender, and ratios to attnhub."""

from __future__ import annotations

import statistics
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable

from attnhub_bench.cases import Pass, load_cases
from attnhub_bench.contenders.own import AUTO, OWN
from attnhub_bench.drawn import PREFIX as DRAWN
from attnhub_bench.results import FAILURES, Results, Row
from attnhub_bench.tables import render

METRICS: dict[str, tuple[str, Callable[[Row], float]]] = {
    "device": ("device time, us", lambda row: row.device_us or 0),
    "host": ("host time, us", lambda row: row.host_us or 0),
    "memory": ("extra memory, MiB", lambda row: (row.extra_bytes or 0) / 2**20),
}
SHORT_STATUS = {"unsupported": "-", "not installed": "absent", "unfinished": "...", "out of memory": "OOM"}
NAMED_RATIOS = ("flex", "fa2")
MOST_FAILURES_LISTED = 10
SLOW = 0.9
WIDTH = 120


def best_variant(rows: list[Row]) -> Row:
    """The fastest correct row, or else the one that says most about why there is none."""
    return min(rows, key=lambda row: (row.status != "ok", row.status not in FAILURES, row.device_us or 0))


def leading_contender(results: Results) -> str | None:
    return next(iter(_own_contenders(results)), None)


def speedups(results: Results) -> dict[Pass, dict[str, float]]:
    """The best peer's time over that of attnhub's leading contender, by pass and case, where both have one."""
    leader = leading_contender(results)
    times: dict[tuple[Pass, str, bool], list[float]] = defaultdict(list)
    for row in results.rows:
        if row.status == "ok" and row.device_us and (row.contender == leader or not row.own):
            times[row.pass_, row.case, row.own].append(row.device_us)
    ratios: dict[Pass, dict[str, float]] = {}
    for (pass_, case, own), ours in times.items():
        if own and (theirs := times.get((pass_, case, False))):
            ratios.setdefault(pass_, {})[case] = min(theirs) / min(ours)
    return ratios


def _own_contenders(results: Results) -> list[str]:
    return sorted(dict.fromkeys(row.contender for row in results.rows if row.own), key=lambda name: name != OWN)


def format_report(results: Results, metric: str = "device", *, markdown: bool = False) -> str:
    title, value = METRICS[metric]
    grid: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in results.rows:
        grid[row.case, row.pass_][row.contender].append(row)
    names = list(dict.fromkeys(row.contender for row in results.rows))
    peers = list(dict.fromkeys(row.contender for row in results.rows if not row.own))
    ours = _own_contenders(results)
    choosers = [name for name in names if name in (OWN, AUTO)]
    floors = ["floor"] * (metric == "device" and "H100" in results.machine["name"])
    # Each ratio's heading: the contenders whose best is its numerator, and its denominator.
    against: dict[str, tuple[list[str], str]] = {}
    if ours and peers:
        against |= {f"best/{name}": (peers, name) for name in ours}
        against |= {f"{name}/{ours[0]}": ([name], ours[0]) for name in NAMED_RATIOS if name in peers}
    against |= {f"{name}/jax:{name}": ([name], f"jax:{name}") for name in names if f"jax:{name}" in names}
    if metric == "memory":
        against = {}

    lines = []
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (case, pass_), variants in grid.items():
        chosen = {name: best_variant(variants[name]) for name in names}
        values = {name: value(row) for name, row in chosen.items() if row.status == "ok"}
        line = [case, pass_, *(_cell(chosen[name], variants[name], value) for name in names)]
        floor = chosen[names[0]].floor_us
        line += ["" if floor is None else _number(floor) for _ in floors]
        for label, (group, base) in against.items():
            theirs = [values[name] for name in group if name in values]
            if theirs and base in values:
                ratios[pass_][label].append(min(theirs) / values[base])
                line.append(f"{ratios[pass_][label][-1]:.2f}")
            else:
                line.append("")
        lines.append(line + [chosen[name].ran for name in choosers])
    for pass_, columns in ratios.items():
        means = [f"{statistics.geometric_mean(columns[label]):.2f}" if columns[label] else "" for label in against]
        lines.append(["geometric mean", pass_, *[""] * len(names + floors), *means, *[""] * len(choosers)])

    header = ["case", "pass", *names, *floors, *against, *(f"{name} ran" for name in choosers)]
    table = render(header, lines, labels=2, markdown=markdown)
    headline = _headline(results) if metric == "device" else []
    parts = [_heading(results, title), table, *headline, *_notes(results, table, markdown)]
    if metric == "device" and ours and any(case.startswith(DRAWN) for case, _ in grid):
        parts.append(_slow_cases(results))
    return ("\n\n" if markdown else "\n").join(parts)


def _headline(results: Results) -> list[str]:
    """A pass is left out unless every headline case has a ratio: a mean over some would pass for the whole."""
    cases = [name for name, case in load_cases().items() if case.headline]
    means = ", ".join(
        f"{statistics.geometric_mean(ratios[case] for case in cases):.2f} {pass_}"
        for pass_, ratios in speedups(results).items()
        if ratios.keys() >= set(cases)
    )
    label = f"Geometric mean of best/{leading_contender(results)} over the {len(cases)} headline cases"
    return [f"{label}: {means}."] if means else []


def _slow_cases(results: Results) -> str:
    """The slowest first, after those that a peer ran and attnhub could not."""
    leader = leading_contender(results)
    by_peers = {(row.case, row.pass_) for row in results.rows if row.status == "ok" and not row.own}
    lost = [
        f"{row.case} {row.pass_} ({row.status})"
        for row in results.rows
        if row.contender == leader and row.status not in ("ok", "unfinished") and (row.case, row.pass_) in by_peers
    ]
    ratios = sorted((ratio, case, pass_) for pass_, one in speedups(results).items() for case, ratio in one.items())
    slow = lost + [f"{case} {pass_} ({ratio:.2f})" for ratio, case, pass_ in ratios if ratio < SLOW]
    count = f"{leader} is under {SLOW}x the best peer on {len(slow)} of {len(lost) + len(ratios)} lines compared"
    return f"{count}: {', '.join(slow)}" if slow else f"{count}."


def _cell(row: Row, variants: list[Row], value: Callable[[Row], float]) -> str:
    if row.status != "ok":
        return SHORT_STATUS.get(row.status, row.status)
    marks = "~" * row.host_bound + "?" * any(other.status == "unfinished" for other in variants)
    return marks + _number(value(row))


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1}f}"


def _heading(results: Results, title: str) -> str:
    machine = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if name != "numpy")
    return textwrap.fill(f"{title}; {machine['name']}, {machine['date'][:10]}; {versions}", WIDTH)


def _notes(results: Results, table: str, markdown: bool) -> list[str]:
    counts = Counter(row.status for row in results.rows)
    notes = [", ".join(f"{count} {status}" for status, count in counts.items()) + f", in {results.elapsed_s:.0f} s."]
    legend = {
        " - ": "- unsupported",
        "...": "... unfinished",
        "?": "? another variant is unfinished",
        "~": "~ the device waited for the host",
    }
    if used := [meaning for mark, meaning in legend.items() if mark in table.replace("\n", " \n") + " "]:
        notes.append("Marks: " + "; ".join(used) + ".")
    failures = sorted((row for row in results.rows if row.status in FAILURES), key=lambda row: not row.own)
    for row in failures[:MOST_FAILURES_LISTED]:
        note = f"{row.contender} ({row.variant}) {row.case} {row.pass_}: {row.status}: {row.note}"
        notes.append(note if markdown else note[:WIDTH])
    if len(failures) > MOST_FAILURES_LISTED:
        notes.append(f"{len(failures) - MOST_FAILURES_LISTED} more failures are in the JSON.")
    return notes
