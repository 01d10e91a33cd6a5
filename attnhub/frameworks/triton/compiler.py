"""Compiles entries for a GPU, which need not be present."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from attnhub.frameworks.triton.entry import Entry
from attnhub.frameworks.triton.program import Launch
from attnhub.spec.problem import Device

_kernels: dict[Hashable, Any] = {}


def compile_all(
    entries: Sequence[Entry], device: Device, then: Callable[[Any], Any] = lambda kernel: kernel
) -> list[Any]:
    """Triton's CompiledKernel for each entry. New ones compile side by side, mostly outside Python, and pass `then`."""
    keys = [(entry.function, entry.types, entry.aligned, entry.launch.compiled_in, device) for entry in entries]
    new = {key: entry for key, entry in zip(keys, entries, strict=True) if key not in _kernels}
    if new:
        with ThreadPoolExecutor(len(new)) as pool:
            _kernels.update(zip(new, pool.map(lambda entry: then(_compile(entry, device)), new.values()), strict=True))
    return [_kernels[key] for key in keys]


def options_of(launch: Launch, device: Device) -> dict[str, Any]:
    # The softmax counts on fused multiply-adds, which Triton 3.10 no longer makes by default.
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True}
    return options | ({"maxnreg": launch.registers} if launch.registers and device.platform == "cuda" else {})


def _compile(entry: Entry, device: Device) -> Any:
    signature = dict(zip(entry.function.arg_names, (*entry.types, "constexpr"), strict=True))
    attributes = {(n,): [["tt.divisibility", 16]] for n in entry.aligned}
    if device.platform == "cuda":
        target = GPUTarget("cuda", int(device.arch.removeprefix("sm")), 32)
    else:
        target = GPUTarget("hip", device.arch, 64 if device.arch.startswith("gfx9") else 32)
    source = ASTSource(entry.function, signature, {"static": entry.static}, attributes)
    return triton.compile(source, target=target, options=options_of(entry.launch, device))
