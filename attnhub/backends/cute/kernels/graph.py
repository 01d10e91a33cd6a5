"""Evaluates the expression graph, for one token or for all of a thread's entries of a tile."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from attnhub.backends.cute.arguments import Data
from attnhub.backends.cute.graphs import Graphs
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import each, least, most, select
from attnhub.plugin import ITEM_SIZES, Expr, expr

LOG2_E = math.log2(math.e)


def _mix(state: Value, value: Value) -> Value:
    x = Uint32(state) ^ Uint32(value) * Uint32(expr.MIX_MULTIPLIER)
    for shift, multiplier in expr.MIX_ROUNDS:
        x = (x ^ x >> Uint32(shift)) * Uint32(multiplier)
    return Int32(x ^ x >> Uint32(16))


_TABLE: dict[str, Callable[..., Value]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "floordiv", "lt", "eq")},
    **{op: getattr(cute.math, op) for op in ("log", "tanh", "sqrt", "sin", "cos", "floor")},
    "div": operator.truediv,
    "mod": lambda a, b: a - a // b * b,
    "minimum": least,
    "maximum": most,
    "abs": lambda x: most(x, -x),
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "mix": _mix,
    "narrow": Int32,
    "wide": Int64,
    "exp": lambda x: hw.approximate("ex2", x * LOG2_E),
    "to_float": Float32,
    "to_int": Int32,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: x ^ Boolean(True),
    "where": select,
}
_OF_FLOATS: dict[str, Callable[..., Value]] = {
    "minimum": lambda a, b: cute.arch.fmin(a, b, nan=True),
    "maximum": lambda a, b: cute.arch.fmax(a, b, nan=True),
    "abs": cute.math.abs,
}


class Scope:
    """Expressions' values, each traced once, given b, h and the tokens `q` and `kv`, counted in storage.

    A variable may be given as a function, which is called if it is needed.
    """

    def __init__(self, data: Data, graphs: Graphs, known: Mapping[Expr, Values] | None = None, **given: Values) -> None:
        self._data, self._graphs, self._given, self._known = data, graphs, given, dict(known or {})

    def given(self, **more: Values) -> Scope:
        """A scope of its own, as a branch or a loop needs: what is traced there does not outlive it."""
        return Scope(self._data, self._graphs, self._known, **self._given | more)

    def knowing(self, part: Expr, value: Values) -> Scope:
        return Scope(self._data, self._graphs, self._known | {part: value}, **self._given)

    def __call__(self, root: Expr) -> Values:
        for part in expr.walk([root], lambda part: part not in self._known):
            if part not in self._known:
                self._known[part] = self._value(part, [self._known[arg] for arg in part.args])
        return self._known[root]

    def prepare(self, root: Expr | None, unknown: str) -> None:
        """Traces, here and now, all below `root` that reads none of these variables."""
        for part in expr.walk([] if root is None else [root]):
            if part.reads.isdisjoint(unknown):
                self(part)

    def _value(self, part: Expr, args: list[Values]) -> Values:
        op, last = part.op, part.args[-1] if args else part
        if op == "var":
            return self._variable(part.value)
        if op == "const":
            return kind_of(part)(part.value)
        if op == "number":
            return self._data.numbers[part.value]
        if op == "load":
            return self._load(part.value, args)
        if op in ("floordiv", "mod") and last.op == "const" and last.value.bit_count() == 1:
            return each(lambda x: _by_power_of_2(op, x, last), args[0])
        if op == "div" and "s" in part.reads:  # Only what is rounded to an index or compared needs the last bit.
            return each(operator.mul, args[0], each(lambda x: hw.approximate("rcp", x), args[1]))
        if op == "tanh" and "s" in part.reads:
            return each(lambda x: hw.approximate("tanh", x), *args)
        if any(arg.kind == "float" for arg in part.args) and op in ("lt", "eq"):
            args = [each(Float32, arg) for arg in args]
        return each((part.kind == "float" and _OF_FLOATS.get(op)) or _TABLE[op], *args)

    def _variable(self, name: str) -> Values:
        if name in ("i", "j"):
            side = "q" if name == "i" else "kv"
            return self(expr.var(side) - getattr(self._graphs.sequences, f"{side}_start"))
        if name not in self._given:
            return self(getattr(self._graphs.sequences, name))
        value = self._given[name]
        return value() if callable(value) else value

    def _load(self, slot: int, indices: list[Values]) -> Values:
        (address, *strides), stored = self._data.arrays[slot], self._graphs.arrays[slot]
        if stored.dense:
            strides[-1] = Int64(ITEM_SIZES[stored.dtype])
        for index, stride in sorted(zip(indices, strides, strict=True), key=lambda pair: _size(pair[0])):
            address = each(operator.add, address, each(lambda n, by: Int64(n) * by, index, stride))
        return each(lambda at: hw.load_as(at, stored.dtype), address)


def _by_power_of_2(op: str, x: Value, divisor: Expr) -> Value:
    kind = Int64 if divisor.wide or isinstance(x, Int64) else Int32
    return kind(x) >> divisor.value.bit_length() - 1 if op == "floordiv" else kind(x) & kind(divisor.value - 1)


def kind_of(part: Expr) -> Any:
    return Boolean if part.kind == "bool" else Float32 if part.kind == "float" else Int64 if part.wide else Int32


def _size(x: Values) -> int:
    return int(x.size) if isinstance(x, np.ndarray) else 0
