"""Makes arrays and times kernels in torch, for tuning."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from attnhub.dispatch.trial import Operands, Timer
from attnhub.spec.arguments import FP8
from attnhub.spec.problem import ArrayInfo

_FLUSHES = (2, 8, 32)  # each keeps an H100 busy for about 90 us


class TorchRig:
    xp = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if is_autocast_available(self._device.type):
                stack.enter_context(torch.autocast(self._device.type, enabled=False))
            if self._device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._device))
            yield

    def normal(self, info: ArrayInfo, deviation: float) -> Tensor:
        dtype = getattr(torch, info.dtype)
        empty = torch.empty(info.shape, dtype=torch.float16 if info.dtype == FP8 else dtype, device=self._device)
        return empty.normal_(0, deviation, generator=self._generator).to(dtype)

    def own(self, array: Tensor) -> Tensor:
        return array.detach().clone(memory_format=torch.contiguous_format)

    def widen(self, array: Tensor) -> Tensor:
        return array if array.dtype is torch.float64 else array.float()

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def timer(self, function: Callable[..., Any], operands: Operands, size: int) -> Timer:
        call = functools.partial(function, *operands)
        call()
        return _EventTimer(call, self._flush) if self._device.type == "cuda" else functools.partial(self._clock, call)

    def _clock(self, call: Callable[[], object]) -> float:
        self._wait()
        began = time.perf_counter_ns()
        call()
        self._wait()
        return (time.perf_counter_ns() - began) / 1e3

    def _wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    @functools.cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(0)

    @functools.cached_property
    def _flush(self) -> Tensor:
        """Five times an H100's L2 cache."""
        return torch.empty(64 << 20, dtype=torch.int32, device=self._device)


class _EventTimer:
    """Device time from a cold L2, as in a model, where other layers run in between.

    Flushing also keeps the device busy while the host queues the call. If the device reaches the start event first, the
    sample may hold the host's time, and is taken again behind more flushes.
    """

    def __init__(self, call: Callable[[], object], flush: Tensor) -> None:
        self._call, self._flush, self._flushes = call, flush, list(_FLUSHES)
        event: Any = torch.cuda.Event
        self._start, self._stop = event(enable_timing=True), event(enable_timing=True)

    def __call__(self) -> float:
        while True:
            for _ in range(self._flushes[0]):
                self._flush.zero_()
            self._start.record()
            self._call()
            self._stop.record()
            caught_up = self._start.query()
            self._stop.synchronize()
            if not caught_up or len(self._flushes) == 1:
                return float(self._start.elapsed_time(self._stop)) * 1e3
            del self._flushes[0]


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for the device."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
