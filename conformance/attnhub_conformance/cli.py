"""The command line."""

import argparse
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from attnhub_conformance.pool import run_all
from attnhub_conformance.report import as_json, as_markdown, as_text
from attnhub_conformance.results import Results
from attnhub_conformance.selection import add_options, seconds, select


def _count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return value


def _output(text: str) -> Path:
    """Checked now, so that a run's results are not lost at its end."""
    path = Path(text)
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"{text!r} must be a file in a folder that exists")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not writable")
    return path


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if every chosen backend conforms, else 1. Bad options exit with 2."""
    parser = argparse.ArgumentParser(
        prog="attnhub conformance", description="Checks backends against a float64 oracle, as far as each declares."
    )
    add_options(parser)
    add = parser.add_argument
    add("-j", "--jobs", type=_count, default=min(_cores(), 16), help="worker processes; default: one a core, up to 16")
    add("--deadline", type=seconds, default=math.inf, metavar="SECONDS", help="then stop, and report what was done")
    add("--json", type=_output, metavar="FILE", help="write every outcome, with tracebacks")
    add("--markdown", type=_output, metavar="FILE", help="write the matrix and every failure")
    add("--list", action="store_true", help="name the chosen cases, and run nothing")
    start = time.monotonic()
    options = parser.parse_args(argv)
    selection = select(parser, options)
    if options.list:
        print(*sorted({job.case.name for job in selection.jobs}), sep="\n")
        return 0

    console = Console(stderr=True)
    running = run_all(selection.jobs, options.jobs, options.timeout, options.deadline - (time.monotonic() - start))
    shown = track(
        running, "cases", len(selection.jobs), console=console, transient=True, disable=not console.is_terminal
    )
    outcomes = dict(shown)
    results = Results(selection, [(job, outcomes[job]) for job in selection.jobs], time.monotonic() - start)
    print(as_text(results), flush=True)
    for path, render in ((options.json, as_json), (options.markdown, as_markdown)):
        if path:
            path.write_text(render(results), encoding="utf-8")
    return 0 if results.conforms else 1
