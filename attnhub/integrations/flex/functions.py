"""What torch's elementwise functions and methods compute, on attnhub's traced values: the steps that it notes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from attnhub import ops
from attnhub.errors import SpecError
from attnhub.spec.expr import Kind
from attnhub.spec.noted import STEPS
from attnhub.spec.tape import Value, kind_of, node_of
from attnhub.spec.traced import Traced

_DTYPES: dict[Kind, torch.dtype] = {"bool": torch.bool, "int": torch.int32, "float": torch.float32}


def _truth(x: Any) -> Any:
    return x if kind_of(x) == "bool" else x != 0


def _cast(x: Any, *args: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """The target is a dtype, or a value whose dtype to take. Floats keep the softmax's precision."""
    for target in args:
        if isinstance(target, torch.dtype | Value):
            dtype = target if isinstance(target, torch.dtype) else _DTYPES[kind_of(target)]
    if dtype is None:
        return x
    if dtype in (torch.int8, torch.uint8, torch.int16) and kind_of(x) != "bool":
        raise SpecError(f"attnhub has no arithmetic in {dtype}")
    return _truth(x) if dtype is torch.bool else ops.to_float(x) if dtype.is_floating_point else ops.to_int(x)


def _constant(like: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return _cast(value, dtype=dtype or _DTYPES[kind_of(like)])


def _new_full(like: Any, size: tuple[int, ...], fill_value: Any, **options: Any) -> Any:
    if any(axis != 1 for axis in size):
        raise SpecError(f"it makes a tensor of shape {list(size)}, and only single values are traced")
    return _constant(like, fill_value, **options)


def _add(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return x | other if kind_of(x, other) == "bool" else x + (other if alpha is None else alpha * other)


def _subtract(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return x - (other if alpha is None else alpha * other)


def _multiply(x: Any, other: Any) -> Any:
    return x & other if kind_of(x, other) == "bool" else x * other


def _sign(x: Any) -> Any:
    return _cast(ops.where(x > 0, 1, ops.where(x < 0, -1, 0)), dtype=_DTYPES[kind_of(x)])


def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return _sign(x) * _sign(other) * (abs(x) // abs(other))
    return {None: operator.truediv, "floor": operator.floordiv}[rounding_mode](x, other)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else ops.maximum(x, min)
    return x if max is None else ops.minimum(x, max)


def _of_two(function: Callable[..., Any], logical: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Any, other: Any) -> Any:
        return (logical if kind_of(x, other) == "bool" else function)(x, other)

    return apply


def _softplus(x: Any) -> Any:
    return ops.where(x > 0, x, 0) + ops.log(1 + ops.exp(ops.where(x > 0, -x, x)))


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(y, x)


_BINARY: dict[str, Callable[..., Any]] = {"add": _add, "sub": _subtract, "mul": _multiply} | {
    name: getattr(operator, f"__{name}__")
    for name in ("truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"__{name}__": function for name, function in _BINARY.items()},
    **{f"__r{name}__": _reflected(function) for name, function in _BINARY.items()},
    **{f"__{name}__": getattr(operator, name) for name in (*_COMPARISONS, "neg", "pos", "abs", "invert", "getitem")},
}

# Each key lists the names that torch has for one function.
_NAMED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _COMPARISONS},
    **{name: getattr(ops, name) for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "sigmoid")},
    "add": _add,
    "sub subtract": _subtract,
    "mul multiply": _multiply,
    "div divide true_divide": _divide,
    "__rdiv__": _reflected(operator.truediv),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": lambda x, other: _sign(x) * (abs(x) % abs(other)),
    "pow": operator.pow,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "log1p": lambda x: ops.log(1 + x),
    "neg negative": operator.neg,
    "abs absolute": ops.abs,
    "sign sgn": _sign,
    "floor": ops.floor,
    "ceil": ops.ceil,
    "trunc": lambda x: _sign(x) * ops.floor(abs(x)),
    "relu": lambda x, inplace=False: ops.where(x > 0, x, 0),
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "minimum min": _of_two(ops.minimum, operator.and_),
    "maximum max": _of_two(ops.maximum, operator.or_),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "where": lambda condition, input, other: ops.where(condition, input, other),
    "where_kept": lambda x, condition, other: ops.where(condition, x, other),  # the method, whose order differs
    "masked_fill": lambda x, mask, value: ops.where(mask, _constant(x, value), x),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "logical_and": lambda x, other: _truth(x) & _truth(other),
    "logical_or": lambda x, other: _truth(x) | _truth(other),
    "logical_xor": lambda x, other: _truth(x) ^ _truth(other),
    "logical_not": lambda x: ~_truth(x),
    "to type type_as": _cast,
    "bool": _truth,
    "int long": ops.to_int,
    "float double half bfloat16": ops.to_float,
    "clone contiguous": lambda x: x,
    "new_tensor": _constant,
    "new_full": _new_full,
    "new_zeros": lambda like, size, **options: _new_full(like, size, False, **options),
    "new_ones": lambda like, size, **options: _new_full(like, size, True, **options),
    "full_like": lambda like, fill_value, **options: _constant(like, fill_value, **options),
    "zeros_like": lambda like, **options: _constant(like, False, **options),
    "ones_like": lambda like, **options: _constant(like, True, **options),
}
_FUNCTIONS = OPERATORS | {name: function for names, function in _NAMED.items() for name in names.split()}
_KEYWORDS = "alpha condition device dtype exponent fill_value inplace input mask max min other rounding_mode size value"
_CONSTANTS = (None, True, False, "trunc", "floor", *(x for x in vars(torch).values() if isinstance(x, torch.dtype)))
_ARITHMETIC = {
    f"{around}{side}{name}{around}"
    for name in ("add", "sub", "mul")
    for around, side in (("", ""), ("__", ""), ("__", "r"))
}


class _Keyword(NamedTuple):
    name: str
    value: Any


def _step(name: str, *operands: Any) -> Any:
    args = [x for x in operands if not isinstance(x, _Keyword)]
    result = _FUNCTIONS[name](*args, **dict(x for x in operands if isinstance(x, _Keyword)))
    return Traced(node_of(result)) if isinstance(result, bool) else result  # Python's ~ makes an integer of a bool.


STEPS.update({f"torch.{name}": partial(_step, name) for name in _FUNCTIONS})
STEPS.update({f"torch.keyword.{name}": partial(_Keyword, name) for name in _KEYWORDS.split()})
STEPS.update({f"torch.constant.{value}": partial(lambda value: value, value) for value in _CONSTANTS})
STEPS["torch.tuple"] = lambda *items: items


def result_dtype(name: str, operands: list[torch.dtype | None]) -> torch.dtype | None:
    """That of an array's entry or of plain arithmetic, from the operands' dtypes. None for the rest."""
    if name not in _ARITHMETIC:
        return operands[0] if name == "__getitem__" else None
    if any(x is not None and x.is_floating_point for x in operands):
        return torch.float32
    return torch.int32 if all(x in (torch.int32, torch.int64) for x in operands) else None
