"""Makes arrays and times kernels in JAX, for tuning."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnhub.dispatch.trial import Operands, Timer
from attnhub.spec.problem import ArrayInfo
from attnhub.spec.record import Array

_MOST_CALLS = 8  # in one sample
_SAMPLE_BYTES = 256 << 20


class JaxRig:
    xp = jnp

    def __init__(self, device: Any) -> None:
        self._device, self._generator = device, np.random.default_rng(0)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        with jax.core.eval_context(), jax.default_device(self._device):
            yield

    def normal(self, info: ArrayInfo, deviation: float) -> Array:
        """Drawn on the host, which is quicker than compiling a generator for each shape."""
        values = self._generator.standard_normal(info.shape, np.float32) * np.float32(deviation)
        return self.own(values.astype(jnp.dtype(info.dtype)))

    def own(self, array: Array) -> Array:
        return jax.device_put(array, self._device)

    def widen(self, array: Array) -> Array:
        return array if array.dtype == jnp.float64 else array.astype(jnp.float32)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def timer(self, function: Callable[..., Any], operands: Operands, size: int) -> Timer:
        """JAX has only the host's clock, so on an accelerator a small call is made several times in one program.

        Each has parameters of its own, or XLA would merge them.
        """
        calls = 1 if self._device.platform == "cpu" else min(max(_SAMPLE_BYTES // size, 1), _MOST_CALLS)
        once = jax.jit(function)
        program, batch = jax.jit(lambda batch: [once(*one) for one in batch]), [operands] * calls

        def sample() -> float:
            began = time.perf_counter_ns()
            jax.block_until_ready(program(batch))  # type: ignore[no-untyped-call]
            return (time.perf_counter_ns() - began) / 1e3 / calls

        sample()
        return sample
