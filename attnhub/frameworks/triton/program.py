"""Kernel launches as data, so that host code is written once for every framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from attnhub.frameworks.buffers import Buffer


@dataclasses.dataclass(frozen=True)
class Stride:
    """A run-time integer that the kernel gets in 64 bits, and knows to be a multiple of `unit`."""

    value: int
    unit: int = 1


@dataclasses.dataclass(frozen=True)
class Const:
    """A number that is compiled into the kernel: an integer in 64 bits, a float in 32."""

    value: int | float


class Launch(NamedTuple):
    """`kernel(*args, static)` on `programs` blocks.

    `args` may nest tuples and NamedTuples. Their leaves are Buffer, Stride, Const, None, and run-time ints and floats.
    `static` is the kernel's one compile-time argument; its `repr` must tell it from any other, in any process.
    """

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    static: Hashable
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # a cap for each thread, on NVIDIA; jax-triton takes one from 0.4 on
    updates: tuple[Buffer, ...] = ()  # that an earlier launch has written to, and this one does too

    @property
    def compiled_in(self) -> Hashable:
        return self.static, self.warps, self.stages, self.registers


class Program(NamedTuple):
    inputs: Sequence[Buffer]
    launches: Sequence[Launch]
    results: Sequence[Buffer | None]
