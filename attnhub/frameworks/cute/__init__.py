"""Runs a Program of CuTe DSL kernels from torch or JAX."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence

from attnhub.frameworks.buffers import Buffer
from attnhub.frameworks.cute.program import Box, Kernel, Launch, Program, TensorMap, Wide
from attnhub.spec.problem import Device
from attnhub.spec.record import Array

__all__ = ["Box", "Buffer", "Kernel", "Launch", "Program", "TensorMap", "Wide", "bind"]


def bind(program: Program, framework: str, device: Device) -> Callable[[Sequence[Array]], list[Array | None]]:
    """A function from the program's inputs to its results."""
    bridge = importlib.import_module(f"attnhub.frameworks.cute.from_{framework}")
    bound: Callable[[Sequence[Array]], list[Array | None]] = bridge.bind(program, device)
    return bound
