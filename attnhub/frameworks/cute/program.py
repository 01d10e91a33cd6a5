"""Kernel launches as data, so that host code is written once for every framework."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from attnhub.frameworks.buffers import Buffer


class Wide(NamedTuple):
    """A run-time integer that the kernel gets in 64 bits. Others have 32."""

    value: int


@dataclasses.dataclass(frozen=True)
class Box:
    """What one copy of the tensor memory accelerator (TMA) moves, fastest axis first."""

    dtype: str
    shape: tuple[int, ...]
    swizzle: int  # bytes, or 0


class TensorMap(NamedTuple):
    """The kernel gets the address of a TMA descriptor. `strides` are in bytes, and leave out the fastest axis."""

    base: Buffer
    shape: tuple[int, ...]
    strides: tuple[Wide, ...]
    box: Box


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A function, as "module:name" so that a cached one is never imported, and all else that is compiled in."""

    function: str
    static: Hashable  # its `repr` must tell it from any other, in any process
    threads: int
    shared: int = 0  # bytes
    resident: int = 1  # blocks on one multiprocessor, which caps the registers


class Launch(NamedTuple):
    """`function(*args, static)` on `blocks` blocks, which may be none.

    `args` may nest tuples and NamedTuples. Their leaves are Buffers, which arrive as addresses, Wide, TensorMap, None,
    and run-time ints and floats. A kernel may start before the last has ended, and must wait for it by itself.
    """

    kernel: Kernel
    blocks: int
    args: tuple[Any, ...]


class Program(NamedTuple):
    inputs: Sequence[Buffer]
    launches: Sequence[Launch]
    results: Sequence[Buffer | None]
