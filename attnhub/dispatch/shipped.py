"""The measurements that come with attnhub and with plugins."""

from __future__ import annotations

import functools
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path

from attnhub.dispatch.measurement import Measurement, file_stem, read
from attnhub.dispatch.registry import registry
from attnhub.dispatch.table import Table
from attnhub.spec.problem import Device

FOLDER = Path(__file__).parent / "measured"


def path_for(device: Device) -> Path:
    return FOLDER / f"{file_stem(device)}.jsonl.gz"


@functools.cache
def shipped(device: Device) -> tuple[Table, ...]:
    return tuple(map(Table, measurements_for(device)))


def measurements_for(device: Device) -> list[list[Measurement]]:
    """attnhub's, then each plugin's: those taken on this model, else on another of its architecture.

    The framework and the library versions are not compared: they move the ratios between kernels very little.
    """
    own = sorted(FOLDER.glob(f"{file_stem(device._replace(name=''))}-*.jsonl.gz"))
    found = []
    for paths in (own, *(backend.measurements for backend in registry().backends.values())):
        kin = [
            one for one in _read_all(paths) if (one.device.platform, one.device.arch) == (device.platform, device.arch)
        ]
        if kin:
            model = device.name if any(one.device.name == device.name for one in kin) else kin[0].device.name
            found.append([one for one in kin if one.device.name == model])
    return found


def _read_all(paths: Iterable[Path]) -> list[Measurement]:
    found = []
    for path in paths:
        try:
            found += read(Path(path)).measurements
        except (OSError, EOFError, zlib.error) as error:
            warnings.warn(f"attnhub cannot read the measurements in {path}: {error}", RuntimeWarning, stacklevel=1)
    return found
