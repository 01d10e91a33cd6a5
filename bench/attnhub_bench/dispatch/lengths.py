"""Whether a stream of different lengths keeps compiling, or keeps taking memory."""

from __future__ import annotations

import contextlib
import gc
import os
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import attnhub
from attnhub_bench.cases import Case
from attnhub_bench.inputs import make_inputs
from attnhub_bench.specs import make_spec

FIRST_FEW = 20
STALL_S = 0.04  # of host time: longer than any call that compiles nothing, and shorter than building a cuDNN plan
MOST_GROWTH_MB = 16.0
SETTLED = 0.6  # By this share of a thousand calls, the bounded caches are full.


class Stream(NamedTuple):
    name: str
    calls: int
    compiling: list[int]  # the calls, counted from 0, in which Triton built or loaded a kernel, or the host stalled
    growth_mb: float  # of resident memory, once settled

    @property
    def met(self) -> bool:
        return all(call < FIRST_FEW for call in self.compiling) and self.growth_mb <= MOST_GROWTH_MB

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.calls} lengths, {len(self.compiling)} calls compiled {self.compiling[:30]}, "
            f"memory {self.growth_mb:+.1f} MB once settled: {'met' if self.met else 'MISSED'}"
        )


def stream(model: Case, device: str, count: int, longest: int, deadline: float) -> Stream:
    """`count` different lengths up to `longest`, in a random order: decode steps, or whole training steps."""
    case = replace(model, b=1, sq=longest if model.train else model.sq, sk=longest)
    inputs = make_inputs(case, device, train=case.train)
    spec, compiling, settled = make_spec(inputs), [], None
    lengths = [longest, *random.Random(0).sample(range(2, longest), count - 1)]  # The longest fills the allocator.
    done = 0
    with _triton_compiles() as compiles, _frozen_heap():
        for length in lengths:
            if time.monotonic() > deadline:
                break
            if done == int(SETTLED * count):
                settled = _resident_mb()
            q, k, v = (x.detach()[:, :length].requires_grad_(case.train) for x in (inputs.q, inputs.k, inputs.v))
            before, began = len(compiles), time.perf_counter()
            out = attnhub.attention(spec, q, k, v)
            if inputs.dout is not None:
                torch.autograd.grad(out, (q, k, v), inputs.dout[:, :length])
            if len(compiles) > before or (device == "cuda" and time.perf_counter() - began > STALL_S):
                compiling.append(done)
            if device == "cuda":
                torch.cuda.synchronize()
            done += 1
        return Stream(case.name, done, compiling, float("nan") if settled is None else _resident_mb() - settled)


@contextlib.contextmanager
def _triton_compiles() -> Iterator[list[None]]:
    """A list that grows whenever Triton compiles a kernel, or loads one from its disk cache."""
    seen: list[None] = []
    if "triton" not in sys.modules:
        yield seen
        return
    knobs = sys.modules["triton"].knobs.compilation
    previous, knobs.listener = knobs.listener, lambda **_: seen.append(None)
    try:
        yield seen
    finally:
        knobs.listener = previous


@contextlib.contextmanager
def _frozen_heap() -> Iterator[None]:
    """A full collection over torch's modules would look like a stall."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _resident_mb() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
