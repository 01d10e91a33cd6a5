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
    on_cpu = device.platform == "cpu"
    steps = entries(program, spares=not on_cpu and _before_0_4())
    launch = _interpret if on_cpu else functools.partial(_launch, device)

    def run(inputs: Sequence[Array]) -> list[Array | None]:
        arrays = dict(zip(program.inputs, inputs, strict=True))
        for step in steps:
            written = (*step.writes, *step.launch.updates)
            shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in written]  # type: ignore[no-untyped-call]
            arrays.update(zip(written, launch(step, [arrays[buffer] for buffer in step.reads], shapes), strict=True))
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


def _before_0_4() -> bool:
    return "backend_options" not in inspect.signature(_jax_triton().triton_call).parameters


def _launch(device: Device, step: Entry, reads: list[Array], shapes: list[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    options = options_of(step.launch, device)
    if _before_0_4():  # It has no way to cap registers.
        options = {"out_shape": shapes} | {name: value for name, value in options.items() if name != "maxnreg"}
    else:
        options = {"out_type": shapes, "backend_options": options}
    written: Sequence[Array] = _jax_triton().triton_call(
        *reads,
        *[np.float32(x) if type(x) is float else x for x in step.scalars],
        kernel=step.function,
        grid=(step.launch.programs,),
        zeroed_outputs=tuple(n for n, buffer in enumerate(step.writes) if buffer.zeroed),
        input_output_aliases={step.reads.index(x): n for n, x in enumerate(step.launch.updates, len(step.writes))},
        static=step.static,
        **options,
    )
    return written


def _interpret(step: Entry, reads: list[Array], shapes: list[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    callback = functools.partial(_on_host, step, shapes)
    written: Sequence[Array] = jax.pure_callback(callback, shapes, *reads)
    return written


def _on_host(step: Entry, shapes: list[jax.ShapeDtypeStruct], *arrays: Array) -> list[Array]:
    held = {buffer: np.asarray(array, order="C") for buffer, array in zip(step.reads, arrays, strict=True)}
    held |= {buffer: np.empty(shape.shape, shape.dtype) for buffer, shape in zip(step.writes, shapes, strict=False)}
    held |= {buffer: held[buffer].copy() for buffer in step.launch.updates}
    launch, arguments = triton_private.interpreter(step)
    launch(*[held[x].ctypes.data if x in held else x for x in arguments])
    return [held[buffer] for buffer in (*step.writes, *step.launch.updates)]
