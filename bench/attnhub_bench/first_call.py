"""A spec's first calls, in a process of their own."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

import attnhub
from attnhub_bench.cases import Case
from attnhub_bench.inputs import Inputs, make_inputs

MakeSpec = Callable[[Inputs], attnhub.Spec]
_COMPILERS = {"triton": "triton", "cute": "cutlass.cute"}


def first_calls(case: Case, make: MakeSpec, backend: str, device: str, cache: str | None = None) -> list[float]:
    """Seconds that the first call of each pass takes in a new process, which keeps kernels in the folder `cache`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_first_calls, case, make, backend, device, cache).result()


def _first_calls(case: Case, make: MakeSpec, backend: str, device: str, cache: str | None) -> list[float]:
    if cache:
        os.environ["TRITON_CACHE_DIR"] = os.environ["ATTNHUB_CACHE_DIR"] = cache
    # Imports and the device's start are not counted.
    if backend in _COMPILERS:
        importlib.import_module(_COMPILERS[backend])
    attnhub.backends()
    return [_seconds(make_inputs(case, device, train=pass_ == "train"), make, backend) for pass_ in case.passes]


def _seconds(inputs: Inputs, make: MakeSpec, backend: str) -> float:
    step = inputs.step(lambda: attnhub.attention(make(inputs), inputs.q, inputs.k, inputs.v, backend=backend))
    if inputs.dout is not None:  # the first use of autograd imports much of torch
        torch.autograd.grad(inputs.q * 2, inputs.q, torch.ones_like(inputs.q))
    inputs.q.flatten()[0].item()
    began = time.perf_counter()
    step()[-1].flatten()[0].item()
    return time.perf_counter() - began
