"""Runs a Program of Triton kernels from torch or JAX, on a GPU or in the interpreter. Importing it imports Triton."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence

from attnhub.frameworks.buffers import Buffer
from attnhub.frameworks.triton.program import Const, Launch, Program, Stride
from attnhub.frameworks.triton.source import define, fix_cache_keys
from attnhub.spec.problem import Device
from attnhub.spec.record import Array

__all__ = ["Buffer", "Const", "Launch", "Program", "Stride", "bind", "define", "fix_cache_keys"]


def bind(program: Program, framework: str, device: Device) -> Callable[[Sequence[Array]], list[Array | None]]:
    """A function from the program's inputs to its results."""
    bridge = importlib.import_module(f"attnhub.frameworks.triton.from_{framework}")
    bound: Callable[[Sequence[Array]], list[Array | None]] = bridge.bind(program, device)
    return bound
