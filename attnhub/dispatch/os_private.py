"""Every use of the standard library's private API."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any


def variable_probe(name: str) -> Callable[[], object]:
    """A function whose result is true while the environment variable is set and not empty.

    For a variable that is not set, `os.environ.get` raises and catches two KeyErrors, which takes a microsecond.
    """
    environ: Any = os.environ
    if isinstance(getattr(environ, "_data", None), dict):
        return functools.partial(environ._data.get, environ.encodekey(name))
    return functools.partial(os.environ.get, name)
