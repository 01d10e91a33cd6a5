"""Calls a transformers mask function with symbols, to learn what it computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class Untranslatable(Exception):
    """The function computes something that no built-in mask does."""


def _binary(op: str) -> Callable[..., Any]:
    return lambda left, right: _Symbol(op, left, right)


class _Symbol:
    """Records the operations done to it in `tree`, as nested tuples `(op, *arguments)`."""

    device = None

    def __init__(self, op: str, *args: Any) -> None:
        self.tree: tuple[Any, ...] = (op, *(arg.tree if isinstance(arg, _Symbol) else arg for arg in args))

    __sub__, __floordiv__, __and__, __or__ = map(_binary, ("-", "//", "&", "|"))
    __lt__, __le__, __gt__, __ge__, __eq__ = map(_binary, ("<", "<=", ">", ">=", "=="))

    def __abs__(self) -> _Symbol:
        return _Symbol("abs", self)

    def __bool__(self) -> bool:
        raise Untranslatable("it branches on an index")

    def __ne__(self, other: object) -> bool:
        raise Untranslatable("it uses !=")

    def new_ones(self, shape: tuple[()], dtype: torch.dtype) -> _Symbol:
        return _Symbol("true")

    def new_zeros(self, shape: tuple[()], dtype: torch.dtype) -> _Symbol:
        return _Symbol("false")

    def to(self, device: None) -> _Symbol:
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple[Any, ...], kwargs: Any = None) -> _Symbol:
        if function.__name__ != "__getitem__":
            raise Untranslatable(f"it calls {function.__name__}")
        array, at = args
        return _Symbol("[]", array, *(at if isinstance(at, tuple) else (at,)))


class _Indexing(torch.overrides.TorchFunctionMode):
    """Dynamo looks for `__torch_function__` in a mode, but not inside a tuple of indices."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__getitem__" and type(args[1]) is tuple and any(type(at) is _Symbol for at in args[1]):
            return _Symbol("[]", args[0], *args[1])
        return func(*args, **(kwargs or {}))


def tree_of(function: Callable[..., Any]) -> Any:
    """Its leaves are `("b",)`, `("h",)`, `("q",)` and `("kv",)`, and what the function captures."""
    try:
        with _Indexing():
            return function(*map(_Symbol, ("b", "h", "q", "kv"))).tree
    except (AttributeError, IndexError, TypeError) as error:
        raise Untranslatable(str(error)) from error
