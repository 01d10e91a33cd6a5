"""Turns generated source text into Triton functions, with keys that hold from one process to the next."""

from __future__ import annotations

import hashlib
import linecache
import types
from collections.abc import Mapping

import triton
import triton.language as tl


def define(source: str, names: Mapping[str, object] = types.MappingProxyType({})) -> types.ModuleType:
    """Runs `source`, which sees `triton`, `tl` and `names`, as a module that is named after its content.

    Triton reads a function's text back through `linecache`, and knows a compile-time function by its module's name.
    """
    digest = hashlib.sha256(f"{source}{names}".encode()).hexdigest()[:24]
    module = types.ModuleType(f"generated_{digest}")
    path = f"<attnhub>/{module.__name__}.py"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    vars(module).update(names, triton=triton, tl=tl)
    exec(compile(source, path, "exec"), vars(module))
    return module


def fix_cache_keys(*modules: types.ModuleType) -> None:
    """Hashes these modules' kernels now, in order. Call it before any is used.

    In Triton 3.6 a function's key for the disk cache depends on which of its callees were hashed before it, so a
    process that met its kernels in another order would compile them all again.
    """
    for module in modules:
        for value in vars(module).values():
            if isinstance(value, triton.JITFunction):
                hash(value)
