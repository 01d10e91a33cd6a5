"""Runs interpreted kernels one at a time: Mosaic's interpreter keeps its memory in one global."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

import jax

from attnhub.errors import UnsupportedError

_THREADS = 8
_running = threading.Lock()


def exclusive(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function on concrete arrays, which may be numpy's."""
    _require_threads()
    compiled = jax.jit(function)
    config: Any = jax.config

    def run(*arguments: Any) -> Any:
        with _running:
            before = jax.enable_x64.get_global()
            # Set for the process, since the interpreter's threads do not see the caller's own setting.
            config.update("jax_enable_x64", before or any(x.itemsize == 8 for x in jax.tree.leaves(arguments)))
            try:
                return jax.block_until_ready(compiled(*jax.device_put(arguments, jax.local_devices(backend="cpu")[0])))
            finally:
                config.update("jax_enable_x64", before)

    return run


def _require_threads() -> None:
    """Each warpgroup, and each caller, blocks a thread of XLA's pool. With too few, the interpreter would hang."""
    asked = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (threads := max(int(asked or cores), len(jax.local_devices(backend="cpu")))) < _THREADS:
        raise UnsupportedError(
            f"Mosaic's interpreter needs {_THREADS} of XLA's threads, and has {threads}. "
            f"Set PJRT_NPROC={_THREADS} before JAX is first used."
        )
