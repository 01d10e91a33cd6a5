"""Notes down what a FlexAttention function does to stand-ins for its 0-d tensors, as the steps of `spec/noted.py`.

Dynamo follows all of this, and so guards on whatever the function captures.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhub.errors import SpecError
from attnhub.frameworks.torch_private import follow_operators
from attnhub.integrations.flex.functions import OPERATORS, result_dtype
from attnhub.spec.noted import STEPS


class Recorder(torch.overrides.TorchFunctionMode):
    """Runs one function. It is `repeatable` unless it computes with real tensors, or reads one."""

    def __init__(self) -> None:
        super().__init__()
        self.repeatable = True
        self._steps: list[str] = []
        self._inputs: list[Any] = []

    def note(self, mod: Callable[..., Any], score: bool) -> tuple[Any, ...]:
        """The arguments of a custom term: the text of the steps, then their inputs."""
        indices = [Scalar(self, name, torch.int32) for name in "bhij"]
        with self:
            result = mod(Scalar(self, "s", torch.float32), *indices) if score else mod(*indices)
        last = self._label(result)
        return ";".join([*self._steps, last]), *self._inputs

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _holds_scalar((*args, *kwargs.values())):
            self.repeatable = False
            return func(*args, **kwargs)
        return self.call("where_kept" if func is Tensor.where else func.__name__, *args, **kwargs)

    def call(self, name: str, *args: Any, **keywords: Any) -> Scalar:
        repeatable = self.repeatable  # What is read of a tensor here is not the function's doing.
        dtype = None if keywords else result_dtype(name, [_dtype_of(x) for x in args])
        self.repeatable = repeatable
        labels = [self._label(x, indexed=name == "__getitem__" and n == 0) for n, x in enumerate(args)]
        labels += [self._step(f"keyword.{key}", self._label(x)) for key, x in keywords.items()]
        return Scalar(self, self._step(name, *labels), dtype)

    def _step(self, name: str, *labels: str) -> str:
        if f"torch.{name}" not in STEPS:
            raise SpecError(f"A FlexAttention function uses torch's {name}, of which attnhub has no counterpart.")
        self._steps.append(" ".join((f"torch.{name}", *labels)))
        return f"step{len(self._steps) - 1}"

    def _input(self, value: Any) -> str:
        self._inputs.append(value)
        return f"input{len(self._inputs) - 1}"

    def _label(self, value: Any, indexed: bool = False) -> str:
        if isinstance(value, Scalar):
            return value.label
        if isinstance(value, Tensor):
            return self._tensor(value, indexed)
        if isinstance(value, tuple):
            return self._step("tuple", *[self._label(item) for item in value])
        if (
            value is None
            or isinstance(value, torch.device)
            or (isinstance(value, str) and value not in ("trunc", "floor"))
        ):
            return self._step("constant.None")
        if isinstance(value, (bool, str, torch.dtype)):
            return self._step(f"constant.{value}")
        if isinstance(value, numbers.Integral):
            return self._input(int(value))
        if isinstance(value, numbers.Real):  # The step tells it from an equal integer, which a Spec's key does not.
            return self._step("clone", self._input(float(value)))
        raise SpecError(f"A FlexAttention function uses a {type(value).__name__}. Use numbers, and integer indices.")

    def _tensor(self, value: Tensor, indexed: bool) -> str:
        repeatable, shape = self.repeatable, value.shape
        if not shape and value.is_cpu and not value.requires_grad and not is_dynamo_compiling():
            self.repeatable = False
            return self._label(value.item())  # torch lets it join the tensors of any device.
        self.repeatable = repeatable
        places = [n for n, known in enumerate(self._inputs) if isinstance(known, Tensor) and known is value]
        label = f"input{places[0]}" if places else self._input(value)
        if shape and not indexed and all(size == 1 for size in shape):
            return self._step("__getitem__", label, self._label((0,) * len(shape)))
        return label


class Scalar:
    """An index, a score, or what is computed from them."""

    __array_ufunc__ = None
    device = None  # Constants are made on the default device.

    def __init__(self, recorder: Recorder, label: str, dtype: torch.dtype | None) -> None:
        self.recorder, self.label, self.known_dtype = recorder, label, dtype

    @property
    def dtype(self) -> torch.dtype:
        if self.known_dtype is None:
            raise SpecError("A FlexAttention function reads the dtype of a computed value. Name one, or use type_as.")
        return self.known_dtype

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Its presence lets torch's functions take a Scalar. The recorder hears of them first."""
        raise SpecError("A FlexAttention function's values cannot be used outside it.")

    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        name = "where_kept" if name == "where" else name
        if f"torch.{name}" not in STEPS:
            raise AttributeError(f"attnhub has no counterpart of this value's `{name}` in a FlexAttention function.")
        return functools.partial(self.recorder.call, name, self)

    def __bool__(self) -> NoReturn:
        raise SpecError("A FlexAttention function's values have no truth value. Use &, | and ~, and torch.where.")

    def __index__(self) -> NoReturn:
        raise SpecError("A FlexAttention function's values are no Python numbers. Use torch, and index only tensors.")

    __iter__ = __index__


def _dtype_of(x: Any) -> torch.dtype | None:
    if isinstance(x, (Scalar, Tensor)):
        return x.known_dtype if isinstance(x, Scalar) else x.dtype
    return torch.float32 if isinstance(x, float) else torch.int32 if isinstance(x, int) else None


def _holds_scalar(values: tuple[Any, ...]) -> bool:
    return any(isinstance(x, Scalar) or (isinstance(x, tuple) and _holds_scalar(x)) for x in values)


def _method(name: str) -> Callable[..., Scalar]:
    def method(self: Scalar, *args: Any) -> Scalar:
        return self.recorder.call(name, self, *args)

    return method


for _name in OPERATORS:
    setattr(Scalar, _name, _method(_name))
follow_operators(Scalar)
