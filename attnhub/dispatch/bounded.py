"""A cache that cannot grow without limit."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import TypeVar

_T = TypeVar("_T")


class BoundedCache(dict[Hashable, _T]):
    """A plain dict to read. Past `limit` entries, adding one drops the oldest."""

    def __init__(self, limit: int = 512) -> None:
        super().__init__()
        self._limit = limit
        self._lock = threading.Lock()

    def add(self, key: Hashable, value: _T) -> _T:
        with self._lock:
            if len(self) >= self._limit:
                del self[next(iter(self))]
            self[key] = value
        return value

    def clear(self) -> None:
        with self._lock:
            super().clear()
