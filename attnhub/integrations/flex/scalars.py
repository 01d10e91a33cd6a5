"""Stand-ins for the 0-d tensors that FlexAttention's functions compute with. Each wraps a traced value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnhub.errors import SpecError
from attnhub.integrations.flex.functions import DTYPES, FUNCTIONS, OPERATORS
from attnhub.spec.record import brief
from attnhub.spec.tape import current_tape, kind_of, node_of
from attnhub.spec.traced import Traced, TracedArray
from attnhub.spec.tracing import argument


class Recorder(torch.overrides.TorchFunctionMode):
    """Runs one function on stand-ins. It is `repeatable` unless it computes with real tensors, or reads one."""

    def __init__(self) -> None:
        super().__init__()
        self.repeatable = True
        self._captured: dict[int, Any] = {}

    def adapt(self, mod: Callable[..., Any]) -> Callable[..., Any]:
        """The function as `masks.custom` and `scores.custom` take it."""

        @functools.wraps(mod, assigned=(), updated=())  # so that an error names the user's line
        def run(*values: Any) -> Any:
            with self:
                result = mod(*(Scalar(self, value) for value in values))
            return self.operand(result)

        return run

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self.repeatable &= Scalar in types
        return func(*args, **(kwargs or {}))

    def call(self, name: str, *args: Any, **keywords: Any) -> Scalar:
        if name not in FUNCTIONS:
            raise SpecError(f"attnhub has no counterpart of torch's {name}")
        whole = args[:1] if name == "__getitem__" else ()
        operands = (*map(self._array, whole), *map(self.operand, args[len(whole) :]))
        result = FUNCTIONS[name](*operands, **{key: self.operand(x) for key, x in keywords.items()})
        return Scalar(self, result if isinstance(result, Traced) else Traced(node_of(result)))

    def operand(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.operand, value))
        array = self._array(value)
        if isinstance(array, TracedArray) and set(array.shape) == {1}:
            return array[(0,) * array.ndim]
        return array

    def _array(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.traced if isinstance(value, Scalar) else value
        repeatable = self.repeatable  # What is read here is not the function's doing.
        if value.ndim == 0 and value.is_cpu and not value.requires_grad:  # torch lets it join tensors of any device
            self.repeatable = False
            return value.item()
        if id(value) not in self._captured:
            self._captured[id(value)] = argument(value, current_tape().inputs)
        self.repeatable = repeatable
        return self._captured[id(value)]


class Scalar:
    """An index, a score, or what is computed from them."""

    __slots__ = ("recorder", "traced")
    __array_ufunc__ = None
    device = None  # Constants are made on the default device, and read at once.

    def __init__(self, recorder: Recorder, traced: Any) -> None:
        self.recorder, self.traced = recorder, traced

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[kind_of(self.traced)]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Scalar:
        given = [x for value in (*args, *(kwargs or {}).values()) for x in _items(value)]
        recorder = next(x.recorder for x in given if isinstance(x, Scalar))
        if func is Tensor.where:
            return cls.where(Scalar(recorder, recorder.operand(args[0])), *args[1:], **(kwargs or {}))
        return recorder.call(func.__name__, *args, **(kwargs or {}))

    def where(self, condition: Any, other: Any) -> Scalar:
        """The one method whose arguments are not in the order of its function's."""
        return self.recorder.call("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        if name not in FUNCTIONS:
            raise AttributeError(f"attnhub has no counterpart of a tensor's {name}")
        return functools.partial(self.recorder.call, name, self)

    def __bool__(self) -> NoReturn:
        raise SpecError("a traced value has no truth value. Use &, | and ~, and torch.where for `if`")

    def __index__(self) -> NoReturn:
        raise SpecError("a traced value is no Python number. Use torch's functions, and index only tensors")

    def __iter__(self) -> NoReturn:
        raise SpecError(f"{brief(self)} cannot be looped over")

    def __repr__(self) -> str:
        return repr(self.traced)


def _items(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else (value,)


def _method(name: str) -> Callable[..., Scalar]:
    return lambda self, *args: self.recorder.call(name, self, *args)


for _name in OPERATORS:
    setattr(Scalar, _name, _method(_name))
