"""A run's rows, and their JSON file."""

from __future__ import annotations

import json
import os
import platform
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch

from attnhub_bench.cases import Pass, UsageError

Status = Literal[
    "ok",
    "unsupported",
    "not installed",
    "unfinished",
    "wrong",
    "error",
    "out of memory",
    "crashed",
    "hung",
]
FAILURES: tuple[Status, ...] = ("wrong", "error", "out of memory", "crashed", "hung")
PACKAGES = ("attnhub", "torch", "jax", "triton", "flash-attn-4", "nvidia-cutlass-dsl", "numpy")


@dataclass(frozen=True, kw_only=True)
class Row:
    case: str
    pass_: Pass
    contender: str
    own: bool
    variant: str
    status: Status
    note: str = ""  # one line on why the status is not "ok", or why the time is in doubt
    ran: str = ""  # the backends that a dispatcher chose
    floor_us: float | None = None
    detail: str = ""  # a traceback, or the end of a dead worker's output
    device_us: float | None = None
    device_range_us: list[float] | None = None
    host_us: float | None = None
    host_bound: bool = False
    extra_bytes: int | None = None
    errors: dict[str, float] = field(default_factory=dict)
    first_call_cpu_s: float | None = None  # in the worker itself, without the assemblers that it starts


@dataclass
class Results:
    machine: dict[str, Any]
    rows: list[Row]
    elapsed_s: float = 0.0

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves valid JSON."""
        rows = [vars(row) for row in self.rows]
        draft = path.with_name(path.name + ".part")
        draft.write_text(json.dumps({"machine": self.machine, "elapsed_s": self.elapsed_s, "rows": rows}) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Results:
        try:
            saved = json.loads(path.read_text())
            return cls(saved["machine"], [Row(**row) for row in saved["rows"]], saved["elapsed_s"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is not a benchmark's JSON file: {error}") from error


def describe_machine(device: str) -> dict[str, Any]:
    versions: dict[str, Any] = {"python": platform.python_version()}
    for package in PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    machine: dict[str, Any] = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": device,
        "name": f"{platform.machine()} CPU",
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "versions": versions,
    }
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        machine |= {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "sms": gpu.multi_processor_count}
        machine |= {"memory_bytes": gpu.total_memory}
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}  # type: ignore[no-untyped-call]
    return machine
