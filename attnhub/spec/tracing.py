"""Traces a user's mask or score function to an expression."""

from __future__ import annotations

import functools
import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec import expr, tape
from attnhub.spec.arguments import dtype_kind, dtype_name
from attnhub.spec.expr import Expr
from attnhub.spec.problem import ITEM_SIZES
from attnhub.spec.record import brief, is_array
from attnhub.spec.traced import Traced, TracedArray

KEYWORDS = ("q_pos", "kv_pos", "q_len", "kv_len", "q_start", "kv_start")


def trace(fn: Callable[..., Any], data: Sequence[Any], *, score: bool) -> tuple[Any, ...]:
    """The graph, then its inputs: the numbers and arrays that its `number` and `load` nodes count."""
    name = "scores.custom" if score else "masks.custom"
    if not callable(fn):
        raise SpecError(f"{name} takes a function, got {brief(fn)}.")
    recording = tape.Tape()
    token = tape.active.set(recording)
    try:
        args = [Traced(var) for var in (expr.s, expr.b, expr.h, expr.i, expr.j)[0 if score else 1 :]]
        args += [_argument(value, recording.inputs) for value in data]
        result = fn(*args, **{keyword: Traced(expr.var(keyword)) for keyword in keywords(fn)})
        return expr.within_limit("it", _result(result, score)), *recording.inputs
    except Exception as error:
        cause = str(error) if isinstance(error, SpecError) else f"{type(error).__name__}: {error!s:.300}"
        raise SpecError(f"{name} cannot trace its function{_place(fn, error)}: {cause.rstrip('.')}.") from error
    finally:
        tape.active.reset(token)


def _argument(value: Any, inputs: list[Any]) -> Any:
    if not is_array(value):
        return tape.python_number(value)
    if (dtype := dtype_name(value.dtype)) not in ITEM_SIZES:
        raise SpecError(f"an array of data has dtype {dtype}. Use {', '.join(ITEM_SIZES)}")
    inputs.append(value)
    array = TracedArray(expr.node("load", dtype_kind(dtype), len(inputs) - 1), tuple(value.shape))
    return array if array.shape else array[()]


def keywords(fn: Callable[..., Any]) -> list[str]:
    if inspect.isfunction(fn) and not hasattr(fn, "__wrapped__") and not fn.__code__.co_kwonlyargcount:
        return []  # The usual case, without the 10 us that a signature takes.
    parameters = inspect.signature(fn).parameters.values()
    unbound = set(KEYWORDS).difference(fn.keywords if isinstance(fn, functools.partial) else ())
    return [one.name for one in parameters if one.kind is one.KEYWORD_ONLY and one.name in unbound]


def _result(result: Any, score: bool) -> Expr:
    if score and tape.kind_of(result) == "bool":
        raise SpecError("it returns a boolean, and a score is a number. Use masks.custom for a mask")
    if not score and tape.kind_of(result) != "bool":
        raise SpecError(f"it returns {brief(result)}, and a mask is a boolean, such as `x != 0`")
    return tape.node_of(result, "float" if score else "bool")


def _place(fn: Callable[..., Any], error: BaseException) -> str:
    """The innermost line in the function's own file, or its first if it had not begun or had ended."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(package)]
    if not frames:
        return "" if code is None else f" at {code.co_filename}, line {code.co_firstlineno}"
    files = [frame.filename for frame in frames]
    own = code.co_filename if code is not None and code.co_filename in files else files[0]
    last = next(frame for frame in reversed(frames) if frame.filename == own)
    return f" at {own}, line {last.lineno}" + (f" (`{last.line:.200}`)" if last.line else "")
