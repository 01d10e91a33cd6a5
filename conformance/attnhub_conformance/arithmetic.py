"""What a custom function computes with in the oracle: numpy's integers and booleans, and floats that carry more.

A `Real` carries its derivatives, and it and each of those carries a first-order bound on the error of computing it in
float32. docs/conformance.md states each operation's share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnhub_conformance.dtypes import Floats, Values

UNIT = 2.0**-22


@dataclass(frozen=True)
class Bounded:
    value: Floats
    error: Floats

    @classmethod
    def exact(cls, value: Any) -> Bounded:
        return cls(np.asarray(value, np.float64), np.zeros(()))

    @classmethod
    def rounded(cls, value: Any, error: Any = 0.0) -> Bounded:
        return cls(np.asarray(value, np.float64), error + UNIT * np.abs(value))

    def __add__(self, other: Bounded) -> Bounded:
        return Bounded.rounded(self.value + other.value, self.error + other.error)

    def __mul__(self, other: Bounded) -> Bounded:
        error = self.error * np.abs(other.value) + other.error * np.abs(self.value)
        return Bounded.rounded(self.value * other.value, error)

    def __neg__(self) -> Bounded:
        return Bounded(-self.value, self.error)

    def through(self, function: Callable[[Floats], Any], own_error: Any = 0.0) -> Bounded:
        spread = np.abs(function(self.value + self.error) - function(self.value - self.error)) / 2
        return Bounded.rounded(function(self.value), spread + own_error)

    def where(self, condition: Values, other: Bounded) -> Bounded:
        return Bounded(np.where(condition, self.value, other.value), np.where(condition, self.error, other.error))


_ZERO, _ONE = Bounded.exact(0), Bounded.exact(1)


def _comparison(compare: Callable[[Floats, Floats], Any]) -> Callable[[Real, Any], Any]:
    return lambda x, y: compare(x.number.value, real(y).number.value)


@dataclass(frozen=True, eq=False)
class Real:
    number: Bounded
    slopes: dict[Hashable, Bounded] = field(default_factory=dict)  # its derivative by each input that it depends on

    __array_ufunc__ = None  # so that a numpy array on the left leaves the operator to this class

    @classmethod
    def input(cls, name: Hashable, number: Bounded) -> Real:
        return cls(number, {name: _ONE})

    def chained(self, result: Bounded, derivative: Bounded) -> Real:
        return Real(result, {name: slope * derivative for name, slope in self.slopes.items()})

    def __add__(self, other: Any) -> Real:
        other = real(other)
        both = {name: slope + other.slopes[name] for name, slope in self.slopes.items() if name in other.slopes}
        return Real(self.number + other.number, self.slopes | other.slopes | both)

    def __mul__(self, other: Any) -> Real:
        other = real(other)
        terms = self.chained(_ZERO, other.number) + other.chained(_ZERO, self.number)
        return Real(self.number * other.number, terms.slopes)

    def __neg__(self) -> Real:
        return Real(-self.number, {name: -slope for name, slope in self.slopes.items()})

    def __pow__(self, exponent: Any) -> Real:
        if not isinstance(exponent, int):
            return _exp(_log(self) * exponent)
        if exponent < 0:
            inverse = self.number.through(np.reciprocal)
            return self.chained(inverse, -inverse * inverse) ** -exponent
        return real(math.prod([self] * exponent))

    def __rpow__(self, base: Any) -> Real:
        return real(base) ** self

    def __sub__(self, other: Any) -> Real:
        return self + -real(other)

    def __rsub__(self, other: Any) -> Real:
        return real(other) - self

    def __truediv__(self, other: Any) -> Real:
        return self * real(other) ** -1

    def __rtruediv__(self, other: Any) -> Real:
        return real(other) / self

    def __floordiv__(self, other: Any) -> Real:
        return real(self.number.value // real(other).number.value)

    def __mod__(self, other: Any) -> Real:
        return self - self // real(other) * real(other)

    def __abs__(self) -> Real:
        return _larger(self, -self)

    __radd__, __rmul__ = __add__, __mul__
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_comparison, (np.equal, np.not_equal))


def real(x: Any) -> Real:
    if isinstance(x, Real):
        return x
    values = np.asarray(x, np.float64)
    return Real(Bounded.exact(values).where(values.astype(np.float32) == values, Bounded.rounded(values)))


def _is_float(*values: Any) -> bool:
    return any(isinstance(x, Real) or np.asarray(x).dtype.kind == "f" for x in values)


def _select(condition: Values, x: Real, y: Real) -> Real:
    slopes = {
        name: x.slopes.get(name, _ZERO).where(condition, y.slopes.get(name, _ZERO)) for name in x.slopes | y.slopes
    }
    return Real(x.number.where(condition, y.number), slopes)


def _larger(x: Real, y: Real) -> Real:
    """Where the two are within their errors of each other, either's value and derivatives may be taken."""
    first = (x > y) | np.isnan(x.number.value)
    close = np.abs(x.number.value - y.number.value) <= x.number.error + y.number.error

    def either(a: Bounded, b: Bounded) -> Bounded:
        taken = a.where(first, b)
        return Bounded(taken.value, np.where(close, np.abs(a.value - b.value) + a.error + b.error, taken.error))

    slopes = {name: either(x.slopes.get(name, _ZERO), y.slopes.get(name, _ZERO)) for name in x.slopes | y.slopes}
    return Real(either(x.number, y.number), slopes)


