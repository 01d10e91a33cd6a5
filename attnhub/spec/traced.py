"""The values that a custom mask or score computes with: Python's operators, building an expression."""

from __future__ import annotations

import contextvars
import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.expr import Expr, Kind
from attnhub.spec.record import brief, is_array

_RUN_TIME_NUMBERS = 64  # Past this many, numbers are compiled in: a kernel's arguments must fit 4 KB.


class Tape:
    """One function's inputs: its arrays, then each number that it meets."""

    def __init__(self, limit: int) -> None:
        self.inputs: list[Any] = []
        self._limit = self._left = limit

    def count(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise SpecError(f"it takes more than {self._limit} operations, the limit")

    def number(self, value: float) -> Expr:
        if type(value) is int and not -(2**31) <= value < 2**31:
            raise SpecError(f"the integer {value} does not fit 32 bits. Use a float, or an int64 array")
        if value == 0 or math.isinf(value) or (len(self.inputs) >= _RUN_TIME_NUMBERS and not math.isnan(value)):
            return expr.lift(value + 0)
        self.inputs.append(value)
        return expr.node("number", "float" if type(value) is float else "int", len(self.inputs) - 1)


tape: contextvars.ContextVar[Tape] = contextvars.ContextVar("attnhub_tape")


def current_tape() -> Tape:
    found = tape.get(None)
    if found is None:
        raise SpecError(
            "attnhub.ops and traced values work only inside the function given to masks.custom or scores.custom."
        )
    return found


def _refuse(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise SpecError(message)

    return refuse


def _both_ways(build: Callable[[Any, Any], Expr]) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    return (lambda a, b: Traced(build(a, b))), (lambda a, b: Traced(build(b, a)))


def node_of(value: Any, kind: Kind | None = None) -> Expr:
    """A traced value's or a number's expression, promoted to `kind`: booleans to integers, and those to floats."""
    if not isinstance(value, Traced):
        value = python_number(value)
        if type(value) is bool and kind in (None, "bool"):
            return expr.lift(value)
        return current_tape().number(float(value) if kind == "float" or type(value) is float else int(value))
    found = value.node
    if found.kind == "bool" and kind in ("int", "float"):
        return expr.where(found, 1, 0) if kind == "int" else expr.where(found, 1.0, 0.0)
    return expr.apply("to_float", found) if found.kind == "int" and kind == "float" else found


def python_number(value: Any) -> float:
    if isinstance(value, TracedArray):
        raise SpecError(f"an array of shape {list(value.shape)} has only {len(value.indices)} of its indices")
    if is_array(value):
        raise SpecError(f"it captures an {brief(value)}. Pass arrays as data: custom(fn, array)")
    if type(value) is bool:
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise SpecError(f"{brief(value)} is no number")


def kind_of(*values: Any) -> Kind:
    """The kind that all are promoted to."""
    kinds = {x.node.kind if isinstance(x, Traced) else type(python_number(x)).__name__ for x in values}
    return "float" if "float" in kinds else "int" if "int" in kinds else "bool"


def operands(*values: Any) -> list[Expr]:
    """As numbers of one kind."""
    kind: Kind = "float" if kind_of(*values) == "float" else "int"
    return [node_of(value, kind) for value in values]


def _positive(value: Any) -> Expr | None:
    """A positive integer, in a form whose sign the graph shows."""
    if isinstance(value, Traced) or type(number := python_number(value)) is not int or number <= 0:
        return None
    return expr.lift(number) if number.bit_count() == 1 and number < 2**31 else expr.maximum(node_of(number), 1)


def _multiply(a: Any, b: Any) -> Expr:
    if kind_of(a, b) != "float":
        for factor, other in ((b, a), (a, b)):
            if (positive := _positive(factor)) is not None:
                return node_of(other, "int") * positive
    return Expr.__mul__(*operands(a, b))


def _divide(a: Any, b: Any, op: str) -> Expr:
    """`//` or `%`, rounding as Python's do."""
    if not isinstance(b, Traced) and python_number(b) == 0:
        raise SpecError("it divides by zero")
    if kind_of(a, b) == "float":
        x, y = operands(a, b)
        quotient = expr.apply("floor", x / y)
        return quotient if op == "floordiv" else x - quotient * y
    if (positive := _positive(b)) is not None:
        return expr.node(op, "int", None, node_of(a, "int"), positive)
    x, y = operands(a, b)
    result = expr.node(op, "int", None, expr.where(y < 0, -x, x), expr.maximum(abs(y), 1))
    return result if op == "floordiv" else expr.where(y < 0, -result, result)


def _power(a: Any, b: Any) -> Expr:
    if isinstance(b, Traced) or not float(python_number(b)).is_integer():
        if not isinstance(b, Traced) and b == 0.5:
            return expr.apply("sqrt", node_of(a, "float"))
        return expr.apply("exp", node_of(b, "float") * expr.apply("log", node_of(a, "float")))
    kind: Kind = "float" if b < 0 or kind_of(a, b) == "float" else "int"
    base = node_of(a, kind)
    result = base if b else expr.lift(1.0 if kind == "float" else 1)
    for bit in bin(abs(int(b)))[3:]:
        result = result * result * base if bit == "1" else result * result
    return expr.ONE / result if b < 0 else result


def _bitwise(name: str) -> Callable[[Any, Any], Expr]:
    def build(a: Any, b: Any) -> Expr:
        kind = kind_of(a, b)
        if kind == "float":
            raise SpecError("&, | and ^ take booleans or integers, not floats. Put comparisons in parentheses")
        x, y = node_of(a, kind), node_of(b, kind)
        if kind == "int":
            return expr.node(f"bit_{name}", "int", None, x, y)
        return x & y if name == "and" else x | y if name == "or" else (x & ~y) | (~x & y)

    return build


def _shift(a: Any, b: Any, op: str) -> Expr:
    if isinstance(b, Traced) or type(python_number(b)) is not int or not 0 <= b <= 30 or kind_of(a) == "float":
        raise SpecError("<< and >> shift an integer by a Python integer from 0 to 30")
    return expr.node(op, "int", None, node_of(a, "int"), expr.lift(1 << int(b)))


def _less(a: Expr, b: Expr) -> Expr:
    """An integer's `abs` is opened into two comparisons, which can be solved for ranges."""
    if a.kind == "int" and a.op == "abs":
        return (a.args[0] < b) & (-a.args[0] < b)
    if b.kind == "int" and b.op == "abs":
        return (a < b.args[0]) | (a < -b.args[0])
    return a < b


def _at_most(a: Expr, b: Expr) -> Expr:
    return a <= b if a.kind == "float" else ~_less(b, a)


def _equal(a: Expr, b: Expr) -> Expr:
    """`(x - y) % n == 0` becomes `x % n == y % n`: a division for each row and column, and not for each entry."""
    remainder = a if b is expr.ZERO else b if a is expr.ZERO else None
    if remainder is not None and remainder.op == "mod":
        difference, divisor = remainder.args
        difference = difference.args[0] if difference.op == "abs" else difference
        if difference.op == "sub":
            return expr.equal(difference.args[0] % divisor, difference.args[1] % divisor)
    return expr.equal(a, b)


class Traced:
    """A boolean, an integer or a float, for each (b, h, i, j)."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # so that a numpy number on the left leaves the operator to this class

    def __init__(self, node: Expr) -> None:
        current_tape().count()
        self.node = node

    __add__, __radd__ = _both_ways(lambda a, b: Expr.__add__(*operands(a, b)))
    __sub__, __rsub__ = _both_ways(lambda a, b: Expr.__sub__(*operands(a, b)))
    __mul__, __rmul__ = _both_ways(_multiply)
    __truediv__, __rtruediv__ = _both_ways(lambda a, b: node_of(a, "float") / node_of(b, "float"))
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: _divide(a, b, "floordiv"))
    __mod__, __rmod__ = _both_ways(lambda a, b: _divide(a, b, "mod"))
    __pow__, __rpow__ = _both_ways(_power)
    __and__, __rand__ = _both_ways(_bitwise("and"))
    __or__, __ror__ = _both_ways(_bitwise("or"))
    __xor__, __rxor__ = _both_ways(_bitwise("xor"))
    __lshift__, __rlshift__ = _both_ways(lambda a, b: _shift(a, b, "mul"))
    __rshift__, __rrshift__ = _both_ways(lambda a, b: _shift(a, b, "floordiv"))
    __lt__, __gt__ = _both_ways(lambda a, b: _less(*operands(a, b)))
    __le__, __ge__ = _both_ways(lambda a, b: _at_most(*operands(a, b)))

    def __eq__(self, other: Any) -> Traced:  # type: ignore[override]
        return Traced(_equal(*operands(self, other)))

    def __ne__(self, other: Any) -> Traced:  # type: ignore[override]
        return Traced(~_equal(*operands(self, other)))

    def __neg__(self) -> Traced:
        return Traced(-operands(self)[0])

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return Traced(abs(operands(self)[0]))

    def __invert__(self) -> Traced:
        if self.node.kind == "float":
            raise SpecError("~ takes a boolean or an integer, not a float")
        return Traced(~self.node if self.node.kind == "bool" else -self.node - 1)

    __bool__ = _refuse(
        "a traced value has no truth value. Use & for `and` and in `a < b < c`, | for `or`, ~ for `not`, ops.where "
        "for `if`, and ops.minimum and ops.maximum for `min` and `max`"
    )
    __index__ = __int__ = __float__ = __hash__ = _refuse(
        "a traced value is no Python number. Use attnhub.ops for math functions and conversions, and pass what it "
        "indexes as an array of data: custom(fn, array)"
    )
    __array__ = __jax_array__ = _refuse(
        "numpy and JAX cannot take a traced value. Use attnhub.ops, and pass arrays as data: custom(fn, array)"
    )

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise SpecError(
            f"torch's {getattr(function, '__name__', function)} cannot take a traced value. Use attnhub.ops, and pass "
            "arrays as data: custom(fn, array)"
        )

    def __repr__(self) -> str:
        return f"a traced {self.node.kind}"


class TracedArray:
    """An array of `data`, with the indices that it has been given so far."""

    __slots__ = ("_kind", "_slot", "indices", "shape")

    def __init__(self, slot: int, kind: Kind, shape: tuple[int, ...], indices: tuple[Expr, ...] = ()) -> None:
        self._slot, self._kind, self.shape, self.indices = slot, kind, shape, indices

    def __getitem__(self, key: Any) -> Traced | TracedArray:
        given = key if type(key) is tuple else (key,)
        if any(at is None or at is ... or isinstance(at, slice) or kind_of(at) != "int" for at in given):
            raise SpecError(f"an index must be an integer, got {brief(key)}")
        indices = (*self.indices, *map(node_of, given))
        if len(indices) > len(self.shape):
            raise SpecError(f"an array of shape {list(self.shape)} gets {len(indices)} indices")
        if len(indices) < len(self.shape):
            return TracedArray(self._slot, self._kind, self.shape, indices)
        return Traced(expr.node("load", self._kind, self._slot, *indices))

    def __len__(self) -> int:
        return self.shape[len(self.indices)]

    __iter__ = __bool__ = _refuse("an array cannot be looped over or tested. Index it")
