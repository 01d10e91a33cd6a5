"""Launches a Program on torch tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnhub.frameworks import torch_private
from attnhub.frameworks.triton import triton_private
from attnhub.frameworks.triton.compiler import compile_all
from attnhub.frameworks.triton.entry import entries
from attnhub.frameworks.triton.program import Buffer, Program
from attnhub.spec.problem import ITEM_SIZES, ArrayInfo, Device

_ALIGNMENT = 256


def bind(program: Program, device: Device) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    """An allocation costs as much host time as a launch, so the program's temporaries share one."""
    steps, on_cpu = entries(program), device.platform == "cpu"
    written = [buffer for step in steps for buffer in step.writes]
    allocated = [buffer for buffer in written if buffer.zeroed or buffer in program.results]
    # Each buffer is at an offset into one of the inputs, or of the allocations that follow them.
    places = {buffer: (n, 0) for n, buffer in enumerate((*program.inputs, *allocated))}
    scratch, size = len(places), 0
    for buffer in written:
        if buffer not in places:
            places[buffer] = scratch, size
            size += -(-math.prod(buffer.shape) * ITEM_SIZES[buffer.dtype] // _ALIGNMENT) * _ALIGNMENT
    allocators = [_allocator(buffer, device) for buffer in allocated + [Buffer((size,), "uint8")] * (size > 0)]
    if on_cpu:
        launchers = [triton_private.interpreter(step) for step in steps]
    else:
        launchers = list(map(triton_private.launcher, steps, compile_all(steps, device, triton_private.build_stub)))
    launches = [
        (launch, [places[buffer] for buffer in step.reads], [places[buffer] for buffer in step.writes])
        for launch, step in zip(launchers, steps, strict=True)
    ]
    results = [None if buffer is None else places[buffer][0] for buffer in program.results]
    current_stream, ordinal = int if on_cpu else torch_private.current_stream, device.ordinal

    def run(inputs: Sequence[Tensor]) -> list[Tensor | None]:
        tensors = [*inputs, *[allocate() for allocate in allocators]]
        starts = [tensor.data_ptr() for tensor in tensors]
        stream = current_stream(ordinal)
        for launch, reads, writes in launches:
            launch(stream, [starts[n] + offset for n, offset in reads], [starts[n] + offset for n, offset in writes])
        return [None if n is None else tensors[n] for n in results]

    return run


def _allocator(buffer: Buffer, device: Device) -> Callable[[], Tensor]:
    dtype, on_cpu = getattr(torch, buffer.dtype), device.platform == "cpu"
    if on_cpu or buffer.zeroed:
        home = torch.device("cpu") if on_cpu else torch.device("cuda", device.ordinal)
        return functools.partial(torch.zeros if buffer.zeroed else torch.empty, buffer.shape, dtype=dtype, device=home)
    strides = ArrayInfo.contiguous(buffer.shape, buffer.dtype).strides
    return functools.partial(torch_private.empty_on_gpu, buffer.shape, strides, dtype)
