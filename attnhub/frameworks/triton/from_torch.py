"""Launches a Program on torch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnhub.frameworks import torch_private
from attnhub.frameworks.triton import triton_private
from attnhub.frameworks.triton.compiler import compile_all
from attnhub.frameworks.triton.entry import entries
from attnhub.frameworks.triton.program import Program
from attnhub.spec.problem import Device


def bind(program: Program, device: Device) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    steps = entries(program)
    written = [buffer for step in steps for buffer in step.writes]
    place = {buffer: n for n, buffer in enumerate((*program.inputs, *written))}
    on_cpu, ordinal = device.platform == "cpu", device.ordinal
    home = torch.device("cpu") if on_cpu else torch.device("cuda", ordinal)
    allocators = [
        functools.partial(torch.zeros if x.zeroed else torch.empty, x.shape, dtype=getattr(torch, x.dtype), device=home)
        for x in written
    ]
    if on_cpu:
        launchers = [triton_private.interpreter(step) for step in steps]
    else:
        launchers = list(map(triton_private.launcher, steps, compile_all(steps, device)))
    launches = [
        (launch, [place[buffer] for buffer in step.reads], [place[buffer] for buffer in step.writes])
        for launch, step in zip(launchers, steps, strict=True)
    ]
    results = [None if buffer is None else place[buffer] for buffer in program.results]
    current_stream = int if on_cpu else torch_private.current_stream

    def run(inputs: Sequence[Tensor]) -> list[Tensor | None]:
        tensors = [*inputs, *[allocate() for allocate in allocators]]
        pointers = [tensor.data_ptr() for tensor in tensors]
        stream = current_stream(ordinal)
        for launch, reads, writes in launches:
            launch(stream, [pointers[n] for n in reads], [pointers[n] for n in writes])
        return [None if n is None else tensors[n] for n in results]

    return run
