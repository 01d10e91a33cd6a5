"""Compiles an outline to a TVM-FFI function, for a GPU that need not be present, and keeps it on disk."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import cutlass
import tvm_ffi
from cutlass import cute

from attnhub.dispatch.store import kernels_folder
from attnhub.frameworks.cute.host import launch_all, with_parameters
from attnhub.frameworks.cute.outline import Outline, fill

OPTIONS = "--gpu-arch sm_90a"
_tracing = threading.Lock()  # The DSL keeps its state in globals.


@functools.cache
def function_for(outline: Outline) -> Any:
    """Call it with the stream's handle and then the outline's arguments."""
    path = kernels_folder() / f"{_key(outline)}.o"
    with _tracing, tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, path.name)
        if (code := _read(path)) is None:
            compiled(outline).export_to_c(os.fspath(scratch), "run")
            _write(path, scratch.read_bytes())
        else:
            scratch.write_bytes(code)
        return cute.runtime.load_module(os.fspath(scratch), enable_tvm_ffi=True).run


def compiled(outline: Outline, options: str = "") -> Any:
    def host(stream: Any, *arguments: Any) -> None:
        launch_all(stream, outline, arguments)

    types = [getattr(cutlass, name) for name in outline.types]
    stream = cute.runtime.make_fake_stream()
    function = cute.jit(preprocess=False)(with_parameters(host, "attnhub", [type(stream), *types]))
    return cute.compile(function, stream, *(each(0) for each in types), options=f"--enable-tvm-ffi {OPTIONS} {options}")


def _key(outline: Outline) -> str:
    kernels = [launch.kernel for launch in fill(outline.tree, int)]
    modules = [name for x in kernels for name in (x.function, type(x.static).__module__)]
    packages = {name.rpartition(".")[0] for name in modules if "." in name}
    sources = [_sources(package) for package in sorted({__name__.rpartition(".")[0], *packages})]
    facts = (outline, sources, cutlass.__version__, tvm_ffi.__version__, os.uname().machine)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@functools.cache
def _sources(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(spec.origin).parent.glob("*.py"))))).hexdigest()


def _read(path: Path) -> bytes | None:
    """A file is its code's SHA-256 and then the code, since loading a damaged one could crash the process."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def _write(path: Path, code: bytes) -> None:
    """Readers see a whole file or none. Where nothing can be written, the next process compiles again."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    except OSError:
        pass
