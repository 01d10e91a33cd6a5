"""Python's binary operators on traced values and numbers, in the graph's own operations."""

from __future__ import annotations

import math
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.expr import Expr, Kind
from attnhub.spec.tape import Value, is_zero, kind_of, node_of, operands, python_number


def add(a: Any, b: Any) -> Expr:
    return Expr.__add__(*operands(a, b))


def subtract(a: Any, b: Any) -> Expr:
    return Expr.__sub__(*operands(a, b))


def multiply(a: Any, b: Any) -> Expr:
    """A positive factor takes a form whose sign the graph shows, so that the product can be solved for ranges."""
    if kind_of(a, b) != "float":
        for factor, other in ((b, a), (a, b)):
            if _is_positive_integer(factor):
                return node_of(other, "int") * expr.maximum(node_of(factor), 1)
    return Expr.__mul__(*operands(a, b))


def divide(a: Any, b: Any) -> Expr:
    _refuse_zero(b)
    return node_of(a, "float") / node_of(b, "float")


def divide_whole(a: Any, b: Any) -> tuple[Expr, Expr]:
    """`a // b` and `a % b`, rounding as Python's do."""
    _refuse_zero(b)
    if kind_of(a, b) == "float":
        return _divide_floats(*operands(a, b))
    if _is_positive_integer(b):
        divisor = expr.divisor(int(b), node_of)
        x = node_of(a, "int")
        return x // divisor, x % divisor
    x, y = operands(a, b)
    x, divisor = expr.where(y < 0, -x, x), expr.maximum(abs(y), 1)
    return x // divisor, expr.where(y < 0, -(x % divisor), x % divisor)


def _divide_floats(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """A rounded quotient can fall on the wrong side of a whole number, which the remainder shows."""
    quotient = expr.apply("floor", x / y)
    left = expr.where(expr.equal(quotient, 0.0), x, x - quotient * y)
    too_large = ((left < 0.0) & (y > 0.0)) | ((left > 0.0) & (y < 0.0))
    too_small = abs(left) >= abs(y)
    return (
        expr.where(too_large, quotient - 1.0, expr.where(too_small, quotient + 1.0, quotient)),
        expr.where(too_large, left + y, expr.where(too_small, left - y, left)),
    )


def _refuse_zero(divisor: Any) -> None:
    if is_zero(divisor):
        raise SpecError("it divides by zero")


def _is_positive_integer(value: Any) -> bool:
    return not isinstance(value, Value) and type(number := python_number(value)) is int and number > 0


def power(a: Any, b: Any) -> Expr:
    """A traced exponent may be negative, so it gives a float."""
    if not isinstance(b, Value):
        if float(b := python_number(b)).is_integer():
            return _fixed_power(node_of(a, "float" if b < 0 or kind_of(a, b) == "float" else "int"), int(b))
        if b == 0.5:
            return expr.apply("sqrt", node_of(a, "float"))
    if kind_of(a, b) != "float":
        exponent = node_of(b, "int")
        whole = _whole_power(node_of(a, "float"), abs(exponent), 8)
        return expr.where(exponent < 0, expr.ONE / whole, whole)
    if not isinstance(a, Value) and python_number(a) > 0:
        return expr.apply("exp", node_of(b, "float") * node_of(math.log(a)))
    return _float_power(node_of(a, "float"), node_of(b, "float"))


def _fixed_power(base: Expr, exponent: int) -> Expr:
    result = base if exponent else _one(base.kind)
    for bit in bin(abs(exponent))[3:]:
        result = result * result * base if bit == "1" else result * result
    return expr.ONE / result if exponent < 0 else result


def _whole_power(base: Expr, exponent: Expr, bits: int) -> Expr:
    """By squaring, which is exact. The last bit stands for all higher ones, where only 0, 1 and -1 stay in range."""
    result = _one(base.kind)
    for bit in range(bits):
        shifted = exponent // 2**bit
        result *= expr.where((shifted if bit == bits - 1 else shifted % 2) > 0, base, _one(base.kind))
        base *= base
    return result


def _float_power(base: Expr, exponent: Expr) -> Expr:
    """A base of 0 has a branch of its own, whose derivative is 0: through the logarithm it would be NaN."""
    whole = expr.equal(expr.apply("floor", exponent), exponent)
    size = expr.apply("exp", exponent * expr.apply("log", expr.where(whole, abs(base), base)))
    odd = expr.apply("floor", exponent * 0.5) < exponent * 0.5
    of_zero = expr.where(exponent > 0.0, 0.0, expr.where(exponent < 0.0, math.inf, 1.0))
    return expr.where(expr.equal(base, 0.0), of_zero, expr.where((base < 0.0) & odd, -size, size))


def _one(kind: Kind) -> Expr:
    return expr.ONE if kind == "float" else expr.lift(1)


def bitwise(name: str, a: Any, b: Any) -> Expr:
    kind = kind_of(a, b)
    if kind == "float":
        raise SpecError("&, | and ^ take booleans or integers, not floats. Put comparisons in parentheses")
    x, y = node_of(a, kind), node_of(b, kind)
    if kind == "int":
        return expr.node(f"bit_{name}", "int", None, x, y)
    return x & y if name == "and" else x | y if name == "or" else (x & ~y) | (~x & y)


def shift(op: str, a: Any, b: Any) -> Expr:
    """`op` is "mul" or "floordiv"."""
    if kind_of(a, b) == "float" or not (isinstance(b, Value) or 0 <= b <= 30):
        raise SpecError("<< and >> shift an integer by 0 to 30 bits")
    if isinstance(b, Value):
        factor = expr.maximum(_whole_power(expr.lift(2), expr.clamp(node_of(b, "int"), 0, 30), 5), 1)
    else:
        factor = expr.lift(1 << int(b))
    return expr.node(op, "int", None, node_of(a, "int"), factor)


def less(a: Any, b: Any) -> Expr:
    return _less(*operands(a, b))


def at_most(a: Any, b: Any) -> Expr:
    x, y = operands(a, b)
    return x <= y if x.kind == "float" else ~_less(y, x)


def _less(x: Expr, y: Expr) -> Expr:
    """An integer's `abs` is opened into two comparisons, which can be solved for ranges."""
    if x.kind == "int" and x.op == "abs":
        return (x.args[0] < y) & (-x.args[0] < y)
    if y.kind == "int" and y.op == "abs":
        return (x < y.args[0]) | (x < -y.args[0])
    return x < y


def equal(a: Any, b: Any) -> Expr:
    """`(x - y) % n == 0` becomes `x % n == y % n`: a division for each row and column, and not for each entry."""
    if is_zero(b) and (remainder := node_of(a)).op == "mod":
        difference, divisor = remainder.args
        difference = difference.args[0] if difference.op == "abs" else difference
        if difference.op == "sub":
            return expr.equal(difference.args[0] % divisor, difference.args[1] % divisor)
    return expr.equal(*operands(a, b))
