"""Describes all that a Python function can read besides its arguments, so that equal descriptions mean equal traces."""

from __future__ import annotations

import builtins
import dis
import functools
import math
import operator
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from attnhub.dispatch.bounded import BoundedCache

_MOST_PARTS = 256  # It also stops a function that captures itself.
_VALUES = frozenset({type(None), bool, int, str, torch.dtype, torch.device})
_BUILTINS = ("abs", "bool", "divmod", "enumerate", "float", "int", "len", "max", "min", "pow", "range", "sum", "zip")
_FIXED = {id(x) for x in (torch, torch.nn.functional, math, operator, *(vars(builtins)[name] for name in _BUILTINS))}


class Opaque(Exception):
    """The function can reach an object whose state cannot be told, such as a module's `self`."""


def describe(value: Any, parts: list[Any], tensors: list[Tensor]) -> None:
    """Adds the description to `parts`, and the tensors that it meets to `tensors`, each once."""
    kind = type(value)
    if kind is FunctionType:
        code = value.__code__
        if len(parts) > _MOST_PARTS or value.__dict__:
            raise Opaque
        parts.append(known := _known(code))
        if known.names:
            namespace = value.__globals__
            for name in known.names:
                describe(namespace[name] if name in namespace else vars(builtins).get(name, ...), parts, tensors)
        if value.__closure__:
            for cell in value.__closure__:
                try:
                    contents = cell.cell_contents
                except ValueError:  # a variable that is not yet assigned
                    contents = ...
                describe(contents, parts, tensors)
        if value.__defaults__ or value.__kwdefaults__:
            describe((value.__defaults__, value.__kwdefaults__), parts, tensors)
    elif kind is Tensor or kind is Parameter:
        for place, known_tensor in enumerate(tensors):
            if known_tensor is value:
                parts.append((Tensor, place))
                return
        tensors.append(value)
        parts.append((Tensor, value.dtype, value.shape))
    elif kind in _VALUES:
        parts.append((kind, value))
    elif kind is float:
        parts.append(value.hex())  # -0.0 equals 0.0, and NaN nothing
    elif id(value) in _FIXED:
        parts.append(value)
    elif kind in (tuple, list, dict) and len(parts) + len(value) <= _MOST_PARTS:
        parts.append((kind, len(value)))
        for item in value.items() if kind is dict else value:
            describe(item, parts, tensors)
    elif kind is functools.partial:
        parts.append(kind)
        describe((value.func, value.args, value.keywords), parts, tensors)
    else:
        raise Opaque


class _Code:
    """Stands for a code object, whose own hash is computed anew each time. `names` are the globals that it reads."""

    __slots__ = ("code", "names")

    def __init__(self, code: CodeType) -> None:
        self.code = code  # It stays alive, so its id is not reused.
        # A function that imports, or assigns outside itself, is given a name that nothing has.
        self.names = tuple(dict.fromkeys(_global_names(code, code.co_freevars)))


_codes: BoundedCache[_Code] = BoundedCache()


def _known(code: CodeType) -> _Code:
    return _codes.get(id(code)) or _codes.add(id(code), _Code(code))


def _global_names(code: CodeType, outer: tuple[str, ...]) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield value
        elif name in ("IMPORT_NAME", "STORE_GLOBAL", "STORE_SUBSCR") or (name == "STORE_DEREF" and value in outer):
            yield ""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant, outer)
