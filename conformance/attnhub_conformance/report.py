"""A run's results as text for a terminal, as Markdown and as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import re

from attnhub_conformance.job import Job, Outcome
from attnhub_conformance.reproduction import lines_to_reproduce
from attnhub_conformance.results import LEGEND, Result, Results

SUMMARY_LIMIT = 11_000  # characters, so that the tail of a log holds all of it


def _short(text: str, limit: int) -> str:
    """One printable line, with both ends of what was too long."""
    line = "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
    return line if len(line) <= limit else f"{line[: limit // 2]} ... {line[-(limit // 2) :]}"


def describe_failure(job: Job, outcome: Outcome, tier: str) -> list[str]:
    call = [] if job.case.feature == "random" or not outcome.call else [_short(outcome.call, 300)]
    lines = (_short(outcome.message, 400), *call, *lines_to_reproduce(job, tier))
    return [f"{job.column} {job.case.name}", *(f"  {line}" for line in lines)]


def _describe_group(group: list[Result], tier: str) -> str:
    first, *others = group
    lines = describe_failure(*first, tier)
    if others:
        names = ", ".join(dict.fromkeys(job.case.name for job, _ in others))
        frameworks = " and ".join(sorted({job.framework for job, _ in others}))
        lines.append(f"  {len(others)} more like it, from {frameworks}: {_short(names, 360)}")
    return "\n".join(lines)


def _table(results: Results) -> list[list[str]]:
    rows = [[feature, *map(str, cells.values())] for feature, cells in results.matrix().items()]
    return [["feature", *results.columns], *rows]


def as_text(results: Results) -> str:
    table = _table(results)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    head = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table] + [LEGEND, ""]
    tail = [*(_short(note, 300) for note in results.notes()), results.verdict()]
    room = SUMMARY_LIMIT - len("\n".join(head + tail)) - 100
    groups = [_describe_group(group, results.selection.tier) for group in results.failures()]
    shown = []
    for group in groups:
        if len(group) < room:
            shown.append(group)
            room -= len(group) + 1
    if len(shown) < len(groups):
        shown.append(f"... and {len(groups) - len(shown)} more kinds of failure: --json and --markdown have all")
    return "\n".join(head + shown + tail)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", text)


def as_markdown(results: Results) -> str:
    header, *rows = ("| " + " | ".join(map(_escaped, row)) + " |" for row in _table(results))
    lines = ["# Conformance", "", results.verdict(), "", header, "|" + "---|" * (len(results.columns) + 1), *rows]
    lines += ["", LEGEND, "", *(f"- {_escaped(_short(note, 300))}" for note in results.notes())]
    if failures := [result for group in results.failures() for result in group]:
        lines += ["", "## Failures"]
    for job, outcome in failures:  # indented, as code that no message can close
        lines += ["", *(f"    {line}" for line in describe_failure(job, outcome, results.selection.tier))]
    return "\n".join(lines).rstrip() + "\n"


def _versions() -> dict[str, str]:
    found = {}
    for package in ("attnhub", "torch", "jax", "triton", "hypothesis"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def as_json(results: Results) -> str:
    tier = results.selection.tier
    matrix = {
        feature: {column: {**cell.counts, "worst": cell.worst} for column, cell in cells.items()}
        for feature, cells in results.matrix().items()
    }
    cases = [
        {"case": job.case.name, "backend": job.backend, "framework": job.framework}
        | dataclasses.asdict(outcome)
        | {"reproduce": lines_to_reproduce(job, tier) if outcome.wrong else []}
        for job, outcome in results.outcomes
    ]
    run = {"conforms": results.conforms, "device": results.selection.device, "tier": tier, "seconds": results.seconds}
    return json.dumps(run | {"versions": _versions(), "matrix": matrix, "cases": cases}, indent=1) + "\n"
