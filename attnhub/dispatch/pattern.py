"""What a set of cache keys have in common. A key is nested tuples, and only its numbers may vary."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from attnhub.spec.symbolic import define, listing


def skeleton(key: Any) -> Any:
    """The key with each number's type in its place."""
    if isinstance(key, tuple):
        return tuple(map(skeleton, key))
    return type(key) if _is_number(key) else key


class Pattern:
    """Of keys with one skeleton. Numbers that have changed, and always been equal to each other, are one variable."""

    def __init__(self, key: Hashable) -> None:
        self._first = key
        self._variables: list[int | None] = [None for _ in _numbers(key)]  # for each number

    def widen(self, key: Hashable) -> bool:
        """Takes in one more key, and says whether that changed the pattern."""
        found: dict[Any, int] = {}
        before, self._variables = self._variables, []
        for variable, first, value in zip(before, _numbers(self._first), _numbers(key), strict=True):
            fixed = variable is None and first == value
            self._variables.append(
                None if fixed else found.setdefault((type(value), first, variable, value), len(found))
            )
        return self._variables != before

    def fill(self, values: Sequence[Any]) -> Any:
        """The key that has these values for its variables."""
        variables = iter(self._variables)

        def filled(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(filled, part))
            return part if not _is_number(part) or (variable := next(variables)) is None else values[variable]

        return filled(self._first)

    def matcher(self) -> Callable[[Hashable], tuple[Any, ...] | None]:
        """The inverse of `fill`, which gives None for a key that does not fit."""
        variables, counter = iter(self._variables), itertools.count()
        firsts: dict[int, str] = {}
        misfits: list[str] = []

        def target(part: Any) -> tuple[str, dict[str, Any]]:
            """What unpacks the part, and what the names in it that are no variable must equal."""
            name = f"x{next(counter)}"
            if isinstance(part, tuple):
                items = [target(item) for item in part]
                if any(text not in fixed for text, fixed in items):
                    return listing([text for text, _ in items]), {n: x for _, fixed in items for n, x in fixed.items()}
            elif _is_number(part) and (variable := next(variables)) is not None:
                first = firsts.setdefault(variable, name)
                misfits.append(f"type({name}) is not {type(part).__name__}" if first == name else f"{name} != {first}")
                return name, {}
            return name, {name: part}

        text, fixed = target(self._first)
        lines = [
            f"try: {text} = key",
            "except (TypeError, ValueError): return None",
            f"if {' or '.join([f'{listing(list(fixed))} != fixed', *misfits])}: return None",
            f"return {listing(list(firsts.values()))}",
        ]
        return define(["key"], lines, {"fixed": tuple(fixed.values())})


def _is_number(part: Any) -> bool:
    return type(part) is int or type(part) is float


def _numbers(key: Any) -> Iterator[Any]:
    if isinstance(key, tuple):
        for part in key:
            yield from _numbers(part)
    elif _is_number(key):
        yield key
