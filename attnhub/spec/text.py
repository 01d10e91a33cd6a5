"""A key as JSON with its numbers set apart: the form in which a Spec enters a compiler's graph, or a saved program."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from attnhub.spec import expr
from attnhub.spec.expr import Expr
from attnhub.spec.record import FLOATS, INTEGERS, Key, Record

_LARGEST = 2**62  # An operator's integers have 64 bits. Only a size can be larger, and those count as 2^30.


def to_text(part: Any, integers: list[int], floats: list[float]) -> str:
    """Appends the numbers to the two lists. Dynamo reads this function, so it is kept to plain Python."""
    if type(part) is tuple:
        return "[" + ",".join([to_text(item, integers, floats) for item in part]) + "]"
    if type(part) in INTEGERS:
        integers.append(part if part < _LARGEST else _LARGEST)
        return "0"
    if type(part) in FLOATS:
        floats.append(part)
        return "0.0"
    if type(part) is str:  # one of attnhub's own words
        return '"' + part + '"'
    if type(part) is Expr:
        return graph_text(part)
    if isinstance(part, type):
        return '{"record":"' + part.__name__ + '"}'
    return "{}" if part is ... else "null" if part is None else "true" if part else "false"


def graph_text(graph: Expr) -> str:
    return json.dumps({"graph": expr.to_rows(graph)}, separators=(",", ":"))


def from_text(text: str, integers: Sequence[int], floats: Sequence[float]) -> Key:
    numbers: dict[type, Iterator[float]] = {int: iter(integers), float: iter(floats)}
    records = {cls.__name__: cls for cls in _below(Record)}

    def read(part: Any) -> Any:
        match part:
            case list():
                return tuple(map(read, part))
            case {"record": name}:
                return records[name]
            case {"graph": rows}:
                return expr.from_rows(rows)
            case dict():
                return ...
        return next(numbers[type(part)]) if type(part) in numbers else part

    key: Key = read(json.loads(text))
    return key


def _below(cls: type[Record]) -> Iterator[type[Record]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _below(subclass)
