"""Evaluates a call's expressions with numpy, in the integers that a kernel has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from attnhub.spec import expr
from attnhub.spec.arguments import dtype_kind
from attnhub.spec.expr import Expr
from attnhub.spec.problem import Problem


def _mix(state: Any, value: Any) -> Any:
    x = state.astype(np.uint32) ^ value.astype(np.uint32) * np.uint32(expr.MIX_MULTIPLIER)
    for shift, multiplier in expr.MIX_ROUNDS:
        x = (x ^ x >> np.uint32(shift)) * np.uint32(multiplier)
    return (x ^ x >> np.uint32(16)).astype(np.int32)


_TABLE: dict[str, Callable[..., Any]] = {
    **{op: expr.PYTHON[op] for op in ("add", "sub", "mul", "floordiv", "mod", "abs", "lt", "eq", "and", "or")},
    **{op: getattr(np, op) for op in ("minimum", "maximum", "where", "exp", "log", "tanh", "sqrt", "sin", "cos")},
    **{f"bit_{op}": getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor")},
    "floor": np.floor,
    "div": np.divide,
    "not": np.logical_not,
    "mix": _mix,
    "narrow": lambda x: x.astype(np.int32),
    "to_int": lambda x: x.astype(np.int32),
    "wide": lambda x: x.astype(np.int64),
}


class Host:
    """Evaluates for the sequences `b`, an integer or an array. `read(slot)` gives an array's contents."""

    def __init__(self, problem: Problem, read: Callable[[int], Any], b: Any) -> None:
        self._problem, self._read = problem, read
        self._floats = np.dtype(problem.lse.dtype)
        self._table = _TABLE | {
            "const": self._held,
            "number": lambda slot: self._held(problem.numbers[slot]),
            "load": self._load,
            "to_float": lambda x: x.astype(self._floats),
        }
        self.known: dict[str, Any] = {"b": np.asarray(b, np.int32)}
        self.known |= zip(problem.sequences._fields, self(problem.sequences), strict=True)

    def __call__(self, roots: Iterable[Expr], variables: Mapping[str, Any] | None = None) -> list[Any]:
        with np.errstate(all="ignore"):
            given = {name: self._held(x) for name, x in (variables or {}).items()}
            return expr.evaluate(roots, self._table, self.known | given)

    def _held(self, value: Any) -> Any:
        """numpy's own values stay as they are."""
        if type(value) is int:
            return np.int32(value) if -(2**31) <= value < 2**31 else np.int64(value)
        return self._floats.type(value) if type(value) is float else np.asarray(value)

    def _load(self, slot: int, *indices: Any) -> Any:
        dtype = self._problem.arrays[slot].dtype
        held = {"bool": np.bool_, "int": np.int64 if dtype == "int64" else np.int32, "float": self._floats}
        return _gather(np.asarray(self._read(slot)), indices).astype(held[dtype_kind(dtype)], copy=False)


def _gather(x: Any, indices: tuple[Any, ...]) -> Any:
    """x[indices]. Where the last is a range along an axis of its own, whole rows are copied, which is far quicker."""
    if len(indices) > 1 and (last := indices[-1]).ndim == 1 and len(last) > 1:
        leading = indices[:-1]
        if all(index.shape[-1:] in ((), (1,)) for index in leading) and (last[1:] - last[:-1] == 1).all():
            return x[(*(index.reshape(index.shape[:-1]) for index in leading), slice(last[0], last[-1] + 1))]
    return x[indices]
