"""Tells a user who lacks a library how to install it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def extra(name: str) -> Iterator[None]:
    """Surrounds the imports of what attnhub's extra `name` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Run: pip install 'attnhub[{name}]'", name=error.name) from error
