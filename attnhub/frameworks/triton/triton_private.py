"""Every use of Triton's private API: launching a compiled kernel directly, and driving the interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import JITFunction, driver
from triton.runtime import interpreter as interpreted

from attnhub.frameworks.buffers import STREAM, Call
from attnhub.frameworks.triton.entry import Entry

# In this version the arguments of the C stub are known, and skipping its Python wrapper saves a microsecond.
_KNOWN_STUB = triton.__version__.startswith("3.6.")
_SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}
_FLOATS: dict[str, Any] = {"fp8e4nv": ml_dtypes.float8_e4m3fn, "bf16": ml_dtypes.bfloat16, "fp16": "f2", "fp32": "f4"}
_interpreting = threading.Lock()  # The interpreter patches triton.language for the whole process.


def build_stub(kernel: Any) -> Any:
    """Has Triton build the C function that launches the kernel, which takes about as long as compiling it.

    That needs no device, so it can run in any thread, and `launcher` then finds it in the disk cache.
    """
    driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel


def launcher(entry: Entry, kernel: Any) -> Call:
    """Launches on the current device. `kernel[grid](...)` would spend microseconds on hooks and metadata."""
    run = kernel.run  # This loads the binary, which sets `kernel.function`.
    place = [entry.launch.programs, 1, 1, STREAM, kernel.function]
    rest = [kernel.packed_metadata, None, None, None, *entry.reads, *entry.scalars, *entry.writes, entry.static]
    if (
        _KNOWN_STUB
        and kernel.metadata.target.backend == "cuda"
        and not (run.global_scratch_size or run.profile_scratch_size)
    ):
        return Call(run.launch, [*place, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest])
    return Call(run, [*place, *rest])


def interpreter(entry: Entry) -> Call:
    """Runs the entry on host memory, while other kernels in the process may still be compiled."""

    types = entry.types

    def launch(programs: int, sizes: tuple[int, ...], *arguments: Any) -> None:
        for address, size, buffer in zip(arguments[len(arguments) - len(sizes) :], sizes, entry.writes, strict=True):
            # All bits set is NaN in every float, so that a test sees what a kernel failed to write.
            ctypes.memset(address, 0 if buffer.zeroed else 0xFF, size)
        with _interpreting, _mended(), np.errstate(all="ignore"):
            function = interpreted.InterpretedFunction(entry.function.fn)
            function[(programs,)](*map(_tensor, arguments, types), entry.launch.static)

    sizes = tuple(buffer.size for buffer in entry.writes)
    return Call(launch, [entry.launch.programs, sizes, *entry.reads, *entry.scalars, *entry.writes])


def _tensor(value: int | float, type_name: str) -> Any:
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(interpreted.TensorHandle(np.array([value], _SCALARS.get(type_name, np.uint64)), dtype), dtype)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    """Lets jitted functions call each other without TRITON_INTERPRET, and mends Triton 3.6's interpreter.

    That keeps bfloat16 and fp8 as integers, which it multiplies as such and rounds wrongly. It types a comparison as
    its operands, carries NaN through every minimum and maximum, and on numpy 2.5 takes no loop bound from a tensor.
    """
    builder, running = interpreted.InterpreterBuilder, interpreted.interpreter_builder
    convert, patch_tensor = interpreted._convert_float, interpreted._patch_lang_tensor
    dot, binary = builder.create_dot, builder.binary_op

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        rewritten = interpreted.InterpretedFunction.rewritten_fn.get(function.fn)
        return (rewritten or interpreted.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)

    def convert_float(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.name in _FLOATS and target.name in _FLOATS:
            converted = data.view(_FLOATS[source.name]).astype(np.float32).astype(_FLOATS[target.name])
            return converted.view(f"u{converted.itemsize}")
        return convert(data, source, target, rounding)

    def create_dot(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        a, b = (interpreted.TensorHandle(x.data.view(_FLOATS[x.dtype.name]).astype("f4"), tl.float32) for x in (a, b))
        return dot(self, a, b, *rest)

    def binary_op(self: Any, *args: Any) -> Any:
        result = binary(self, *args)
        return interpreted.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def patch_lang_tensor(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    patches = [
        (JITFunction, "__call__", call),
        # Else each integer operation is repeated in 64 bits, for an assertion that is then skipped.
        (running, "options", dataclasses.replace(running.options, sanitize_overflow=False)),
        (interpreted, "_convert_float", convert_float),
        (builder, "create_dot", create_dot),
        (builder, "binary_op", binary_op),
        (builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)),
        (builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)),
        (interpreted, "_patch_lang_tensor", patch_lang_tensor),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in patches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        # tl.sum and its like are jitted, and reach the builtins through tl.core, which a launch leaves unpatched.
        undo.callback(interpreted._patch_lang(tl.standard.sum.fn).restore)
        yield
