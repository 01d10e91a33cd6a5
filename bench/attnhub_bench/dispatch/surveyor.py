"""A worker process: it compiles and checks its share of the calls, and later times them one at a time."""

from __future__ import annotations

import contextlib
import gc
import os
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.offers import Offer, eligible, offers
from attnhub.dispatch.trial import Trial, race
from attnhub.dispatch.tuning import result_of
from attnhub.frameworks.torch import describe
from attnhub.frameworks.torch_rig import TorchRig
from attnhub.plugin import Pass, Problem
from attnhub.spec.check import for_backward
from attnhub_bench.cases import Case
from attnhub_bench.dispatch.shapes import scores_in, structure
from attnhub_bench.inputs import make_inputs
from attnhub_bench.specs import make_spec

BUDGET_US = 3000  # for each candidate
HOPELESS = 10  # times the best estimate
CHECKED_FLOPS = 1e11  # The reference is slow, so a candidate is checked on its first call, if that is no larger.


@dataclass(frozen=True)
class Settings:
    device: str
    backends: tuple[str, ...]


class Task(NamedTuple):
    cases: tuple[Case, ...]
    which: Pass


class Prepared(NamedTuple):
    calls: int  # now waiting to be timed
    failures: list[str]


class _Ready(NamedTuple):
    problem: Problem
    arrays: tuple[torch.Tensor, ...]
    offered: dict[str, Offer]
    bound: dict[str, Callable[..., Any]]


class Surveyor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._device = settings, torch.device(settings.device)
        self._ready: list[_Ready] = []
        self._checked: dict[Hashable, set[str]] = defaultdict(set)  # labels, by structure and pass
        self._failed: dict[Hashable, set[str]] = defaultdict(set)

    def prepare(self, task: Task, stop_at: float) -> Prepared:
        """Runs every candidate once on every case, so that timing meets no compile and builds no cuDNN plan."""
        failures: dict[str, str] = {}
        key = structure(task.cases[0]), task.which
        checked, failed = self._checked[key], self._failed[key]
        before = len(self._ready)
        for case in sorted(task.cases, key=scores_in):
            with self._rig() as rig:
                ready = self._describe(case, task.which)
                labels = [label for label in self._hopeful(ready.offered) if label not in failed]
                check = ready.problem.flops < CHECKED_FLOPS and not checked.issuperset(labels)
                trial = Trial(ready.problem, ready.arrays, rig, checked=check)
                for label in labels:
                    if time.monotonic() > stop_at:
                        return Prepared(len(self._ready) - before, list(failures.values()))
                    try:
                        ready.bound[label] = self._bind(ready.offered[label], trial, check)
                    except Exception:  # It is reported, and fails the run; the other candidates are still worth timing.
                        failed.add(label)
                        failures[label] = f"{label}, {task.which} pass of {case}:\n{traceback.format_exc(limit=-4)}"
                    self._wait()  # A bad access spoils the whole process: this raises again, and ends it.
                checked.update(labels if check else ())
                self._ready += [ready] if ready.bound else []
                del trial
        return Prepared(len(self._ready) - before, list(failures.values()))

    def time_next(self) -> Measurement:
        problem, arrays, offered, bound = self._ready.pop(0)
        with self._rig() as rig:
            trial = Trial(problem, arrays, rig, checked=False)
            times = race({label: trial.timer(function) for label, function in bound.items()}, BUDGET_US)
            del trial
        return result_of(problem, offered, times, frozenset())

    def _describe(self, case: Case, which: Pass) -> _Ready:
        inputs = make_inputs(case, self._device)
        spec = make_spec(inputs)
        problem, _ = describe(spec, inputs.q, inputs.k, inputs.v, case.train)
        if which == "backward":
            learned = problem.differentiable if case.bias else ()
            problem = for_backward(problem, dlse=False, differentiated=learned, own_residuals=True)
        backends = [backend for backend in eligible(problem, None) if backend.name in self._settings.backends]
        return _Ready(problem, spec.arrays, offers(problem, backends), {})

    def _hopeful(self, offered: dict[str, Offer]) -> list[str]:
        best = min((offer.estimate for offer in offered.values()), default=0.0)
        return [label for label, offer in offered.items() if offer.estimate <= HOPELESS * best]

    def _bind(self, offer: Offer, trial: Trial, check: bool) -> Callable[..., Any]:
        function: Callable[..., Any] = offer.bind(trial.problem)
        trial.run(function)
        if check and not trial.is_right(function):
            raise ValueError("Its answer is wrong.")
        self._wait()
        return function

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def _rig(self) -> Iterator[TorchRig]:
        """Leaves the device idle, and its memory to the other workers."""
        rig = TorchRig(self._device)
        with rig.isolated():
            yield rig
        self._wait()
        torch.cuda.empty_cache()


def serve(connection: Connection, settings: Settings) -> None:
    """Answers each `(method, *arguments)` with what that method of a Surveyor returns."""
    torch.set_num_threads(1 if settings.device == "cuda" else torch.get_num_threads())
    surveyor = Surveyor(settings)
    gc.freeze()  # A full collection over torch's modules would take 100 ms of some call's turn.
    try:
        while True:
            method, *arguments = connection.recv()
            connection.send(getattr(surveyor, method)(*arguments))
    except (EOFError, ConnectionError):  # the survey is over
        os._exit(0)
