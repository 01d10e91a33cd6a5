"""The ways to name a backend other than by argument."""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Iterator

from attnhub.dispatch.backend import Backend
from attnhub.dispatch.os_private import variable_probe
from attnhub.dispatch.registry import registry
from attnhub.errors import SpecError, UnsupportedError

in_use: contextvars.ContextVar[str | None] = contextvars.ContextVar("attnhub_backend", default=None)
_VARIABLE = "ATTNHUB_BACKEND"
_variable_is_set = variable_probe(_VARIABLE)


@contextlib.contextmanager
def use(name: str) -> Iterator[None]:
    """Names the backend for the calls made inside, and for their backward passes. In JAX it acts while tracing."""
    find(name)
    token = in_use.set(name)
    try:
        yield
    finally:
        in_use.reset(token)


def named(argument: str | None) -> str | None:
    """The argument, else the innermost `use`, else ATTNHUB_BACKEND."""
    if argument is None:
        return in_use.get() or from_variable()
    return argument if type(argument) is str else find(argument).name


def from_variable() -> str | None:
    return os.environ.get(_VARIABLE) if _variable_is_set() else None


def find(name: str) -> Backend:
    backends, failures = registry()
    if isinstance(name, str) and name in failures:
        raise UnsupportedError(f"Backend {name!r} {failures[name]}")
    if not isinstance(name, str) or name not in backends:
        raise SpecError(f"There is no backend {name!r}. The backends are {', '.join(backends)}.")
    return backends[name]
