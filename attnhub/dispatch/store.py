"""This machine's measurements: a file for each device model, to which lines are only ever added.

Nothing is rewritten, so a writer that dies or a damaged stretch costs only its own lines, and readers need no lock.
"""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path

from attnhub.dispatch.measurement import Measurement, encode, file_stem, model_of, read
from attnhub.dispatch.registry import registry
from attnhub.dispatch.table import Table
from attnhub.dispatch.versions import versions_of
from attnhub.spec.problem import Device

_VARIABLE = "ATTNHUB_CACHE_DIR"
_LOCK_TIMEOUT_S = 30


def _root() -> Path:
    import platformdirs

    return Path(os.environ.get(_VARIABLE) or platformdirs.user_cache_dir("attnhub")).expanduser()


def folder() -> Path:
    return _root() / "tuning"


def kernels_folder() -> Path:
    """For compiled CuTe kernels, which are disposable."""
    return _root() / "cute"


def files() -> list[Path]:
    return sorted(folder().glob("*.jsonl"))


def tuned(device: Device, framework: str) -> Table:
    """What the store held when this process first asked, and what the process has saved since."""
    return _load(model_of(device), framework, os.environ.get(_VARIABLE))


def save(measurement: Measurement) -> None:
    tuned(measurement.device, measurement.framework).add(measurement)
    path = _path(measurement.device)
    try:
        _append(path, encode(measurement))
    except OSError as error:
        _warn(f"cannot save tuning results to {path}, so they last only as long as this process", error)


def clear() -> None:
    """Deletes the results for every device."""
    for path in files():
        path.unlink(missing_ok=True)
    _load.cache_clear()


def _path(device: Device) -> Path:
    return folder() / f"{file_stem(device)}.jsonl"


@functools.lru_cache(maxsize=64)
def _load(device: Device, framework: str, _override: str | None) -> Table:
    path = _path(device)
    try:
        stored = read(path).measurements
    except (FileNotFoundError, NotADirectoryError):
        return Table()
    except OSError as error:
        _warn(f"cannot read the tuning results in {path}", error)
        return Table()
    installed = versions_of(framework, registry().backends.values())
    return Table(
        measurement
        for measurement in stored
        if (measurement.device, measurement.framework) == (device, framework)
        and all(installed.get(library, version) == version for library, version in measurement.versions.items())
    )


def _append(path: Path, line: bytes) -> None:
    import filelock  # brings in asyncio, which `import attnhub` should not wait for

    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S), path.open("a+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + line)
        file.flush()
        os.fsync(file.fileno())


def _warn(what: str, error: OSError) -> None:
    message = f"attnhub {what}: {error.strerror or error}. Set {_VARIABLE} to use another folder."
    warnings.warn(message, RuntimeWarning, stacklevel=1)
