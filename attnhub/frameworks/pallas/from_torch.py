"""Lends torch's tensors to JAX, and copies the results back.

JAX runs on streams of its own, and neither allocator knows of the other's work. So the host waits before and after.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import jax
import torch

from attnhub.errors import UnsupportedError
from attnhub.frameworks.pallas.interpreter import exclusive
from attnhub.spec.problem import Device


def bind(function: Callable[..., Any], device: Device) -> Callable[..., Any]:
    # JAX would otherwise take three quarters of the GPU's memory from torch. It reads this at its first use of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    on_gpu = device.platform == "cuda"
    compiled = jax.jit(function) if on_gpu else exclusive(function)

    def settle() -> None:
        if on_gpu:
            torch.cuda.current_stream(device.ordinal).synchronize()

    def run(*arguments: Any) -> Any:
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "Backend 'pallas' cannot be captured in a CUDA graph, since it runs on JAX's streams. Name another."
            )
        tensors = jax.tree.map(_lendable, arguments)
        settle()
        with jax.enable_x64(any(x.itemsize == 8 for x in jax.tree.leaves(tensors))):
            results = jax.block_until_ready(compiled(*jax.tree.map(jax.dlpack.from_dlpack, tensors)))
        copies = jax.tree.map(lambda x: torch.utils.dlpack.from_dlpack(x).clone(), results)
        settle()
        return copies

    return run


def _lendable(x: torch.Tensor) -> torch.Tensor:
    """XLA takes only dense arrays that start on a multiple of 16 bytes, with plain strides on axes of size 1 too."""
    x = x.detach().contiguous()
    return (x.clone() if x.data_ptr() % 16 else x).view(-1).view(x.shape)
