"""Describes all that a Python function can read besides its arguments, so that equal descriptions mean equal traces."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from attnhub.integrations.flex.reads import Attributes, reads_of

_MOST_PARTS = 256  # It also stops a function that captures itself.
_VALUES = frozenset({type(None), bool, int, str, torch.dtype, torch.device})
_BUILTINS = ("abs", "bool", "divmod", "enumerate", "float", "int", "len", "max", "min", "pow", "range", "sum", "zip")
_FIXED = {id(x) for x in (torch, torch.nn.functional, math, operator, *(vars(builtins)[name] for name in _BUILTINS))}


class Opaque(Exception):
    """The function uses an object whose state cannot be told, and not just its attributes."""


def describe(value: Any, parts: list[Any], tensors: list[Tensor], read: Attributes = None) -> None:
    """Adds the description to `parts`, and the tensors that it meets to `tensors`, each once."""
    kind = type(value)
    if kind is FunctionType:
        if len(parts) > _MOST_PARTS or value.__dict__:
            raise Opaque
        parts.append(reads := reads_of(value.__code__))
        if reads.globals:
            namespace = value.__globals__
            for name, further in reads.globals:
                found = namespace[name] if name in namespace else vars(builtins).get(name, ...)
                describe(found, parts, tensors, further)
        if reads.cells:
            for n, cell in enumerate(value.__closure__):
                try:
                    found = cell.cell_contents
                except ValueError:  # a variable that is not yet assigned
                    found = ...
                describe(found, parts, tensors, reads.cells[n])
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
    elif kind is MethodType and type(function := value.__func__) is FunctionType:
        parts.append(kind)
        describe(function, parts, tensors)
        describe(value.__self__, parts, tensors, reads_of(function.__code__).first)
    elif read is not None and value is not ...:
        _describe_attributes(value, read, parts, tensors)
    else:
        raise Opaque


def _describe_attributes(value: Any, read: dict[str, Attributes], parts: list[Any], tensors: list[Tensor]) -> None:
    parts.append(object)
    for name, further in read.items():
        if isinstance(getattr(type(value), name, None), property):  # It may give something else the next time.
            raise Opaque
        describe(getattr(value, name, ...), parts, tensors, further)
