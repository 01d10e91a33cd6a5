"""Shares jobs among workers so that each kernel is compiled once."""

import collections
import math
import multiprocessing.connection
import time
from collections.abc import Iterator, Sequence

from attnhub_conformance.job import Job, Outcome
from attnhub_conformance.worker import Worker

Queue = collections.deque[Job]


def _cost(queue: Queue) -> int:
    """Only an order: the dearest go first. Wide kernels take longest to compile."""
    return sum(len(job.case.calls) for job in queue) + queue[0].case.calls[0].d // 4


class Schedule:
    """A queue for each framework and structure, which one worker takes whole.

    All of one framework's queues come before the next one's, which then finds its kernels in the disk cache.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        queues: dict[object, Queue] = collections.defaultdict(collections.deque)
        for job in jobs:
            queues[job.framework, job.case.calls[0].structure()].append(job)
        frameworks = list(dict.fromkeys(job.framework for job in jobs))
        self._waiting = sorted(queues.values(), key=lambda queue: (-frameworks.index(queue[0].framework), _cost(queue)))
        self._taken: dict[Worker, Queue] = {}

    def next_for(self, worker: Worker) -> Job | None:
        if not self._taken.get(worker) and self._waiting:
            self._taken[worker] = self._waiting.pop()
        if own := self._taken.get(worker):
            return own.popleft()
        # With no queue left to take, it helps with the longest. A change of framework must be worth a new process.
        framework = worker.job and worker.job.framework
        others = [
            queue for queue in self._taken.values() if queue and (queue[0].framework == framework or len(queue) > 9)
        ]
        return max(others, key=len).pop() if others else None

    def left(self) -> list[Job]:
        return [job for queue in (*self._taken.values(), *self._waiting) for job in queue]


def run_all(
    jobs: Sequence[Job], workers: int, timeout: float, deadline: float = math.inf
) -> Iterator[tuple[Job, Outcome]]:
    """Gives every job's outcome as it comes. Those not done `deadline` seconds from now are "unfinished"."""
    schedule, end = Schedule(jobs), time.monotonic() + deadline
    crew = [Worker(timeout) for _ in range(min(workers, len(jobs)))]
    busy: dict[Worker, Job] = {}
    try:
        while time.monotonic() < end:
            for worker in crew:
                if worker not in busy and (job := schedule.next_for(worker)):
                    worker.send(job)
                    busy[worker] = job
            if not busy:
                break
            wait = min(end, *(worker.due for worker in busy)) - time.monotonic()
            ready = multiprocessing.connection.wait([worker.connection for worker in busy], max(wait, 0))
            for worker in [each for each in busy if each.connection in ready or each.due <= time.monotonic()]:
                yield busy.pop(worker), worker.receive()
    finally:
        for worker in crew:
            worker.stop()
    yield from ((job, Outcome("unfinished", "still running at the deadline")) for job in busy.values())
    yield from ((job, Outcome("unfinished", "not started by the deadline")) for job in schedule.left())
