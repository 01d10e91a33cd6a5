"""Launches a Program on JAX arrays, in one `cutlass_call`. That passes no scalars, so they are compiled in."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import jax
from cutlass import cute
from cutlass.jax import cutlass_call

from attnhub.frameworks.buffers import Buffer
from attnhub.frameworks.cute.compiler import OPTIONS
from attnhub.frameworks.cute.host import launch_all
from attnhub.frameworks.cute.outline import outline
from attnhub.frameworks.cute.program import Program
from attnhub.spec.problem import Device
from attnhub.spec.record import Array

# The DSL needs these symbols to write a kernel's object file, and loads them itself only where it finds the GPU.
_RUNTIME = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in cute.runtime.find_runtime_libraries(enable_tvm_ffi=False)]


def bind(program: Program, device: Device) -> Callable[[Sequence[Array]], list[Array | None]]:
    fixed, arguments = outline(program.launches)
    reads = [x for x in arguments if isinstance(x, Buffer) and x in program.inputs]
    writes = [x for x in arguments if isinstance(x, Buffer) and x not in program.inputs and x.size]
    buffers = reads + writes
    places = {buffer: n for n, buffer in enumerate(buffers)}

    def host(stream: Any, *tensors: Any) -> None:
        addresses = {buffer: tensor.iterator.toint() for buffer, tensor in zip(buffers, tensors, strict=True)}
        launch_all(stream, fixed, [addresses.get(x, 0) if isinstance(x, Buffer) else x for x in arguments])

    call = cutlass_call(
        host,
        output_shape_dtype=[jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in writes],  # type: ignore[no-untyped-call]
        compile_options=OPTIONS,
        compile_key=(fixed, *(places.get(x) if isinstance(x, Buffer) else x for x in arguments)),
    )

    def run(inputs: Sequence[Array]) -> list[Array | None]:
        arrays = dict(zip(program.inputs, inputs, strict=True))
        arrays.update(zip(writes, call(*map(arrays.__getitem__, reads)), strict=True))
        return [None if buffer is None else arrays[buffer] for buffer in program.results]

    return run
