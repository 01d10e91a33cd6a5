"""Traces a user's mask or score function to an expression."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec import expr, traced
from attnhub.spec.arguments import dtype_name
from attnhub.spec.data import kind_of
from attnhub.spec.expr import Expr
from attnhub.spec.mask import MAX_NODES
from attnhub.spec.problem import ITEM_SIZES
from attnhub.spec.record import brief, is_array
from attnhub.spec.traced import Tape, Traced, TracedArray

_KEYWORDS = ("q_pos", "kv_pos", "q_len", "kv_len", "q_start", "kv_start")


def trace(fn: Callable[..., Any], data: Sequence[Any], *, score: bool) -> tuple[Any, ...]:
    """The graph, then its inputs: the numbers and arrays that its `number` and `load` nodes count."""
    name = "scores.custom" if score else "masks.custom"
    if not callable(fn):
        raise SpecError(f"{name} takes a function, got {brief(fn)}.")
    tape = Tape(MAX_NODES)
    token = traced.tape.set(tape)
    try:
        args = [Traced(var) for var in (expr.s, expr.b, expr.h, expr.i, expr.j)[0 if score else 1 :]]
        args += [_argument(value, tape) for value in data]
        result = fn(*args, **{keyword: Traced(expr.var(keyword)) for keyword in _keywords(fn)})
        return _result(result, score), *tape.inputs
    except Exception as error:
        cause = str(error) if isinstance(error, SpecError) else f"{type(error).__name__}: {error}"
        raise SpecError(f"{name} cannot trace its function{_place(fn, error)}: {cause.rstrip('.')}.") from error
    finally:
        traced.tape.reset(token)


def _argument(value: Any, tape: Tape) -> Any:
    if not is_array(value):
        return traced.python_number(value)
    if (dtype := dtype_name(value.dtype)) not in ITEM_SIZES:
        raise SpecError(f"an array of data has dtype {dtype}. Use {', '.join(ITEM_SIZES)}")
    tape.inputs.append(value)
    array = TracedArray(len(tape.inputs) - 1, kind_of(dtype), tuple(value.shape))
    return array if array.shape else array[()]


def _keywords(fn: Callable[..., Any]) -> list[str]:
    if inspect.isfunction(fn) and not hasattr(fn, "__wrapped__") and not fn.__code__.co_kwonlyargcount:
        return []  # The usual case, without the 10 us that a signature takes.
    parameters = inspect.signature(fn).parameters.values()
    return [one.name for one in parameters if one.kind is one.KEYWORD_ONLY and one.name in _KEYWORDS]


def _result(result: Any, score: bool) -> Expr:
    if score and traced.kind_of(result) == "bool":
        raise SpecError("it returns a boolean, and a score is a number. Use masks.custom for a mask")
    if not score and traced.kind_of(result) != "bool":
        raise SpecError(f"it returns {brief(result)}, and a mask is a boolean, such as `x != 0`")
    return traced.node_of(result, "float" if score else "bool")


def _place(fn: Callable[..., Any], error: BaseException) -> str:
    """The innermost line that is in the function's own file, else outside attnhub, else the function's first."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(package)]
    own = [frame for frame in frames if code is not None and frame.filename == code.co_filename] or frames[:1]
    if own:
        return f" at {own[-1].filename}, line {own[-1].lineno}" + (f" (`{own[-1].line}`)" if own[-1].line else "")
    return "" if code is None else f" at {code.co_filename}, line {code.co_firstlineno}"
