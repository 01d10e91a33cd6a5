"""A checked call bound to its kernels, and the cache that makes repeating it one lookup."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import TypeVar

from attnhub.dispatch.backend import Backward, Forward
from attnhub.dispatch.choice import choose, eligible
from attnhub.spec.check import for_backward
from attnhub.spec.problem import Problem

_T = TypeVar("_T")


def bind_forward(problem: Problem, name: str | None, *, training: bool) -> Forward:
    if training:  # Refuse now, not after the rest of the model has run.
        eligible(for_backward(problem, dlse=False), name)
    choice = choose(problem, name)
    return choice.backend.forward(problem, choice.config)


def bind_backward(problem: Problem, name: str | None) -> Backward:
    choice = choose(problem, name)
    return choice.backend.backward(problem, choice.config)


class CallCache(dict[Hashable, _T]):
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
