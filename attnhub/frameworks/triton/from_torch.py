"""Launches a Program on torch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from attnhub.frameworks.torch_runner import runner
from attnhub.frameworks.triton import triton_private
from attnhub.frameworks.triton.compiler import compile_all
from attnhub.frameworks.triton.entry import entries
from attnhub.frameworks.triton.program import Program
from attnhub.spec.problem import Device


def bind(program: Program, device: Device) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    steps = entries(program)
    if device.platform == "cpu":
        calls = [triton_private.interpreter(step) for step in steps]
    else:
        calls = list(map(triton_private.launcher, steps, compile_all(steps, device, triton_private.build_stub)))
    return runner(program.inputs, calls, program.results, device)
