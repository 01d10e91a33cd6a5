"""Calls from JAX, under jit, with gradients by vjp."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnhub_conformance.call import Call, Normal, View
from attnhub_conformance.drivers.base import Arrays, Driver, Form, Function, Unavailable, attend, differentiated
from attnhub_conformance.dtypes import Stored
from attnhub_conformance.specs import build_spec


class JaxDriver(Driver):
    traces = True

    def __init__(self, device: str) -> None:
        try:
            devices = jax.devices("cpu" if device == "cpu" else "gpu")
        except RuntimeError as error:
            raise Unavailable(f"JAX finds no GPU: {error}") from error
        self.device = devices[0]
        self.gpus = 0 if device == "cpu" else len(devices)

    @contextlib.contextmanager
    def settings(self, calls: Sequence[Call]) -> Iterator[None]:
        dtypes = {call.dtype for call in calls}
        dtypes |= {array.dtype for call in calls for array in call.spec_arrays().values()}
        precision = "highest" if "float32" in dtypes else None
        dtypes |= {call.out_dtype or call.dtype for call in calls}
        # Set for the process, not the thread: callbacks run on threads of their own.
        config: Any = jax.config
        before = config.jax_enable_x64
        config.update("jax_enable_x64", not dtypes.isdisjoint({"float64", "int64"}))
        try:
            with jax.default_device(self.device), jax.default_matmul_precision(precision):
                yield
        finally:
            config.update("jax_enable_x64", before)

    def put(self, stored: Stored, view: View | None = None) -> jax.Array:
        array: jax.Array = jax.device_put(stored.values.astype(jnp.dtype(stored.dtype)), self.device)
        return array

    def get(self, array: jax.Array) -> Stored:
        return Stored(np.asarray(array).astype(np.float64), array.dtype.name)

    def bind(self, call: Call, backend: str, form: Form) -> Function:
        return _jitted(call.but(values=Normal(), unused="nan", views=()), backend, form)


@functools.lru_cache(maxsize=64)  # calls that differ only in contents share one compilation
def _jitted(call: Call, backend: str, form: Form) -> Function:
    return jax.jit(without_jit(call, backend, form))


def without_jit(call: Call, backend: str, form: Form) -> Function:
    read, wanted = differentiated(call)

    def forward(arrays: Arrays) -> Arrays:
        return attend(build_spec(call, arrays), arrays, backend, form)

    def with_gradients(arrays: Arrays) -> Arrays:
        def of_leaves(leaves: Arrays) -> tuple[Arrays, Arrays]:
            results = forward(arrays | leaves)
            return {name: results[name] for name in read}, results

        results: Arrays
        _, pull_back, results = jax.vjp(of_leaves, {name: arrays[name] for name in wanted}, has_aux=True)
        (gradients,) = pull_back({name: arrays[f"d{name}"] for name in read})
        return results | {f"d{name}": gradients[name] for name in wanted}

    return with_gradients if form is Form.GRADIENTS else forward
