"""A process that runs jobs, so that a crash, a hang or a device fault costs one case and no more."""

import contextlib
import faulthandler
import multiprocessing
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path

from attnhub_conformance.drivers import load_driver
from attnhub_conformance.job import Job, Outcome, environment, run


def _serve(connection: Connection) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this process
    while True:
        try:
            job: Job = connection.recv()
        except EOFError:
            return
        outcome = run(job)
        connection.send((outcome, (outcome.wrong and not _recovered(job)) or _crowded()))


def _crowded() -> bool:
    """JAX keeps every program that it compiles for a CPU in mappings of its own, and Linux allows a process 65,530."""
    maps = Path("/proc/self/maps")
    return maps.exists() and maps.read_bytes().count(b"\n") > 40_000


def _recovered(job: Job) -> bool:
    """A failure amid streams, graphs or devices may leave any of them changed, so that is never trusted."""
    try:
        return not job.case.gpus and load_driver(job.framework, job.device).healthy()
    except Exception:
        return False


class Worker:
    """Runs one job at a time. Its process serves one framework, and is replaced whenever it must be."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.job: Job | None = None  # the latest
        self.due = 0.0  # by `time.monotonic`
        self.connection: Connection
        self._process: multiprocessing.process.BaseProcess | None = None

    def send(self, job: Job) -> None:
        same_place = self.job is not None and (self.job.framework, self.job.device) == (job.framework, job.device)
        if not (same_place and self._process is not None and self._process.is_alive()):
            self.stop()
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            with environment(job.device):
                self._process.start()
            theirs.close()
        self.job, self.due = job, time.monotonic() + self.timeout
        with contextlib.suppress(OSError):  # `receive` reports a process that is gone
            self.connection.send(job)

    def receive(self) -> Outcome:
        """Waits for the job, until it is due."""
        assert self._process is not None
        outcome: Outcome
        try:
            if self.connection.poll(max(self.due - time.monotonic(), 0)):
                outcome, spent = self.connection.recv()
            else:
                outcome, spent = Outcome("crashed", f"gave no result within {self.timeout:g} s"), True
        except (EOFError, OSError):
            self._process.join(5)
            code = self._process.exitcode or 0
            cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            outcome, spent = Outcome("crashed", f"the process ended with {cause}"), True
        if spent:
            self.stop()
        return outcome

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.connection.close()
            self._process = None
