"""Parts a program's launches into what is compiled, its outline, and a flat list of run-time arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from attnhub.frameworks.buffers import Buffer
from attnhub.frameworks.cute.program import Box, Kernel, Launch, Wide


class Outline(NamedTuple):
    """In `tree`, a tuple is (its type, *its items), and an integer is the position of an argument."""

    tree: Hashable
    types: tuple[str, ...]  # of the arguments: "Int32", "Int64" or "Float32"


def outline(launches: Sequence[Launch]) -> tuple[Outline, list[Any]]:
    """A Buffer or a tuple that several launches share is passed once."""
    arguments: list[Any] = []
    types: list[str] = []
    seen: dict[int, Hashable] = {}

    def argument(value: object, type_name: str) -> int:
        arguments.append(value)
        types.append(type_name)
        return len(types) - 1

    def visit(x: Any) -> Hashable:
        if x is None or isinstance(x, (Box, Kernel)):
            return x
        if isinstance(x, Wide):
            return argument(x.value, "Int64")
        if not isinstance(x, (Buffer, tuple)):
            return argument(x, "Float32" if isinstance(x, float) else "Int32")
        if id(x) not in seen:
            seen[id(x)] = argument(x, "Int64") if isinstance(x, Buffer) else (type(x), *map(visit, x))
        return seen[id(x)]

    tree = visit(tuple(launches))
    return Outline(tree, tuple(types)), arguments


def fill(tree: Any, argument: Callable[[int], Any]) -> Any:
    """The launches again, with these arguments."""
    if isinstance(tree, tuple):
        return rebuild(tree[0], [fill(item, argument) for item in tree[1:]])
    return argument(tree) if isinstance(tree, int) else tree


def rebuild(kind: type, items: Sequence[Any]) -> Any:
    return tuple(items) if kind is tuple else kind(*items)
