"""A run as tables: a line for each case and pass, a column for each contender, and ratios to attnhub."""

from __future__ import annotations

import math
import statistics
import textwrap
from collections import Counter

from attnhub_bench.cases import PASSES, load_cases
from attnhub_bench.comparison import Comparison, Line, Metric, device_us, host_us
from attnhub_bench.contenders.doors import DOORS
from attnhub_bench.contenders.own import AUTO, OWN
from attnhub_bench.drawn import PREFIX as DRAWN
from attnhub_bench.results import FAILURES, Results, Row
from attnhub_bench.tables import render

METRICS: dict[str, tuple[str, Metric]] = {
    "device": ("device time, us", device_us),
    "host": ("host time, us", host_us),
    "memory": ("extra memory, MiB", lambda row: math.nan if row.extra_bytes is None else row.extra_bytes / 2**20),
}
SHORT_STATUS = {"unsupported": "-", "not installed": "absent", "unfinished": "...", "out of memory": "OOM"}
NAMED_RATIOS = ("flex", "fa2")
MOST_FAILURES_LISTED = 10
SLOW = 0.9
WIDTH = 120


def format_report(results: Results, metric: str = "device", *, markdown: bool = False) -> str:
    run, on_device = Comparison(results.rows), metric == "device"
    table = _table(run, metric, markdown, floors=on_device and "H100" in results.machine["name"])
    parts = [_heading(results, METRICS[metric][0]), table]
    if on_device:
        parts += [*_headline(run), *_doors(run, markdown)]
    parts += _notes(results, table, markdown)
    if on_device and run.ours and any(case.startswith(DRAWN) for case, _ in run.best):
        parts.append(_slow_cases(run))
    return ("\n\n" if markdown else "\n").join(parts)


def _table(run: Comparison, metric: str, markdown: bool, *, floors: bool) -> str:
    value, choosers = METRICS[metric][1], [name for name in run.names if name in (OWN, AUTO)]
    ratios = {} if metric == "memory" else _ratio_columns(run, value)
    lines = []
    for line, best in run.best.items():
        cells = [_cell(best[name], run.variants[line][name], value) for name in run.names]
        floor = best[run.names[0]].floor_us
        cells += ["" if floor is None else _number(floor)] * floors
        cells += [f"{column[line]:.2f}" if line in column else "" for column in ratios.values()]
        lines.append([*line, *cells, *(best[name].ran for name in choosers)])
    for pass_ in PASSES:
        columns = [[ratio for line, ratio in column.items() if line[1] == pass_] for column in ratios.values()]
        if any(columns):
            means = [f"{statistics.geometric_mean(column):.2f}" if column else "" for column in columns]
            lines.append(["geometric mean", pass_, *[""] * (len(run.names) + floors), *means, *[""] * len(choosers)])
    header = ["case", "pass", *run.names, *["floor"] * floors, *ratios, *(f"{name} ran" for name in choosers)]
    return render(header, lines, labels=2, markdown=markdown)


def _ratio_columns(run: Comparison, value: Metric) -> dict[str, dict[Line, float]]:
    columns = {f"best/{name}": run.ratios(run.peers, name, value) for name in run.ours if run.peers}
    pairs = [(name, leader) for leader in run.ours[:1] for name in NAMED_RATIOS if name in run.peers]
    pairs += [(name, f"jax:{name}") for name in run.names if f"jax:{name}" in run.names]
    return columns | {f"{name}/{base}": run.ratios([name], base, value) for name, base in pairs}


def _doors(run: Comparison, markdown: bool) -> list[str]:
    doors, eager = [name for name in run.names if name in DOORS], run.least([AUTO], host_us)
    if not (doors and eager):
        return []

    def column(door: str) -> dict[Line, str]:
        host = run.least([door], host_us)
        return {line: f"{x:.2f}x {host[line] - eager[line]:+6.1f}" for line, x in run.ratios([door], AUTO).items()}

    columns = [column(door) for door in doors]
    lines = [[*line, _number(host), *(one.get(line, "") for one in columns)] for line, host in eager.items()]
    title = f"Each door's device time over {AUTO}'s, and the us of host time that it adds:"
    return [title, render(["case", "pass", f"{AUTO} host", *doors], lines, labels=2, markdown=markdown)]


def _headline(run: Comparison) -> list[str]:
    """A pass is left out unless every headline case has a ratio: a mean over some would pass for the whole."""
    cases, ratios = [name for name, case in load_cases().items() if case.headline], run.speedups()
    means = ", ".join(
        f"{statistics.geometric_mean(ratios[case, pass_] for case in cases):.2f} {pass_}"
        for pass_ in PASSES
        if all((case, pass_) in ratios for case in cases)
    )
    return [f"Geometric mean of best/{run.ours[0]} over the {len(cases)} headline cases: {means}."] if means else []


def _slow_cases(run: Comparison) -> str:
    """The slowest first, after those that a peer ran and attnhub could not."""
    leader = run.ours[0]
    rows = [run.best[line][leader] for line in run.least(run.peers)]
    lost = [f"{row.case} {row.pass_} ({row.status})" for row in rows if row.status not in ("ok", "unfinished")]
    ratios = sorted((ratio, *line) for line, ratio in run.speedups().items())
    slow = lost + [f"{case} {pass_} ({ratio:.2f})" for ratio, case, pass_ in ratios if ratio < SLOW]
    count = f"{leader} is under {SLOW}x the best peer on {len(slow)} of {len(lost) + len(ratios)} lines compared"
    return f"{count}: {', '.join(slow)}" if slow else f"{count}."


def _cell(row: Row, variants: list[Row], value: Metric) -> str:
    if row.status != "ok":
        return SHORT_STATUS.get(row.status, row.status)
    marks = "~" * row.host_bound + "?" * any(other.status == "unfinished" for other in variants)
    return marks + _number(value(row))


def _number(value: float) -> str:
    return "unseen" if math.isnan(value) else f"{value:.{0 if value >= 100 else 1}f}"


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
    if doubtful := [row for row in results.rows if row.status == "ok" and row.note]:
        notes.append(f"In doubt: {'; '.join(f'{x.contender} {x.case} {x.pass_}: {x.note}' for x in doubtful)}.")
    failures = sorted((row for row in results.rows if row.status in FAILURES), key=lambda row: not row.own)
    for row in failures[:MOST_FAILURES_LISTED]:
        note = f"{row.contender} ({row.variant}) {row.case} {row.pass_}: {row.status}: {row.note}"
        notes.append(note if markdown else note[:WIDTH])
    if len(failures) > MOST_FAILURES_LISTED:
        notes.append(f"{len(failures) - MOST_FAILURES_LISTED} more failures are in the JSON.")
    return notes
