"""What a trace records: a function's inputs, and the expression and kind of each value that it meets."""

from __future__ import annotations

import contextvars
import math
import numbers
from typing import Any

import numpy as np

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.expr import MAX_NODES, Expr, Kind
from attnhub.spec.record import brief, is_array

_RUN_TIME_NUMBERS = 64  # Past this many, numbers are compiled in: a kernel's arguments must fit 4 KB.


class Tape:
    """One function's inputs: its arrays, then each number that it meets."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self._operations = 0

    def count(self) -> None:
        self._operations += 1
        if self._operations > MAX_NODES:
            raise SpecError(f"it takes more than {MAX_NODES} operations, the limit")

    def number(self, value: float) -> Expr:
        if type(value) is int and not -(2**31) <= value < 2**31:
            raise SpecError(f"the integer {brief(value)} does not fit 32 bits. Use a float, or an int64 array")
        if math.isnan(value):
            value = math.nan  # Keys that hold NaN are equal only if they hold the same object.
        elif math.isinf(value) or len(self.inputs) >= _RUN_TIME_NUMBERS:
            return expr.lift(value + 0)  # Constants are interned, and -0.0 would stand for 0.0.
        self.inputs.append(value)
        return expr.node("number", "float" if type(value) is float else "int", len(self.inputs) - 1)


active: contextvars.ContextVar[Tape] = contextvars.ContextVar("attnhub_tape")


def current_tape() -> Tape:
    found = active.get(None)
    if found is None:
        raise SpecError(
            "attnhub.ops and traced values work only inside the function given to masks.custom or scores.custom."
        )
    return found


class Value:
    """An expression whose slots count the inputs of the tape on which it was made, and so mean nothing on another."""

    __slots__ = ("_node", "_tape")

    def __init__(self, node: Expr) -> None:
        self._node, self._tape = node, current_tape()
        self._tape.count()

    @property
    def node(self) -> Expr:
        if self._tape is not current_tape():
            raise SpecError("it uses a traced value of another function. Pass numbers and arrays as data")
        return self._node


def python_number(value: Any) -> float:
    if is_array(value):
        raise SpecError(f"it captures an {brief(value)}. Pass arrays as data: custom(fn, array)")
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise SpecError(f"{brief(value)} is no number")


def kind_of(*values: Any) -> Kind:
    """The kind that all are promoted to."""
    kinds = {x.node.kind if isinstance(x, Value) else type(python_number(x)).__name__ for x in values}
    return "float" if "float" in kinds else "int" if "int" in kinds else "bool"


def node_of(value: Any, kind: Kind | None = None) -> Expr:
    """A traced value's or a number's expression, promoted to `kind`: booleans to integers, and those to floats."""
    if not isinstance(value, Value):
        value = python_number(value)
        if type(value) is bool and kind in (None, "bool"):
            return expr.lift(value)
        return current_tape().number(float(value) if kind == "float" or type(value) is float else int(value))
    found = value.node
    if found.kind == "bool" and kind in ("int", "float"):
        return expr.where(found, 1, 0) if kind == "int" else expr.where(found, 1.0, 0.0)
    return expr.apply("to_float", found) if found.kind == "int" and kind == "float" else found


def operands(*values: Any) -> list[Expr]:
    """As numbers of one kind."""
    kind: Kind = "float" if kind_of(*values) == "float" else "int"
    return [node_of(value, kind) for value in values]


def is_zero(value: Any) -> bool:
    """Whether it is a Python number, and 0."""
    return not isinstance(value, Value) and python_number(value) == 0
