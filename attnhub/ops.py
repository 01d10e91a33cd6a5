"""The functions that a custom mask or score may call. Each takes traced values and numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec import expr, noted
from attnhub.spec.tape import kind_of, node_of, operands
from attnhub.spec.traced import Traced

__all__ = [
    "abs",
    "ceil",
    "clip",
    "cos",
    "exp",
    "exp2",
    "floor",
    "log",
    "log2",
    "maximum",
    "minimum",
    "sigmoid",
    "sin",
    "sqrt",
    "tanh",
    "to_float",
    "to_int",
    "where",
]


def _traced(x: Any) -> Traced:
    return Traced(operands(x)[0])


def _of_a_float(op: str) -> Callable[[Any], Traced]:
    return lambda x: Traced(expr.apply(op, node_of(x, "float")))


exp, log, tanh, sqrt, sin, cos = map(_of_a_float, ("exp", "log", "tanh", "sqrt", "sin", "cos"))


def where(condition: Any, if_true: Any, if_false: Any) -> Traced:
    """The value not chosen is discarded, and so is its derivative, NaN included."""
    if kind_of(condition) != "bool":
        raise SpecError("ops.where's condition must be a boolean")
    kind, test = kind_of(if_true, if_false), node_of(condition)
    x, y = node_of(if_true, kind), node_of(if_false, kind)
    return Traced((test & x) | (~test & y) if kind == "bool" else expr.where(test, x, y))


def abs(x: Any) -> Traced:
    return _traced(x).__abs__()


def minimum(x: Any, y: Any) -> Traced:
    return Traced(expr.minimum(*operands(x, y)))


def maximum(x: Any, y: Any) -> Traced:
    return Traced(expr.maximum(*operands(x, y)))


def clip(x: Any, low: Any, high: Any) -> Traced:
    return minimum(maximum(x, low), high)


def floor(x: Any) -> Traced:
    """Of the same kind as x: `to_int` makes an index of it."""
    return Traced(expr.apply("floor", node_of(x)) if kind_of(x) == "float" else node_of(x, "int"))


def ceil(x: Any) -> Traced:
    return -floor(-_traced(x))


def exp2(x: Any) -> Traced:
    """Exact for an integer."""
    return 2 ** _traced(x)


def log2(x: Any) -> Traced:
    """Exact for an integer that is a power of two, so that `floor(log2(n))` steps where it should."""
    x = _traced(x)
    result = log(x) / math.log(2)
    return result if kind_of(x) == "float" else where((x & (x - 1)) == 0, floor(result + 0.5), result)


def sigmoid(x: Any) -> Traced:
    x = to_float(x)
    small = exp(where(x < 0, x, -x))  # It cannot overflow, which would make the derivative NaN.
    return where(x < 0, small, 1) / (1 + small)


def to_float(x: Any) -> Traced:
    return Traced(node_of(x, "float"))


def to_int(x: Any) -> Traced:
    """Rounds towards zero, to 32 bits."""
    return Traced(expr.apply("to_int", node_of(x)) if kind_of(x) == "float" else node_of(x, "int"))


noted.STEPS.update({name: globals()[name] for name in __all__})
