"""Launches a Program on torch tensors, in one call through TVM-FFI."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnhub.frameworks.buffers import STREAM, Call
from attnhub.frameworks.cute.compiler import function_for
from attnhub.frameworks.cute.outline import outline
from attnhub.frameworks.cute.program import Program
from attnhub.frameworks.torch_runner import runner
from attnhub.spec.problem import Device


class _Thread(threading.local):
    """Encoding a TMA descriptor aborts in a thread with no CUDA context, such as a new one of autograd's."""

    def __init__(self) -> None:
        self._entered = False

    def enter(self, ordinal: int) -> None:
        if not self._entered:
            torch.cuda.set_device(ordinal)  # It is current already, but this binds its context to the thread.
            self._entered = True


_thread = _Thread()


def bind(program: Program, device: Device) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    fixed, arguments = outline(program.launches)
    calls = [Call(_thread.enter, [device.ordinal]), Call(function_for(fixed), [STREAM, *arguments])]
    return runner(program.inputs, calls, program.results, device)
