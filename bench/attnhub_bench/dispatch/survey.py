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
from typing import NamedTuple

from attnhub.dispatch import measurement
from attnhub.dispatch.measurement import Measurement
from attnhub.plugin import Pass
from attnhub_bench.dispatch.shapes import Family, stages
from attnhub_bench.dispatch.surveyor import Settings, Task, serve

COMPILE_SHARE = 0.65  # of the time allowed
GRACE_SHARE = 0.1  # for compiles that are under way by then
SAVE_EVERY_S = 3.0


@dataclass
class Outcome:
    planned: int
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class _Stage(NamedTuple):
    """One of the tasks that make up a family's pass. The worker that gets the first has the kernels for the rest."""

    tasks: Sequence[Task]
    place: int = 0


class _Worker:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, settings))
        self.process.start()
        theirs.close()
        self.stage: _Stage | None = None
        self.adopted: list[_Stage] = []  # the first stages that it has done
        self.later: deque[_Stage] = deque()
        self.calls: deque[int] = deque()  # the place of each call that waits to be timed

    def ask(self, *message: object) -> None:
        with contextlib.suppress(ConnectionError):  # A dead worker is found when its answer is read.
            self.connection.send(message)

    def end(self) -> None:
        self.process.kill()
        self.process.join(10)
        self.connection.close()


def survey(families: Sequence[Family], settings: Settings, size: int, seconds: float, output: Path) -> Outcome:
    """Saves to `output` as it goes. Workloads come first; what does not fit in `seconds` thins every family alike."""
    began = time.monotonic()
    passes: tuple[Pass, ...] = ("forward", "backward")
    queue = deque(
        _Stage([Task(tuple(cases), which) for cases in stages(family)])
        for family in families
        for which in passes[: 1 + family[0].train]
    )
    outcome = Outcome(sum(len(task.cases) for first in queue for task in first.tasks))
    workers: list[_Worker] = []
    try:
        stop_at = began + COMPILE_SHARE * seconds
        _prepare(queue, workers, settings, size, stop_at, stop_at + GRACE_SHARE * seconds, outcome)
        _log(f"{sum(len(worker.calls) for worker in workers)} of {outcome.planned} calls compiled", began)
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
    queue: deque[_Stage],
    workers: list[_Worker],
    settings: Settings,
    size: int,
    stop_at: float,
    give_up_at: float,
    outcome: Outcome,
) -> None:
    while True:
        if time.monotonic() < stop_at:
            _hand_out(queue, workers, settings, size, stop_at)
        busy = {worker.connection: worker for worker in workers if worker.stage}
        if not busy:
            return
        answered = wait(list(busy), min(max(give_up_at - time.monotonic(), 0), 3600))
        for connection, worker in busy.items():
            if answered and connection not in answered:
                continue
            stage, worker.stage = worker.stage, None
            assert stage is not None
            task = stage.tasks[stage.place]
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
                # The kernels of its other families are in the disk cache by now.
                queue.extend(first for first in worker.adopted if first.tasks is not stage.tasks)
            else:
                worker.calls += [stage.place] * calls
                worker.adopted += [] if stage.place else [stage]
                if stage.place + 1 < len(stage.tasks):
                    worker.later.append(stage._replace(place=stage.place + 1))
                outcome.failures += failures


def _hand_out(queue: deque[_Stage], workers: list[_Worker], settings: Settings, size: int, stop_at: float) -> None:
    """Once every family has been begun, each worker goes round its own."""
    while len(workers) < size and sum(not worker.stage for worker in workers) < len(queue):
        workers.append(_Worker(settings))
    for worker in workers:
        if not worker.stage and (waiting := queue or worker.later):
            worker.stage = stage = waiting.popleft()
            worker.ask("prepare", stage.tasks[stage.place], stop_at)


def _time(workers: Sequence[_Worker], deadline: float, outcome: Outcome) -> Iterator[Measurement]:
    """Every family's nth stage comes before any one's next."""
    turns = [worker for worker in workers if worker.calls]
    while turns and time.monotonic() < deadline:
        worker = min(turns, key=lambda worker: worker.calls[0])
        turns.remove(worker)
        worker.ask("time_next")
        if not worker.connection.poll(min(max(deadline - time.monotonic(), 0), 3600)):
            return
        try:
            yield worker.connection.recv()
        except (EOFError, OSError) as error:
            outcome.failures.append(f"A worker was lost while timing, with {len(worker.calls)} calls to go: {error!r}")
            continue
        worker.calls.popleft()
        if worker.calls:
            turns.append(worker)


def _log(text: str, began: float) -> None:
    print(f"{time.monotonic() - began:5.0f} s  {text}", file=sys.stderr, flush=True)
