"""Launches a Program on torch tensors, in one call through TVM-FFI."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from attnhub.frameworks.buffers import STREAM, Call
from attnhub.frameworks.cute.compiler import function_for
from attnhub.frameworks.cute.outline import outline
from attnhub.frameworks.cute.program import Program
from attnhub.frameworks.torch_runner import runner
from attnhub.spec.problem import Device


def bind(program: Program, device: Device) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    fixed, arguments = outline(program.launches)
    return runner(program.inputs, [Call(function_for(fixed), [STREAM, *arguments])], program.results, device)
