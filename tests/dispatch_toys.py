"""Toy backends, and a registry, store and history that last one test."""

import os
import subprocess
import sys
import textwrap
import time

import pytest
import torch

import attnhub
from attnhub.dispatch import history, shipped, store
from attnhub.dispatch.measurement import Measurement
from attnhub.dispatch.profile import Profile
from attnhub.dispatch.registry import registry
from attnhub.frameworks import torch_eager
from attnhub.plugin import FEATURES, Backend, Candidate, Capabilities


class Toy(Backend):
    """The portable backend under another name. `estimates` lists its configurations, and `faults` spoils some."""

    api_version = 1
    capabilities = (Capabilities(dtypes={"bfloat16", "float32"}, features=FEATURES),)

    def __init__(self, name="toy", estimates=None, faults=None, per_shape=False):
        self.name, self.estimates, self.faults = name, estimates or {None: 1e-3}, faults or {}
        self.per_shape, self.bound = per_shape, []

    def candidates(self, problem):
        estimates = self.estimates(problem) if callable(self.estimates) else self.estimates
        return [Candidate(*item) for item in estimates.items()]

    def compiles_per_shape(self, problem, config):
        return self.per_shape

    def forward(self, problem, config):
        return self._bind(problem, config)

    def backward(self, problem, config):
        return self._bind(problem, config)

    def _bind(self, problem, config):
        self.bound.append((problem.which, config))
        right = getattr(registry().backends["portable"], problem.which)(problem, None)
        fault = self.faults.get((problem.which, config))
        return right if fault is None else lambda *operands: fault(right, *operands)


def slow(right, *operands):
    time.sleep(0.03)
    return right(*operands)


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Isolates the test, and gives a function that registers backends."""
    monkeypatch.setenv("ATTNHUB_CACHE_DIR", str(tmp_path / "cache"))
    for variable in ("ATTNHUB_TUNE", "ATTNHUB_BACKEND"):
        monkeypatch.delenv(variable, raising=False)

    def register(*backends):
        for backend in backends:
            monkeypatch.setitem(registry().backends, backend.name, backend)
        shipped.shipped.cache_clear()
        return backends[0]

    new_process()
    yield register
    new_process()


def new_process():
    """Forgets all that is not on disk."""
    store._load.cache_clear()
    shipped.shipped.cache_clear()
    history.forget()
    torch_eager.forget()
    if from_jax := sys.modules.get("attnhub.frameworks.jax"):
        from_jax._calls.clear()


def qkv(sq=24, sk=None, b=1, hq=2, d=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sq)
    return [torch.randn(b, s, hq, d, generator=generator).to(dtype) for s in (sq, sk or sq, sk or sq)]


def measured(times, spec=None, wrong=(), **sizes):
    """A made-up measurement of a forward pass on this CPU."""
    problem = attnhub.explain(spec or attnhub.Spec(), *qkv(**sizes)).problem
    return Measurement(problem.device, "torch", {}, Profile.of(problem), times, {}, frozenset(wrong))


def python(code, *arguments, executable=sys.executable, **environment):
    """Starts a process that runs `code`."""
    command = [executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def output(process):
    out, errors = process.communicate(timeout=600)
    assert process.returncode == 0, out + errors
    return out
