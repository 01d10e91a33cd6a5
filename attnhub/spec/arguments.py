"""Checks of single arguments, made when a Spec, layout or mask is built. Shapes are checked against a call later."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec.expr import Kind
from attnhub.spec.record import FLOATS, INTEGERS, Array, brief, is_array

MAX_POSITION = 2**30
INDEX_DTYPES = ("int32", "int64")
INTEGER_DTYPES = ("int8", "uint8", "int16", *INDEX_DTYPES)
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
FP8, FP8_LARGEST = "float8_e4m3fn", 448.0


def array(name: str, value: Array) -> Array:
    if not is_array(value):
        raise SpecError(f"{name} must be a torch tensor or a JAX array, got {brief(value)}.")
    return value


def optional_array(name: str, value: Array | None) -> Array | None:
    return None if value is None else array(name, value)


def integer(name: str, value: int | Array, least: int, advice: str = "") -> int | Array:
    """A Python integer of at least `least`, or an array, whose contents are not read."""
    if type(value) not in INTEGERS:
        if is_array(value):
            return value
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise SpecError(f"{name} must be an integer or an integer array, got {brief(value)}.")
        value = int(value)
    if value < least:
        raise SpecError(f"{name} must be at least {least}, got {brief(value)}.{advice}")
    return value


def python_integer(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SpecError(f"{name} must be a Python integer, got {brief(value)}.")
    return int(integer(name, value, least))


def integers(name: str, value: int | Sequence[int], least: int, counts: Sequence[int]) -> tuple[int, ...]:
    """One Python integer, or a tuple or list of as many as one of `counts`. Past 2^30, each counts as 2^30."""
    values: Sequence[Any] = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in counts:
        many = " or ".join(map(str, dict.fromkeys(counts)))
        raise SpecError(f"{name} must be {many} integer{'s' * (max(counts) > 1)}, got {brief(value)}.")
    return tuple(min(python_integer(name, x, least), MAX_POSITION) for x in values)


def offset(name: str, value: int | Array) -> int | Array:
    value = integer(name, value, -MAX_POSITION)
    if type(value) is int and value > MAX_POSITION:
        raise SpecError(f"{name} must be at most 2^30, got {brief(value)}.")
    return value


def finite(name: str, value: float) -> float:
    if type(value) not in FLOATS and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise SpecError(f"{name} must be a Python number, got {brief(value)}.")
    if not (abs(value) <= sys.float_info.max if isinstance(value, int) else abs(value) < math.inf):
        raise SpecError(f"{name} must be finite, got {brief(value)}.")
    return float(value)


def choice(name: str, value: Any, options: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in options:
        raise SpecError(f"{name} must be {' or '.join(map(repr, options))}, got {brief(value)}.")
    return options[options.index(value)]


def dtype_kind(dtype: str) -> Kind:
    return "bool" if dtype == "bool" else "float" if dtype in FLOAT_DTYPES else "int"


def dtype_name(dtype: Any) -> str:
    """ "bfloat16" for torch.bfloat16, jnp.bfloat16, a numpy dtype or that name."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
