"""Device time and host time of a call, measured apart."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from attnhub_bench import torch_private

FLUSH_BYTES = 256 << 20  # five times an H100's L2
SPIN_CYCLES = (1_500_000, 6_000_000, 24_000_000)  # about 0.8, 3 and 12 ms at 1.98 GHz
HOST_LOOP_US = 15_000
QUIET_S = 0.005  # longer than a process's turn on a GPU that several want
STALL_S = 0.0005  # shorter than one, and far longer than an empty kernel's round trip


@dataclass(frozen=True)
class Timing:
    median_us: float
    min_us: float
    max_us: float
    host_bound: bool = False  # the device caught up with the host, so the time may include launch overhead

    @classmethod
    def of(cls, samples_us: list[float], host_bound: bool = False) -> Timing:
        return cls(statistics.median(samples_us), min(samples_us), max(samples_us), host_bound)


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]


def drains_within(seconds: float) -> bool:
    """Wait for the current CUDA stream's work, but not for a kernel that never ends."""
    done, give_up = _event(), time.monotonic() + seconds
    done.record()
    while not done.query() and time.monotonic() < give_up:
        time.sleep(0.002)
    return bool(done.query())


def alone_within(seconds: float) -> bool:
    """Wait until no other process has kernels on the GPU. While one does, it takes turns, and empty kernels stall."""
    began = quiet_since = now = time.perf_counter()
    while now - quiet_since < QUIET_S:
        if now - began > seconds:
            return False
        torch_private.spin(1)
        torch.cuda.synchronize()
        before, now = now, time.perf_counter()
        if now - before > STALL_S:
            quiet_since = now
    return True


def device_time(call: Callable[[], object], repeats: int = 10) -> Timing:
    """Time the work that `call` queues on the current CUDA stream, starting each repeat with a cold L2.

    The device spins while the host queues a repeat. If it reaches the start event before the host has finished, the
    sample may hold a gap between launches, and is taken again behind a longer spin.
    """
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    start, stop = _event(), _event()
    call()
    flush.zero_()
    torch.cuda.synchronize()
    spins, host_bound = list(SPIN_CYCLES), False
    samples: list[float] = []
    while len(samples) < repeats:
        torch_private.spin(spins[0])
        flush.zero_()
        start.record()
        call()
        stop.record()
        caught_up = start.query()
        stop.synchronize()
        if caught_up and len(spins) > 1:
            del spins[0]
        else:
            samples.append(start.elapsed_time(stop) * 1e3)
            host_bound |= caught_up
    return Timing.of(samples, host_bound)


def host_time(call: Callable[[], object], repeats: int = 10) -> Timing:
    """Time how long `call` takes to return, back to back. On a CPU that is the whole computation."""
    call()
    samples = []
    for _ in range(repeats):
        began = time.perf_counter_ns()
        call()
        samples.append((time.perf_counter_ns() - began) / 1e3)
    return Timing.of(samples)


def measure(call: Callable[[], object], device: str, repeats: int = 10) -> tuple[Timing, Timing]:
    """Device time and host time, which on a CPU are the same."""
    if device == "cpu":
        timing = host_time(call, repeats)
        return timing, timing
    on_device = device_time(call, repeats)
    # Few enough calls that the launch queue never fills, which would make the host wait for the device.
    on_host = host_time(call, min(max(int(HOST_LOOP_US / max(on_device.median_us, 1.0)), 3), 40))
    torch.cuda.synchronize()
    return on_device, on_host
