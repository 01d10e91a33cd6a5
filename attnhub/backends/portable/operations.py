"""What each operation of the expression graph is on arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from attnhub.backends.portable.ops import Ops
from attnhub.plugin import Array, Problem, expr

_OPERATORS: dict[str, Callable[..., Array]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "mod", "abs", "lt", "eq")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
}
_OVERFLOWS_FLOAT32 = 2.0**128 - 2.0**103


def operations(problem: Problem, ops: Ops, arrays: Sequence[Array]) -> dict[str, Callable[..., Array]]:
    """The table for `expr.evaluate`. No operation overwrites its arguments."""
    wide = problem.lse.dtype

    def scalar(value: float) -> Array:
        dtype = "bool" if isinstance(value, bool) else wide if isinstance(value, float) else "int32"
        if dtype == "int32" and value != _signed(int(value)):
            dtype = "int64"
        if dtype == "float32" and abs(value) >= _OVERFLOWS_FLOAT32:
            value = math.copysign(math.inf, value)
        return ops.full((1, 1, 1, 1), value, dtype)

    def load(slot: int, *indices: Array) -> Array:
        return widen(problem, ops, slot, arrays[slot][indices] if indices else arrays[slot].reshape(1, 1, 1, 1))

    def mix(state: Array, value: Array) -> Array:
        x = ops.cast(state, "int32") ^ ops.cast(value, "int32") * _signed(expr.MIX_MULTIPLIER)
        for shift, multiplier in expr.MIX_ROUNDS:
            x ^= _shift_right(x, shift)
            x *= _signed(multiplier)
        x ^= _shift_right(x, 16)
        return x

    casts = {"narrow": "int32", "to_int": "int32", "wide": "int64", "to_float": wide}
    return {
        **_OPERATORS,
        **{op: functools.partial(ops.cast, dtype=dtype) for op, dtype in casts.items()},
        **{op: functools.partial(ops.apply, op) for op in ("exp", "log", "tanh", "sqrt", "sin", "cos", "floor")},
        "const": scalar,
        "number": lambda slot: scalar(problem.numbers[slot]),
        "load": load,
        "mix": mix,
        "minimum": ops.minimum,
        "maximum": ops.maximum,
        "where": ops.where,
    }


def widen(problem: Problem, ops: Ops, slot: int, x: Array) -> Array:
    """Entries of one of the spec's arrays, in the dtype that expressions compute in."""
    dtype = problem.arrays[slot].dtype
    return x if dtype in ("bool", "int64") else ops.cast(x, problem.lse.dtype if "float" in dtype else "int32")


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _shift_right(x: Array, bits: int) -> Array:
    """As if x were unsigned, which torch cannot shift."""
    x = x >> bits
    x &= 2 ** (32 - bits) - 1
    return x
