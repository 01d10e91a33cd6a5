"""Finds the backends, built-in and installed, through one pluggy hook."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pluggy

from attnhub.dispatch.backend import API_VERSION, Backend
from attnhub.dispatch.capabilities import Capabilities

hookimpl = pluggy.HookimplMarker("attnhub")
BUILT_IN = ("cute", "triton", "pallas", "native", "portable")


class _Hooks:
    @pluggy.HookspecMarker("attnhub")
    def attnhub_backends(self) -> Iterable[Backend]:
        """The backends that a plugin offers."""
        raise NotImplementedError


class Registry(NamedTuple):
    backends: dict[str, Backend]
    failures: dict[str, str]  # plugins that did not load, and why


@functools.cache
def registry() -> Registry:
    found = Registry({}, {})
    for name in BUILT_IN:
        _add(found, importlib.import_module(f"attnhub.backends.{name}"))
    for entry in sorted(importlib.metadata.entry_points(group="attnhub"), key=lambda entry: (entry.name, entry.value)):
        _add_or_report(found, entry.name, entry.load)
    if found.failures:
        listed = "; ".join(f"{name}: {reason}" for name, reason in found.failures.items())
        warnings.warn(f"Some attnhub plugins were left out. {listed}", RuntimeWarning, stacklevel=2)
    return found


def backends() -> Mapping[str, Sequence[Capabilities] | str]:
    """Each backend's capabilities by name, or why it is unavailable."""
    listed: dict[str, Sequence[Capabilities] | str] = {}
    for name, backend in registry().backends.items():
        missing = [declared.missing_packages() for declared in backend.capabilities]
        fewest = min(missing, key=len)
        listed[name] = "; ".join(fewest) or tuple(backend.capabilities)
    return listed | registry().failures


def _add_or_report(found: Registry, name: str, load: Callable[[], object]) -> None:
    try:
        _add(found, load())
    except (Exception, SystemExit) as error:
        while name in found.backends or name in found.failures:
            name += " (plugin)"
        found.failures[name] = f"failed to load: {type(error).__name__}: {error}"


def _add(found: Registry, plugin: object) -> None:
    """Adds all of a plugin's backends, or raises and adds none. Each plugin gets a manager, to fail on its own."""
    manager = pluggy.PluginManager("attnhub")
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    offered: dict[str, Backend] = {}
    for backend in (backend for result in manager.hook.attnhub_backends() for backend in result):
        _validate(backend)
        if backend.name in found.backends or backend.name in found.failures or backend.name in offered:
            raise ValueError(f"the backend name {backend.name!r} is already in use")
        offered[backend.name] = backend
    if not offered:
        raise ValueError("it offers no backend; mark attnhub_backends() with @attnhub.hookimpl and return a list")
    found.backends.update(offered)


def _validate(backend: object) -> None:
    if not isinstance(backend, Backend):
        raise TypeError(f"attnhub_backends() must return instances of attnhub.plugin.Backend, got {backend!r}")
    if (version := getattr(backend, "api_version", None)) != API_VERSION:
        raise ValueError(f"it is written for plugin API version {version}, and this attnhub has version {API_VERSION}")
    if not re.fullmatch(r"\w[\w.-]*", backend.name, re.ASCII):
        raise ValueError(f"a backend's name may hold letters, digits, '_', '.' and '-', got {backend.name!r}")
    declared = backend.capabilities
    if not isinstance(declared, Sequence) or not declared or not all(isinstance(one, Capabilities) for one in declared):
        raise TypeError(f"the capabilities of {backend.name!r} must be a list of one or more Capabilities")
    files = backend.measurements
    if not isinstance(files, Sequence) or not all(isinstance(path, os.PathLike) for path in files):
        raise TypeError(f"the measurements of {backend.name!r} must be a list of pathlib.Path, got {files!r}")
    if not isinstance(backend.version, str):
        raise TypeError(f"the version of {backend.name!r} must be a string, got {backend.version!r}")
