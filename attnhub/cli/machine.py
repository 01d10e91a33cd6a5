"""`attnhub info` and `attnhub cache`: what this machine has."""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib
import importlib.util
import platform
from collections.abc import Iterator
from pathlib import Path

from attnhub.cli import support
from attnhub.dispatch import measurement, store
from attnhub.dispatch.registry import backends
from attnhub.dispatch.shipped import measurements_for
from attnhub.dispatch.versions import installed_version
from attnhub.spec.problem import Device

_LIBRARIES = ("attnhub", "torch", "jax", "triton", "jax-triton", "nvidia-cutlass-dsl")


def info(args: argparse.Namespace) -> str:
    if args.markdown:
        return support.table()
    versions = [f"{name} {installed_version(name) or 'not installed'}" for name in _LIBRARIES]
    lines = ["libraries", f"  python {platform.python_version()}, {', '.join(versions)}", "devices"]
    for framework in filter(importlib.util.find_spec, ("torch", "jax")):
        devices = importlib.import_module(f"attnhub.frameworks.{framework}").devices()
        for device, count in collections.Counter(map(measurement.model_of, devices)).items():
            shipped = [f"{len(found)} from {found[0].device.name}" for found in measurements_for(device)]
            lines.append(
                f"  {framework}: {count} x {_named(device)}; shipped measurements: {', '.join(shipped) or 'none'}"
            )
    lines.append("backends")
    for name, declared in backends().items():
        lines.append(f"  {name}")
        described = [f"unavailable: {declared}"] if isinstance(declared, str) else map(support.summary, declared)
        lines += [f"    {text}" for text in described]
    return "\n".join(lines)


def cache(args: argparse.Namespace) -> str:
    if args.clear_tuning:
        count = len(store.files())
        store.clear()
        return f"Deleted {count} file{'s' * (count != 1)} of tuning results from {store.folder()}"
    results = [f"  {line}" for path in store.files() for line in _tuning_results(path)]
    return "\n".join([f"tuning results in {store.folder()}", *(results or ["  none"]), *_compiled_kernels()])


def _tuning_results(path: Path) -> Iterator[str]:
    try:
        measurements, skipped = measurement.read(path)
    except OSError as error:
        yield f"{path.name}: cannot be read: {error.strerror}"
        return
    groups = collections.defaultdict(list)
    for one in measurements:
        libraries = [f"{name} {version}" for name, version in one.versions.items() if not name.startswith("backend:")]
        groups[f"{_named(one.device)} with {', '.join(libraries)}"].append(one)
    for key, group in groups.items():
        yield f"{path.name}: {len({one.profile for one in group})} passes tuned on {key}"
        if wrong := sorted({label for one in group for label in one.wrong}):
            yield f"{path.name}: wrong answers came from {', '.join(wrong)}"
    if skipped:
        yield f"{path.name}: {skipped} lines are damaged or from a later release, and are left as they are"


def _compiled_kernels() -> Iterator[str]:
    yield from _kernels_in(store.kernels_folder(), "*.o", "Deleting the folder costs only compile time.")
    if importlib.util.find_spec("triton"):
        note = "This is Triton's cache, which other programs share. Deleting the folder costs only compile time."
        yield from _kernels_in(Path(importlib.import_module("triton").knobs.cache.dir), "*/*", note)


def _kernels_in(folder: Path, pattern: str, note: str) -> Iterator[str]:
    sizes = []
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):  # Another process may be compiling.
            sizes.append((path.relative_to(folder).parts[0], path.stat().st_size))
    yield f"compiled kernels in {folder}"
    yield f"  {len({entry for entry, _ in sizes})} entries, {sum(size for _, size in sizes) / 1e6:.1f} MB"
    yield f"  {note}"


def _named(device: Device) -> str:
    details = ", ".join(filter(None, (device.arch, f"{device.cores} cores")))
    return f"{device.name or device.platform} ({details})"
