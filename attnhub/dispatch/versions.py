"""The library versions that a measurement depends on."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
from collections.abc import Iterable

from attnhub.dispatch.backend import Backend

# Where the names differ. Asking `importlib.metadata` would read every installed package's list of files.
_DISTRIBUTIONS = {"cutlass": "nvidia-cutlass-dsl"}


def versions_of(framework: str, backends: Iterable[Backend]) -> dict[str, str]:
    found = {framework: str(importlib.import_module(framework).__version__)}
    for backend in backends:
        found[f"backend:{backend.name}"] = backend.version
        for declared in backend.capabilities:
            if framework in declared.frameworks:
                found |= {module: version for module in declared.packages if (version := installed_version(module))}
    return found


@functools.cache
def installed_version(library: str) -> str | None:
    """By a distribution's name, or a module's."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(_DISTRIBUTIONS.get(library, library))
    return None
