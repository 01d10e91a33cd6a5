"""Immutable values that keep their arrays apart from everything else.

A record is a hashable `key`, with `...` wherever an array stands, and the `arrays` in that order. The key is at once
a cache key and a pytree's structure, so neither is ever computed by walking fields.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Generic, NoReturn, Self, TypeAlias, TypeVar

import numpy as np

from attnhub.spec.expr import Expr

Array: TypeAlias = Any  # a torch tensor or a JAX array
Key: TypeAlias = tuple[Any, ...]

_T = TypeVar("_T")
INTEGERS: set[type] = {int}
FLOATS: set[type] = {float}
_PLAIN = {type(None), bool, int, float, str, Expr}


class Record:
    __slots__ = ("arrays", "key")
    key: Key
    arrays: tuple[Array, ...]
    field_names: ClassVar[tuple[str, ...]] = ()

    def _pack(self, *values: Any) -> None:
        key: list[Any] = [type(self)]
        arrays: tuple[Array, ...] = ()
        for value in values:
            if type(value) in _PLAIN:
                key.append(value)
            elif isinstance(value, Record):
                key.append(value.key)
                arrays += value.arrays
            else:
                key.append(...)
                arrays += (value,)
        object.__setattr__(self, "key", tuple(key))
        object.__setattr__(self, "arrays", arrays)

    def values(self) -> tuple[Any, ...]:
        """What was packed, in order."""
        arrays = iter(self.arrays)
        return tuple(_unpack(part, arrays) for part in self.key[1:])

    def with_arrays(self, arrays: Iterable[Array]) -> Self:
        """The same value around other arrays, which are not checked: a pytree's leaves may be anything."""
        record: Self = rebuild(self.key, arrays)
        return record

    def fields(self) -> dict[str, Any]:
        return dict(zip(self.field_names, self.values(), strict=True))

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: build another, or use Spec.replace")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Record):
            return NotImplemented
        return self.key == other.key and all(a is b for a, b in zip(self.arrays, other.arrays, strict=True))

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (self.key, self.arrays)

    def __repr__(self) -> str:
        given = {name: value for name, value in self.fields().items() if value is not None and value is not False}
        return f"{type(self).__name__}({', '.join(f'{name}={brief(value)}' for name, value in given.items())})"


class Field(Generic[_T]):
    """Reads a record's value by name. Fields are declared in the order in which they are packed."""

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self._position = len(owner.field_names)
        owner.field_names += (name,)

    def __get__(self, record: Record | None, owner: type) -> _T:
        value: _T = self if record is None else record.values()[self._position]  # type: ignore[assignment]
        return value


def admit_numbers(integer: type, real: type) -> None:
    """Lets a framework's symbolic numbers stand where Python's do."""
    INTEGERS.add(integer)
    FLOATS.add(real)
    _PLAIN.update((integer, real))


def rebuild(key: Key, arrays: Iterable[Array]) -> Any:
    record = object.__new__(key[0])
    object.__setattr__(record, "key", key)
    object.__setattr__(record, "arrays", tuple(arrays))
    return record


def is_array(value: object) -> bool:
    """numpy's scalars have a shape and a dtype too, but they are numbers."""
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, np.generic | type)


def brief(value: Any) -> str:
    """A value for a message: an array shows its shape, never its contents."""
    if is_array(value):
        return f"array{list(value.shape)}"
    if isinstance(value, int) and value.bit_length() > 10_000:  # Python refuses to print one.
        return f"an integer of {value.bit_length()} bits"
    text = repr(value)
    return text if len(text) <= 200 or isinstance(value, Record) else f"{text[:200]}..."


def _unpack(part: Any, arrays: Iterator[Array]) -> Any:
    if part is ...:
        return next(arrays)
    if type(part) is tuple:
        return rebuild(part, [next(arrays) for _ in range(count_arrays(part))])
    return part


def count_arrays(key: Key) -> int:
    return sum(count_arrays(part) if type(part) is tuple else part is ... for part in key)
