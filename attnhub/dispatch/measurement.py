"""One pass's timed candidates, and the line of JSON that holds them. docs/dispatch.md specifies the format."""

from __future__ import annotations

import gzip
import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from attnhub.dispatch.profile import Profile
from attnhub.spec.problem import Device

FORMAT = 1
_SIZES = ("d", "d_v", "hq", "hk", "b", "q_len", "kv_len", "keys")


class Measurement(NamedTuple):
    """Candidates go by their labels. Times are microseconds."""

    device: Device  # with ordinal 0
    framework: str
    versions: Mapping[str, str]
    profile: Profile
    times: Mapping[str, float]
    estimates: Mapping[str, float]  # what the backends expected, for every candidate that was offered
    wrong: frozenset[str] = frozenset()


class Contents(NamedTuple):
    measurements: list[Measurement]
    skipped: int  # lines that are damaged, or in a later format


def model_of(device: Device) -> Device:
    """What identical devices share."""
    return device._replace(ordinal=0)


def file_stem(device: Device) -> str:
    words = f"{device.arch or device.platform} {device.name}".lower()
    return "-".join(re.findall("[a-z0-9]+", words))


def encode(measurement: Measurement) -> bytes:
    device, framework, versions, profile, times, estimates, wrong = measurement
    line = {
        "format": FORMAT,
        "device": {"platform": device.platform, "name": device.name, "arch": device.arch, "cores": device.cores},
        "framework": framework,
        "versions": dict(versions),
        "problem": profile._asdict(),
        "times": _rounded(times),
        "estimates": _rounded(estimates),
        "wrong": sorted(wrong),
    }
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def read(path: Path) -> Contents:
    """Every line that can be read, from a plain file or one named `.gz`."""
    data = path.read_bytes()
    lines = [line for line in (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines() if line]
    measurements = [measurement for measurement in map(_decode, lines) if measurement is not None]
    return Contents(measurements, len(lines) - len(measurements))


def write(path: Path, measurements: Iterable[Measurement]) -> None:
    """Replaces the file in one step."""
    data = b"".join(map(encode, measurements))
    partial = path.with_name(f"{path.name}.part")
    partial.write_bytes(gzip.compress(data, compresslevel=6, mtime=0) if path.suffix == ".gz" else data)
    partial.replace(path)


def _rounded(times: Mapping[str, float]) -> dict[str, float]:
    return {label: float(f"{time:.4g}") for label, time in times.items()}


def _decode(line: bytes) -> Measurement | None:
    try:
        fields = json.loads(line)
        return _version_1(fields) if fields["format"] == 1 else None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def _version_1(fields: dict[str, Any]) -> Measurement:
    device, problem = fields["device"], fields["problem"]
    profile = Profile(
        which=_exactly(str, problem["which"]),
        dtype=_exactly(str, problem["dtype"]),
        irregular=_exactly(bool, problem["irregular"]),
        features=tuple(sorted(_exactly(str, feature) for feature in problem["features"])),
        **{name: _count(problem[name]) for name in _SIZES},
    )
    if profile.hq % profile.hk:
        raise ValueError(profile)
    platform, name, arch = (_exactly(str, device[field]) for field in ("platform", "name", "arch"))
    return Measurement(
        Device(platform, name, arch, _count(device["cores"])),
        _exactly(str, fields["framework"]),
        {library: _exactly(str, version) for library, version in fields["versions"].items()},
        profile,
        {label: _time(time) for label, time in fields["times"].items()},
        {label: _time(time) for label, time in fields["estimates"].items()},
        frozenset(_exactly(str, label) for label in fields["wrong"]),
    )


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(value)
    return value


def _count(value: Any) -> Any:
    if not 0 < _exactly(int, value) < 2**40:
        raise ValueError(value)
    return value


def _time(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(value)
    return float(value)
