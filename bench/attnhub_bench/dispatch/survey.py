"""Times every candidate of many calls: all workers compile at once, then each times alone on an idle device."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from attnhub.dispatch import measurement
from attnhub.dispatch.measurement import Measurement
from attnhub.plugin import Pass
from attnhub_bench.dispatch.shapes import Family
from attnhub_bench.dispatch.surveyor import Settings, Task, serve

COMPILE_SHARE = 0.65  # of the time allowed
GRACE_SHARE = 0.1  # for compiles that are under way by then
SAVE_EVERY_S = 3.0


@dataclass
class Outcome:
    planned: int
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, settings))
        self.process.start()
        theirs.close()
        self.task: Task | None = None
        self.done: list[Task] = []
        self.calls = 0

    def ask(self, *message: object) -> None:
        with contextlib.suppress(ConnectionError):  # A dead worker is found when its answer is read.
            self.connection.send(message)

    def end(self) -> None:
        self.process.kill()
        self.process.join(10)
        self.connection.close()


def survey(families: Sequence[Family], settings: Settings, size: int, seconds: float, output: Path) -> Outcome:
    """Saves to `output` as it goes. What is not timed within `seconds` is left out, the last families first."""
    began = time.monotonic()
    passes: tuple[Pass, ...] = ("forward", "backward")
    tasks = [Task(tuple(family), which) for family in families for which in passes[: 1 + family[0].train]]
    outcome = Outcome(sum(len(task.cases) for task in tasks))
    workers: list[_Worker] = []
    try:
        stop_at = began + COMPILE_SHARE * seconds
        _prepare(deque(tasks), workers, settings, size, stop_at, stop_at + GRACE_SHARE * seconds, outcome)
        _log(f"{sum(worker.calls for worker in workers)} of {outcome.planned} calls compiled", began)
        saved_at = time.monotonic()
        for result in _time(workers, began + seconds, outcome):
            outcome.measurements.append(result)
            if time.monotonic() > saved_at + SAVE_EVERY_S:
                measurement.write(output, outcome.measurements)
                saved_at = time.monotonic()
        _log(f"{len(outcome.measurements)} of {outcome.planned} calls timed", began)
    finally:
        if outcome.measurements:
            measurement.write(output, outcome.measurements)
        for worker in workers:  # all at once, since each takes a while to release the GPU
            worker.process.kill()
        for worker in workers:
            worker.end()
    return outcome


def _prepare(
    queue: deque[Task],
    workers: list[_Worker],
    settings: Settings,
    size: int,
    stop_at: float,
    give_up_at: float,
    outcome: Outcome,
) -> None:
    while True:
        while queue and time.monotonic() < stop_at:
            if all(worker.task for worker in workers):
                if len(workers) == size:
                    break
                workers.append(_Worker(settings))
            idle = next(worker for worker in workers if worker.task is None)
            idle.task = queue.popleft()
            idle.ask("prepare", idle.task, stop_at)
        busy = {worker.connection: worker for worker in workers if worker.task}
        if not busy:
            return
        answered = wait(list(busy), min(max(give_up_at - time.monotonic(), 0), 3600))
        for connection, worker in busy.items():
            if answered and connection not in answered:
                continue
            task, worker.task = worker.task, None
            assert task is not None
            try:
                if not answered:
                    raise TimeoutError("it was still compiling at the deadline")
                calls, failures = connection.recv()
            except (EOFError, OSError) as error:
                outcome.failures.append(
                    f"A worker was lost in the {task.which} pass of {task.cases[0].name}: {error!r}"
                )
                worker.end()
                workers.remove(worker)
                queue.extend(worker.done)  # Their kernels are in the disk cache by now.
            else:
                worker.calls += calls
                worker.done.append(task)
                outcome.failures += failures


def _time(workers: Sequence[_Worker], deadline: float, outcome: Outcome) -> Iterator[Measurement]:
    """Workers take turns, so that a deadline thins every worker's share and wipes out none."""
    turns = deque(worker for worker in workers if worker.calls)
    while turns and time.monotonic() < deadline:
        worker = turns.popleft()
        worker.ask("time_next")
        if not worker.connection.poll(min(max(deadline - time.monotonic(), 0), 3600)):
            return
        try:
            yield worker.connection.recv()
        except (EOFError, OSError) as error:
            outcome.failures.append(f"A worker was lost while timing, with {worker.calls} calls to go: {error!r}")
            continue
        worker.calls -= 1
        if worker.calls:
            turns.append(worker)


def _log(text: str, began: float) -> None:
    print(f"{time.monotonic() - began:5.0f} s  {text}", file=sys.stderr, flush=True)
