"""Gives each launch a flat entry function, the same from torch, from JAX and in the interpreter.

Kernels take nested tuples, which jax-triton cannot pass, and Triton would specialise their integers on being 1 or a
multiple of 16, which would compile anew for a new length. The entry takes pointers and scalars, and rebuilds the rest.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnhub.errors import UnsupportedError
from attnhub.frameworks.buffers import Buffer
from attnhub.frameworks.triton.program import Const, Launch, Program, Stride
from attnhub.frameworks.triton.source import define

_TYPES = {"bool": "i1", "int8": "i8", "uint8": "u8", "int16": "i16", "int32": "i32", "int64": "i64"}
_TYPES |= {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64", "float8_e4m3fn": "fp8e4nv"}


@dataclasses.dataclass(frozen=True, repr=False)
class _Constants:
    """Makes an object's attributes compile-time constants at any depth, so that a kernel can hand them on."""

    wrapped: Hashable

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "wrapped"), name)
        if name.startswith("_"):
            return value
        return tuple(map(tl.constexpr, value)) if isinstance(value, tuple) else tl.constexpr(_constants(value))

    def __repr__(self) -> str:
        return hashlib.sha256(_facts(self.wrapped).encode()).hexdigest()[:24]  # Triton puts it in names and keys.


def _facts(value: Hashable) -> str:
    """Covers a dataclass's properties too, since a kernel cached by another release may have seen other values."""
    if not dataclasses.is_dataclass(value):
        return repr(value)
    names = [field.name for field in dataclasses.fields(value) if field.repr]
    names += [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    return f"{type(value).__name__}({', '.join(_facts(getattr(value, name)) for name in names)})"


def _constants(value: Hashable) -> Hashable:
    return value if value is None or isinstance(value, (int, float, str, triton.JITFunction)) else _Constants(value)


class Entry(NamedTuple):
    """Call `function(*reads, *scalars, *writes, static)`."""

    function: Any
    reads: list[Buffer]
    scalars: list[int | float]
    writes: list[Buffer]
    launch: Launch

    @property
    def static(self) -> Hashable:
        """The launch's, as the compiler needs it. The interpreter takes it as it is."""
        return _constants(self.launch.static)

    @property
    def types(self) -> tuple[str, ...]:
        """Triton's name for each run-time argument's type."""
        reads, writes = (["*" + _TYPES[buffer.dtype] for buffer in side] for side in (self.reads, self.writes))
        scalars = [_scalar_type(x) for x in self.scalars]
        return (*reads, *scalars, *writes)

    @property
    def aligned(self) -> tuple[int, ...]:
        """The positions of the pointers that are multiples of 16."""
        arguments = (*self.reads, *self.scalars, *self.writes)
        return tuple(n for n, argument in enumerate(arguments) if isinstance(argument, Buffer) and argument.aligned)


def _scalar_type(value: int | float) -> str:
    return "fp32" if isinstance(value, float) else "i32" if -(2**31) <= value < 2**31 else "i64"


def entries(program: Program, *, spares: bool = False) -> list[Entry]:
    """With `spares`, a function takes each of its launch's `updates` again after the writes, and ignores it."""
    filled, found = set(program.inputs), []
    for launch in program.launches:
        if launch.programs >= 2**31:
            raise UnsupportedError(
                f"The Triton kernel '{launch.kernel.__name__}' needs {launch.programs} blocks for this call, and a "
                "launch takes fewer than 2^31. Split the call."
            )
        found.append(_entry(launch, filled, len(launch.updates) * spares))
        filled.update(found[-1].writes)
    return found


def _entry(launch: Launch, filled: set[Buffer], spares: int) -> Entry:
    reads: list[Buffer] = []
    writes: list[Buffer] = []
    scalars: list[int | float] = []
    tuples: dict[type, None] = {}
    strides: dict[int, str] = {}  # One that is named twice is passed once, so the compiler knows it to be the same.

    def scalar(value: int | float, dtype: str) -> str:
        scalars.append(value)
        return f"tl.cast(scalar{len(scalars) - 1}, tl.{dtype})"  # jax-triton turns a 1 into a Python constant

    def text(arg: Any) -> str:
        if isinstance(arg, int | float):
            return scalar(arg, "int32" if isinstance(arg, int) else "float32")
        if isinstance(arg, Buffer):
            name, side = ("read", reads) if arg in filled else ("write", writes)
            if arg not in side:
                side.append(arg)
            return f"{name}{side.index(arg)}"
        if isinstance(arg, Stride):
            assert arg.value % arg.unit == 0
            if id(arg) not in strides:
                strides[id(arg)] = f"{scalar(arg.value // arg.unit, 'int64')} * {arg.unit}"
            return strides[id(arg)]
        if isinstance(arg, Const):
            return f"tl.full((), {arg.value!r}, tl.{'int64' if isinstance(arg.value, int) else 'float32'})"
        if arg is None:
            return "None"
        items = "".join(f"{text(item)}, " for item in arg)
        if type(arg) is tuple:
            return f"({items})"
        tuples[type(arg)] = None
        return f"{type(arg).__name__}({items})"

    call = text(launch.args)
    function = _function(launch.kernel, call, tuple(tuples), len(reads), len(scalars), len(writes) + spares)
    return Entry(function, reads, scalars, writes, launch)


@functools.lru_cache(maxsize=1024)
def _function(kernel: Any, call: str, tuples: tuple[type, ...], reads: int, scalars: int, writes: int) -> Any:
    counts = {"read": reads, "scalar": scalars, "write": writes}
    parameters = "".join(f"{kind}{n}, " for kind, count in counts.items() for n in range(count))
    name = f"attnhub_{kernel.__name__}"
    source = f"@triton.jit\ndef {name}({parameters}static: tl.constexpr):\n    kernel{call[:-1]}static)\n"
    return getattr(define(source, {"kernel": kernel} | {cls.__name__: cls for cls in tuples}), name)
