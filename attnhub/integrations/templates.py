"""Builds the Spec of a repeated call by putting its arrays into the one built before, in a fraction of the time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from attnhub.spec.record import Array, Key, rebuild
from attnhub.spec.spec import Spec

Translate = Callable[[tuple[Any, ...], tuple[Array | None, ...]], Spec]


class _Placeholder(NamedTuple):
    position: int
    shape: None = None
    dtype: None = None


def templated(compiling: Callable[[], bool] = bool) -> Callable[[Callable[..., Spec]], Translate]:
    """Turns `build(*settings, *arrays)` into `translate(settings, arrays)`.

    The settings are hashable. Of an array, `build` may ask only whether it is None. `compiling` says whether a
    compiler is reading the call, and must not see a cache.
    """

    def decorate(build: Callable[..., Spec]) -> Translate:
        @functools.lru_cache(256, typed=True)
        def template(kinds: tuple[type, ...], *settings: Any) -> tuple[Spec, Key, tuple[int, ...]]:
            spec = build(*settings, *map(_stand_in, kinds, range(len(kinds))))
            return spec, spec.key, tuple(placeholder.position for placeholder in spec.arrays)

        def translate(settings: tuple[Any, ...], arrays: tuple[Array | None, ...]) -> Spec:
            if compiling():
                return build(*settings, *arrays)
            spec, key, positions = template(tuple(map(type, arrays)), *settings)
            return rebuild(key, map(arrays.__getitem__, positions)) if positions else spec

        return translate

    return decorate


def _stand_in(kind: type, position: int) -> Any:
    """What is no array stands as its class, for the Spec to refuse by name."""
    return None if kind is type(None) else _Placeholder(position) if hasattr(kind, "shape") else kind
