"""Launches a Program on JAX arrays: through jax-triton on a GPU, and through a callback to the interpreter on a CPU."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from attnhub.frameworks.triton import triton_private
from attnhub.frameworks.triton.compiler import options_of
from attnhub.frameworks.triton.entry import Entry, entries
from attnhub.frameworks.triton.program import Program
from attnhub.spec.problem import Device
from attnhub.spec.record import Array

_CACHE = "TRITON_CACHE_DIR"


def bind(program: Program, device: Device) -> Callable[[Sequence[Array]], list[Array | None]]:
    steps = entries(program)
    launch = _interpret if device.platform == "cpu" else functools.partial(_launch, device)

    def run(inputs: Sequence[Array]) -> list[Array | None]:
        arrays = dict(zip(program.inputs, inputs, strict=True))
        for step in steps:
            shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in step.writes]  # type: ignore[no-untyped-call]
            arrays.update(
                zip(step.writes, launch(step, [arrays[buffer] for buffer in step.reads], shapes), strict=True)
            )
        return [None if buffer is None else arrays[buffer] for buffer in program.results]

    return run


def _jax_triton() -> Any:
    """It does not import without JAX's GPU plugin. Importing 0.3.1 leaves torch's Triton with no cache folder."""
    before = os.environ.get(_CACHE)
    try:
        return importlib.import_module("jax_triton")
    finally:
        if before is None:
            os.environ.pop(_CACHE, None)
        else:
            os.environ[_CACHE] = before


def _launch(device: Device, step: Entry, reads: list[Array], shapes: list[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    call, options = _jax_triton().triton_call, options_of(step.launch, device)
    if "backend_options" in inspect.signature(call).parameters:
        options = {"out_type": shapes, "backend_options": options}
    else:  # 0.3.1 has no way to cap registers.
        options = {"out_shape": shapes} | {name: value for name, value in options.items() if name != "maxnreg"}
    written: Sequence[Array] = call(
        *reads,
        *[np.float32(x) if type(x) is float else x for x in step.scalars],
        kernel=step.function,
        grid=(step.launch.programs,),
        zeroed_outputs=tuple(n for n, buffer in enumerate(step.writes) if buffer.zeroed),
        static=step.static,
        **options,
    )
    return written


def _interpret(step: Entry, reads: list[Array], shapes: list[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    callback = functools.partial(_on_host, step, shapes)
    written: Sequence[Array] = jax.pure_callback(callback, shapes, *reads)
    return written


def _on_host(step: Entry, shapes: list[jax.ShapeDtypeStruct], *arrays: Array) -> list[Array]:
    reads = [np.asarray(array, order="C") for array in arrays]
    writes = [np.empty(shape.shape, shape.dtype) for shape in shapes]
    addresses = dict(zip((*step.reads, *step.writes), (x.ctypes.data for x in (*reads, *writes)), strict=True))
    launch, arguments = triton_private.interpreter(step)
    launch(*[addresses.get(x, x) for x in arguments])
    return writes
