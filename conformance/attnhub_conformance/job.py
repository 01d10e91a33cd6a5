"""One case on one backend, framework and device, and how it came out."""

import contextlib
import os
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attnhub_conformance.case import Case
from attnhub_conformance.compare import Nonconformance
from attnhub_conformance.drivers import load_driver
from attnhub_conformance.drivers.base import Unavailable
from attnhub_conformance.scenarios import find_scenario
from attnhub_conformance.trial import Trial

Status = Literal["passed", "refused", "skipped", "failed", "crashed", "unfinished"]

# XLA would spend far longer on optimising a case, and on compiling and timing its matmuls, than the case takes.
_XLA_ON_A_CPU = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_XLA_ON_A_GPU = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"


@dataclass(frozen=True)
class Job:
    case: Case
    backend: str
    framework: str
    device: str

    @property
    def column(self) -> str:
        return f"{self.backend}/{self.framework}"


@dataclass(frozen=True)
class Outcome:
    """ "refused" is a pass too: the backend declares none of the case, and raised UnsupportedError."""

    status: Status
    message: str = ""
    checked: tuple[str, ...] = ()
    worst: float = 0.0  # the largest error among the results that matched, as a share of its bound
    call: str = ""  # the call that failed
    traceback: str = ""
    seconds: float = 0.0

    @property
    def wrong(self) -> bool:
        return self.status in ("failed", "crashed")


@contextlib.contextmanager
def environment(device: str) -> Iterator[None]:
    """Sets the variables that jobs run with, unless the user has set them."""
    wanted = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    if device == "cpu":
        wanted |= {"ATTNHUB_INTERPRET": "1", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": _XLA_ON_A_CPU}
        wanted |= {"PJRT_NPROC": "16"}  # In Mosaic's interpreter, each warpgroup blocks one of XLA's threads.
        wanted |= {"JAX_NUM_CPU_DEVICES": "2"}
    else:  # Workers share the card.
        wanted |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": _XLA_ON_A_GPU}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def conduct(trial: Trial, job: Job) -> None:
    """Raises whatever goes wrong."""
    if trial.driver.gpus < job.case.gpus:
        raise Unavailable(f"needs {job.case.gpus} GPUs")
    with trial.driver.settings(job.case.calls):
        find_scenario(job.case.scenario, job.framework)(trial, job.case)


def run(job: Job) -> Outcome:
    """Runs the job in this process."""
    trial, start = None, time.perf_counter()
    try:
        trial = Trial(load_driver(job.framework, job.device), job.backend)
        start = time.perf_counter()
        conduct(trial, job)
    except Unavailable as reason:
        return Outcome("skipped", str(reason))
    except Exception as error:
        call = repr(trial.call) if trial and trial.call else ""
        seconds = time.perf_counter() - start
        return Outcome("failed", _describe(error), call=call, traceback=traceback.format_exc(), seconds=seconds)
    status: Status = "passed" if trial.checked else "refused"
    return Outcome(status, "", tuple(sorted(trial.checked)), trial.worst, seconds=time.perf_counter() - start)


def _describe(error: BaseException) -> str:
    if isinstance(error, Nonconformance):
        return str(error)
    # A compiler wraps its complaint once for each level of inlining. JAX hangs a note of its own at the chain's end.
    while error.__cause__ is not None and error.__cause__.__traceback__ and not _is_jax_note(error.__cause__):
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if "attnhub" in Path(frame.filename).parts] or frames
    return f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}: {error}"


def _is_jax_note(error: BaseException) -> bool:
    return type(error).__module__.startswith("jax._src")
