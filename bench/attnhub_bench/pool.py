"""Runs jobs in worker processes: all compile at once, and each is timed alone.

A worker that has compiled and checked its job waits for a turn. For that turn every other worker is stopped with
SIGSTOP, so the GPU and the cores are idle, and no worker ever holds more than one job that a crash could lose.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait

from attnhub_bench.jobs import Job
from attnhub_bench.results import Row
from attnhub_bench.worker import KERNEL_PATIENCE_S, READY, Settings

SETTLE_S = 0.035  # for the stopped workers' last kernels to end. The timed worker waits for any that take longer.
TURN_LIMIT_S = 20.0  # on a GPU, where a turn takes a fraction of a second


class _Worker:
    """A process, in a group of its own so that signals reach the compilers it starts."""

    def __init__(self, device: str) -> None:
        self.connection, theirs = Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `kill`)
        self.job: Job | None = None
        self.due = math.inf
        # The workers already fill the cores; pools of their own would only multiply the imports.
        single = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"} if device == "cuda" else {}
        single |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # They share the GPU too.
        self.process = subprocess.Popen(
            [sys.executable, "-c", "from attnhub_bench.worker import main; main()", str(theirs.fileno())],
            env=os.environ | single | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # a dead worker is found when its connection is read
            self.connection.send(message)

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self) -> str:
        """End the process and return the last of its output."""
        self.signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.connection.close()
        with self.log:
            self.log.seek(0)
            return self.log.read()[-3000:].decode(errors="replace")


class Pool:
    def __init__(self, settings: Settings, size: int, timeout_s: float, report: Callable[[Job, Row], None]) -> None:
        """`timeout_s` limits a job's compiling and checking. `report` gets each job's row, and any later one."""
        self._settings, self._size, self._timeout_s, self._report = settings, size, timeout_s, report
        self._workers: list[_Worker] = []
        self._queue: deque[Job] = deque()
        self._ready: deque[_Worker] = deque()
        self._timed: dict[Job, float] = {}
        self._short_of_memory: set[Job] = set()
        self._rested_at = 0.0

    def run(self, jobs: Iterable[Job], deadline: float = math.inf) -> None:
        """Return when every job has a row, or at `deadline` on the monotonic clock."""
        self._queue.extend(sorted(jobs, key=lambda job: job.urgency, reverse=True))
        try:
            while time.monotonic() < deadline and self._hand_out():
                busy = {worker.connection: worker for worker in self._workers if worker.job}
                answered = wait(list(busy), timeout=0.02)
                for connection, worker in busy.items():
                    if connection in answered:
                        self._receive(worker)
                    elif time.monotonic() > worker.due:
                        self._lose(worker, hung=True)
                if self._ready and time.monotonic() >= self._rested_at:
                    self._give_turn(self._ready.popleft(), deadline)
        finally:
            for worker in self._workers:  # all at once, since each takes a while to release the GPU
                worker.signal(signal.SIGKILL)
            while self._workers:
                self._workers.pop().kill()

    def _hand_out(self) -> bool:
        """Give queued jobs to idle or new workers, and say whether any work is left."""
        while self._queue:
            worker = next((worker for worker in self._workers if not worker.job), None)
            if worker is None:
                if len(self._workers) == self._size:
                    break
                self._workers.append(worker := _Worker(self._settings.device))
            worker.job, worker.due = self._queue.popleft(), time.monotonic() + self._timeout_s
            worker.send((worker.job, self._settings))
        return any(worker.job for worker in self._workers)

    def _receive(self, worker: _Worker) -> None:
        try:
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            self._lose(worker, hung=False)
            return
        worker.due = math.inf
        if message == READY:
            self._ready.append(worker)
            return
        (row, reusable), job = message, worker.job
        assert job is not None
        worker.job = None
        if not reusable:
            self._retire(worker)
        if row.status == "ok":
            self._timed[job] = time.monotonic()
        if row.status == "out of memory" and job not in self._short_of_memory:  # its neighbours may have been the cause
            self._short_of_memory.add(job)
            self._queue.append(job)
        if row.status == "hung":
            self._repeat_since(time.monotonic() - KERNEL_PATIENCE_S - 1)
        self._report(job, row)

    def _repeat_since(self, moment: float) -> None:
        """Stopping a process does not stop its kernel, so what was timed beside an endless one is timed again."""
        for job in [job for job, ended in self._timed.items() if ended >= moment]:
            del self._timed[job]
            self._queue.appendleft(job)
            self._report(job, job.row("unfinished"))

    def _give_turn(self, worker: _Worker, deadline: float) -> None:
        on_gpu = self._settings.device == "cuda"
        others = [other for other in self._workers if other is not worker]
        paused_at = time.monotonic()
        for other in others:
            other.signal(signal.SIGSTOP)
        time.sleep(SETTLE_S * on_gpu)
        began = time.monotonic()
        limit = min(self._timeout_s, TURN_LIMIT_S) if on_gpu else self._timeout_s
        worker.send(READY)
        answered = worker.connection.poll(max(min(limit, deadline - began), 0))
        ended = time.monotonic()
        for other in others:
            other.signal(signal.SIGCONT)
            other.due += ended - paused_at
        if answered:
            self._receive(worker)
        elif ended < deadline:
            self._lose(worker, hung=True)
        # A GPU lowers its clock under sustained load. It rests as long as it worked, so no turn pays for the last.
        self._rested_at = ended + min(ended - began, 0.5) * on_gpu

    def _retire(self, worker: _Worker) -> str:
        self._workers.remove(worker)
        if worker in self._ready:
            self._ready.remove(worker)
        return worker.kill()

    def _lose(self, worker: _Worker, *, hung: bool) -> None:
        job, output = worker.job, self._retire(worker)
        assert job is not None
        if hung:
            self._report(job, job.row("hung", "its worker gave no answer within the time limit", detail=output))
        else:
            self._report(
                job, job.row("crashed", f"its worker ended with status {worker.process.returncode}", detail=output)
            )
