"""Branches, loops, variables and arithmetic for traced code, in which Python's own run at compile time."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import cutlass
import numpy as np
from cutlass import Int32, Int64, Uint32, as_numeric, cute

from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels.mlir_private import repeat, when

__all__ = [
    "Var",
    "array",
    "count",
    "divide",
    "each",
    "either",
    "fold",
    "least",
    "most",
    "repeat",
    "select",
    "times",
    "when",
]


def array(values: Any, *shape: int) -> Values:
    return np.fromiter(values, object).reshape(shape or -1)


def each(function: Callable[..., Value], *args: Values) -> Values:
    """Broadcasts, and traces the function once for entries that have the very same arguments."""
    found: dict[tuple[int, ...], Value] = {}

    def once(*values: Value) -> Value:
        key = tuple(map(id, values))
        if key not in found:
            found[key] = function(*values)
        return found[key]

    if not any(isinstance(x, np.ndarray) for x in args):
        return function(*args)
    entries = np.broadcast(*(x if isinstance(x, np.ndarray) else array([x]) for x in args))
    return array((once(*values) for values in entries), *entries.shape)


def times(x: Values, factor: Values | None) -> Values:
    return x if factor is None else each(operator.mul, x, factor)


def fold(function: Callable[[Value, Value], Value], values: Values, chains: int = 1) -> Value:
    """Independent chains hide each other's latency."""
    values = list(np.ravel(values))
    parts = [functools.reduce(function, values[n::chains]) for n in range(min(chains, len(values)))]
    return functools.reduce(function, parts)


class Var:
    """A value, or an array of one type, that lives across branches and loops. It ends up in registers."""

    def __init__(self, first: Values) -> None:
        self._shape = first.shape if isinstance(first, np.ndarray) else None
        values = [first] if self._shape is None else first.ravel()
        self._size, self._kind = len(values), type(as_numeric(values[0]))
        self._memory = cute.make_rmem_tensor(self._size, self._kind)
        self.set(first)

    def get(self) -> Values:
        return (
            self._memory[0]
            if self._shape is None
            else array((self._memory[n] for n in range(self._size)), *self._shape)
        )

    def set(self, values: Values) -> None:
        flat = (
            np.broadcast_to(values, self._shape or ()).ravel()
            if isinstance(values, np.ndarray)
            else [values] * self._size
        )
        for n, value in enumerate(flat):
            self._memory[n] = self._kind(value)


def either(condition: Value, changed: Callable[[], Values], unchanged: Values) -> Values:
    result = Var(unchanged)
    with when(condition):
        result.set(changed())
    return result.get()


@contextlib.contextmanager
def count(start: Value, stop: Value, step: Value = 1) -> Iterator[Value]:
    """A loop over a range, with a positive step."""
    index = Var(Int32(start))
    with when(Int32(start) < stop), repeat() as again:
        yield index.get()
        index.set(index.get() + step)
        again(index.get() < stop)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    if not cutlass.cutlass_dsl.is_dynamic_expression(condition):
        return as_numeric(if_true if condition else if_false)
    if_true, if_false = as_numeric(if_true), as_numeric(if_false)
    kind = Int64 if isinstance(if_false, Int64) else type(if_true)
    return kind(cutlass.select_(condition, kind(if_true).ir_value(), kind(if_false).ir_value()))


def least(a: Value, b: Value) -> Value:
    return select(a < b, a, b)


def most(a: Value, b: Value) -> Value:
    return select(a < b, b, a)


def divide(n: Value, by: Value) -> tuple[Value, Value]:
    """The quotient and remainder of 32-bit integers that are not negative."""
    quotient = Int32(Uint32(n) // Uint32(by))
    return quotient, n - quotient * by
