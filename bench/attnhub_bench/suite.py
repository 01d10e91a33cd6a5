"""A whole run: jobs in, a progress bar and a growing JSON file meanwhile, results out."""

from __future__ import annotations

import math
import os
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from attnhub_bench.jobs import Job
from attnhub_bench.pool import Pool
from attnhub_bench.results import Results, Row, describe_machine
from attnhub_bench.worker import Settings

GPU_BYTES_A_WORKER = 4.5 * 2**30  # a CUDA context, and a large case's tensors and scratch
LOG_EVERY_S = 20


def default_workers(device: str) -> int:
    if device == "cpu":
        return 1  # nothing compiles
    fit = int(torch.cuda.get_device_properties(0).total_memory / GPU_BYTES_A_WORKER)
    return max(min(len(os.sched_getaffinity(0)), fit), 1)


def run_suite(
    planned: dict[Job, Row],
    settings: Settings,
    *,
    workers: int,
    timeout_s: float,
    deadline_s: float = math.inf,
    output: Path | None = None,
) -> Results:
    """Run the planned jobs that are unfinished. Ctrl-C ends the run as the deadline does."""
    began = logged = time.monotonic()
    rows = dict(planned)
    jobs = [job for job, row in rows.items() if row.status == "unfinished"]
    results = Results(describe_machine(settings.device), [])
    console = Console(stderr=True)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))

    def save() -> None:
        results.rows, results.elapsed_s = list(rows.values()), time.monotonic() - began
        if output:
            results.save(output)

    def report(job: Job, row: Row) -> None:
        nonlocal logged
        rows[job] = row
        save()
        done = sum(rows[job].status != "unfinished" for job in jobs)
        progress.update(task, completed=done, description=f"{row.case} {row.pass_} {row.contender}: {row.status}")
        if not console.is_terminal and time.monotonic() > logged + LOG_EVERY_S:
            logged = time.monotonic()
            console.print(f"{done} of {len(jobs)} jobs in {results.elapsed_s:.0f} s")

    save()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("compiling", total=len(jobs))
        try:
            Pool(settings, workers, timeout_s, report).run(jobs, began + deadline_s)
        except KeyboardInterrupt:
            console.print("interrupted")
    save()
    return results
