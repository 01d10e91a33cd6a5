"""Notes down what a custom function does, to be traced later.

Dynamo cannot follow the tracer, whose graphs are interned under a lock. It can follow this, and so it guards on all
that the function reads, and leaves its numbers free to change.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from attnhub.errors import SpecError
from attnhub.spec import expr, tracing
from attnhub.spec.record import is_array
from attnhub.spec.traced import Traced

_BOTH_WAYS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_ONE_WAY = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert")
STEPS: dict[str, Callable[..., Any]] = {  # `attnhub.ops` adds its own.
    **{f"__{name}__": getattr(operator, f"__{name}__") for name in (*_BOTH_WAYS, *_ONE_WAY)},
    "index": lambda array, *indices: array[indices],
}


class Noted:
    """The result of a step. `label` names it once it is written down, and from the start for a function's argument."""

    def __init__(self, step: str, operands: Sequence[Any], shape: tuple[int, ...] = (), label: str = "") -> None:
        self.step, self.operands, self.shape, self.ndim, self.label = step, operands, shape, len(shape), label

    def __getitem__(self, key: Any) -> Noted:
        indices = key if type(key) is tuple else (key,)
        return Noted("index", (self, *indices), self.shape[len(indices) :])

    def __len__(self) -> int:
        return self.shape[0]

    def __divmod__(self: Any, other: Any) -> tuple[Noted, Noted]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Noted, Noted]:
        return other // self, other % self

    def __bool__(self) -> NoReturn:
        raise SpecError("A traced value has no truth value, and cannot be looped over.")

    __iter__ = __bool__


def _method(name: str, order: int) -> Callable[..., Noted]:
    def method(*operands: Any) -> Noted:
        return Noted(name, operands[::order])

    return method


for _name in (*_BOTH_WAYS, *_ONE_WAY):
    setattr(Noted, f"__{_name}__", _method(f"__{_name}__", 1))
for _name in _BOTH_WAYS:
    setattr(Noted, f"__r{_name}__", _method(f"__{_name}__", -1))


def note(fn: Callable[..., Any], data: Sequence[Any], *, score: bool) -> tuple[Any, ...]:
    """As `trace`, but with a text of steps in place of the graph. A step is its name, then its operands' labels."""
    inputs: list[Any] = []

    def label(value: Any) -> str:
        inputs.append(value)
        return f"input{len(inputs) - 1}"

    args = [Noted("", (), label=name) for name in "sbhij"[0 if score else 1 :]]
    args += [Noted("", (), tuple(value.shape), label(value)) if is_array(value) else value for value in data]
    result = fn(*args, **{name: Noted("", (), label=name) for name in tracing.keywords(fn)})

    def label_of(value: Any) -> str:
        if not isinstance(value, (Noted, int, float)):
            raise SpecError("A custom function computes with numbers and traced values. Pass arrays as data.")
        return value.label if isinstance(value, Noted) else label(value)

    steps: list[str] = []
    stack = [result] if isinstance(result, Noted) else []
    while stack:
        waiting = [x for x in stack[-1].operands if isinstance(x, Noted) and not x.label]
        if waiting:
            stack += waiting
        elif not (done := stack.pop()).label:
            steps.append(" ".join([done.step] + [label_of(x) for x in done.operands]))
            done.label = f"step{len(steps) - 1}"
    return ";".join([*steps, label_of(result)]), *inputs


def trace_noted(text: str, inputs: Sequence[Any], *, score: bool) -> tuple[Any, ...]:
    """What `trace` would have given for the function that was noted."""

    def replay(*args: Any) -> Any:
        names = [*"sbhij"[0 if score else 1 :], *(f"input{n}" for n in range(len(inputs)))]
        values = dict(zip(names, args, strict=True)) | {name: Traced(expr.var(name)) for name in tracing.KEYWORDS}
        *steps, result = text.split(";")
        for n, (name, *operands) in enumerate(map(str.split, steps)):
            values[f"step{n}"] = STEPS[name](*map(values.__getitem__, operands))
        return values[result]

    return tracing.trace(replay, inputs, score=score)