def _exp(x: Real) -> Real:
    result = Bounded.rounded(x.number.value, x.number.error).through(np.exp)  # x is first multiplied by log2(e)
    return x.chained(result, result)


def _log(x: Real) -> Real:
    return x.chained(x.number.through(np.log, UNIT), x.number.through(np.reciprocal))


def _wave(x: Bounded, function: Callable[[Floats], Any]) -> Bounded:
    return x.through(function, 4 * UNIT * (1 + np.abs(x.value)))


@dataclass(frozen=True)
class Ops:
    """Stands in for `attnhub.ops`."""

    tanh_error: float = 0.0  # relative, beyond that of rounding

    def where(self, condition: Values, x: Any, y: Any) -> Any:
        return _select(condition, real(x), real(y)) if _is_float(x, y) else np.where(condition, x, y)

    def abs(self, x: Any) -> Any:
        return abs(x)

    def maximum(self, x: Any, y: Any) -> Any:
        return _larger(real(x), real(y)) if _is_float(x, y) else np.maximum(x, y)

    def minimum(self, x: Any, y: Any) -> Any:
        return -self.maximum(-x, -y)

    def clip(self, x: Any, low: Any, high: Any) -> Any:
        return self.maximum(low, self.minimum(high, x))

    def floor(self, x: Any) -> Any:
        return real(np.floor(real(x).number.value)) if _is_float(x) else x

    def ceil(self, x: Any) -> Any:
        return real(np.ceil(real(x).number.value)) if _is_float(x) else x

    def to_float(self, x: Any) -> Real:
        return real(x)

    def to_int(self, x: Any) -> Values:
        return real(x).number.value.astype(np.int64)

    def exp(self, x: Any) -> Real:
        return _exp(real(x))

    def exp2(self, x: Any) -> Real:
        return _exp(real(x) * math.log(2))

    def log(self, x: Any) -> Real:
        return _log(real(x))

    def log2(self, x: Any) -> Real:
        return _log(real(x)) * math.log2(math.e)

    def sqrt(self, x: Any) -> Real:
        root = real(x).number.through(np.sqrt)
        return real(x).chained(root, root.through(lambda y: 0.5 / y))

    def sin(self, x: Any) -> Real:
        return real(x).chained(_wave(real(x).number, np.sin), _wave(real(x).number, np.cos))

    def cos(self, x: Any) -> Real:
        return real(x).chained(_wave(real(x).number, np.cos), -_wave(real(x).number, np.sin))

    def tanh(self, x: Any) -> Real:
        given = real(x).number
        result = given.through(np.tanh, UNIT + self.tanh_error * np.abs(np.tanh(given.value)))
        return real(x).chained(result, _ONE + -result * result)

    def sigmoid(self, x: Any) -> Real:
        return (self.tanh(real(x) / 2) + 1) / 2


@dataclass(frozen=True, eq=False)
class Site:
    """One reading of a float array: for each score, the place of an entry in the flattened array."""

    array: str
    places: Values


@dataclass(frozen=True)
class Table:
    """An array that a function indexes. A negative index wraps once, then all are clamped."""

    name: str
    values: Values
    given: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> Any:
        indices = (*self.given, *(key if isinstance(key, tuple) else (key,)))
        if len(indices) < self.values.ndim:
            return Table(self.name, self.values, indices)
        places = np.zeros((), np.int64)
        for index, size in zip(indices, self.values.shape, strict=True):
            places = places * size + np.clip(np.where(index < 0, index + size, index), 0, size - 1)
        found = np.take(self.values, places)
        if self.values.dtype.kind == "f":
            return Real.input(Site(self.name, places), Bounded.exact(found))
        return found if self.values.dtype == bool else found.astype(np.int64)

    def __len__(self) -> int:
        return int(self.values.shape[len(self.given)])
