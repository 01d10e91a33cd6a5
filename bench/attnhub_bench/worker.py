"""A worker process. For each job it compiles and checks, says READY, and times when it is told to."""

from __future__ import annotations

import gc
import os
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from attnhub.dispatch import history
from attnhub.frameworks import torch_eager
from attnhub_bench.contenders.base import Refused
from attnhub_bench.inputs import make_inputs
from attnhub_bench.jobs import Job
from attnhub_bench.reference import WrongResult, check
from attnhub_bench.results import Row, Status
from attnhub_bench.timing import alone_within, drains_within

READY = "ready"
KERNEL_PATIENCE_S = 10.0
NEIGHBOUR_PATIENCE_S = 1.0


@dataclass(frozen=True)
class Settings:
    device: str
    repeats: int = 10


def serve(connection: Connection) -> None:
    """Answer each job with its row, and with whether this process is fit for another."""
    while True:
        job, settings = connection.recv()
        history.forget()  # or attnhub's choice would depend on the jobs that this worker had before
        torch_eager.forget()
        row = _attempt(job, settings, connection)
        connection.send((row, row.status != "hung" and _device_works(settings.device)))
        gc.collect()
        torch.cuda.empty_cache()


def _attempt(job: Job, settings: Settings, connection: Connection) -> Row:
    try:
        return _run(job, settings, connection)
    except Refused as refusal:
        return job.row(refusal.status, str(refusal), detail=str(refusal))
    except WrongResult as error:
        return job.row("wrong", str(error))
    except Exception as error:  # whatever a contender raises is its row, and no reason to stop
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "RESOURCE_EXHAUSTED: Out" in str(error)
        status: Status = "out of memory" if exhausted else "error"
        return job.row(status, f"{type(error).__name__}: {error}", detail=traceback.format_exc()[-6000:])


def _run(job: Job, settings: Settings, connection: Connection) -> Row:
    inputs = make_inputs(job.case, settings.device, train=job.pass_ == "train")
    with torch.set_grad_enabled(job.pass_ == "train"), job.contender.subject(inputs, job.variant) as subject:
        began = time.process_time()  # a clock that stands still while this process is paused
        results = subject.results()
        first_call_s = time.process_time() - began
        if settings.device == "cuda" and not drains_within(KERNEL_PATIENCE_S):
            return job.row("hung", f"a kernel ran for more than {KERNEL_PATIENCE_S:g} s")
        errors = check(inputs, results)
        del results
        extra = subject.extra_bytes()
        torch.cuda.empty_cache()
        if settings.device == "cuda":
            torch.cuda.synchronize()
        connection.send(READY)
        connection.recv()
        shared = settings.device == "cuda" and not alone_within(NEIGHBOUR_PATIENCE_S)
        on_device, on_host = subject.measure(settings.repeats)
        row = job.row(
            "ok",
            "it shared the GPU with another process" if shared else "",
            device_us=on_device.median_us,
            device_range_us=[on_device.min_us, on_device.max_us],
            host_us=on_host.median_us,
            host_bound=on_device.host_bound,
            extra_bytes=extra,
            errors=errors,
            ran=job.contender.ran(inputs),
            first_call_cpu_s=first_call_s,
        )
    return row


def _device_works(device: str) -> bool:
    """A bad access in a kernel makes every later CUDA call in the process fail."""
    try:
        return device == "cpu" or drains_within(KERNEL_PATIENCE_S)
    except RuntimeError:
        return False


def main() -> None:
    gc.freeze()  # or the collection after each job would walk all of torch
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):  # the run is over
        os._exit(0)
