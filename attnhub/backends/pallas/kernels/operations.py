"""The expression graph's operations on a matrix in registers: the array ones, less those that Mosaic cannot lower."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.machine import Machine
from attnhub.backends.pallas.kernels.tiles import full
from attnhub.backends.portable.jax_ops import JaxOps
from attnhub.backends.portable.operations import operations
from attnhub.plugin import Problem


class Operations(JaxOps):
    def __init__(self, machine: Machine, problem: Problem, arrays: dict[int, Ref], columns: int) -> None:
        self._machine, self._arrays, self._columns, self._problem = machine, arrays, columns, problem
        own: dict[str, Any] = {"load": self._load, "floordiv": _floordiv, "mod": _mod, "floor": _floor}
        self.table: dict[str, Callable[..., Value]] = operations(problem, self, ()) | own

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Any:
        return full(self._columns, value, dtype)

    def _load(self, slot: int, *indices: Value) -> Value:
        dtype = self._problem.arrays[slot].dtype
        x = self._machine.gather(self._arrays[slot], indices)
        x = x if dtype == "int64" else x.astype(jnp.float32 if "float" in dtype else jnp.int32)
        return x != 0 if dtype == "bool" else x


def _mod(x: Value, y: Value) -> Value:
    """y is positive."""
    dtype = jnp.result_type(x, y)
    remainder = lax.rem(x.astype(dtype), y.astype(dtype))
    return jnp.where(remainder < 0, remainder + y, remainder)


def _floordiv(x: Value, y: Value) -> Value:
    dtype = jnp.result_type(x, y)
    quotient = lax.div(x.astype(dtype), y.astype(dtype))
    return jnp.where(quotient * y > x, quotient - 1, quotient)


def _floor(x: Value) -> Value:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)
