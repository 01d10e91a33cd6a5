"""Launches a Program on torch tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnhub.frameworks import torch_private
from attnhub.frameworks.triton import triton_private
from attnhub.frameworks.triton.compiler import compile_all
from attnhub.frameworks.triton.entry import entries
from attnhub.frameworks.triton.program import Buffer, Program
from attnhub.spec.problem import ArrayInfo, Device

_ALIGNMENT = 256


def bind(program: Program, device: Device) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    """An allocation costs as much host time as a launch, so the program's temporaries share one."""
    steps, on_cpu = entries(program), device.platform == "cpu"
    written = [buffer for step in steps for buffer in step.writes]
    allocated = [buffer for buffer in written if buffer.zeroed or buffer in program.results]
    temporaries = [buffer for buffer in written if buffer not in allocated]
    *offsets, size = itertools.accumulate((-(-x.size // _ALIGNMENT) * _ALIGNMENT for x in temporaries), initial=0)
    allocators = [_allocator(buffer, device) for buffer in allocated + [Buffer((size,), "uint8")] * bool(temporaries)]
    if on_cpu:
        calls = [triton_private.interpreter(step) for step in steps]
    else:
        calls = list(map(triton_private.launcher, steps, compile_all(steps, device, triton_private.build_stub)))

    # Each call picks its arguments from one list: the buffers' addresses, the stream, and all that never changes.
    places = {id(x): n for n, x in enumerate((*program.inputs, *allocated, *temporaries, triton_private.STREAM))}
    constants: list[object] = []
    launches = []
    for function, arguments in calls:
        picks = (places.get(id(x), len(places) + len(constants) + n) for n, x in enumerate(arguments))
        launches.append((function, operator.itemgetter(*picks)))
        constants += arguments
    results = [None if buffer is None else places[id(buffer)] for buffer in program.results]
    current_stream, ordinal = int if on_cpu else torch_private.current_stream, device.ordinal

    def run(inputs: Sequence[Tensor]) -> list[Tensor | None]:
        tensors = [*inputs, *map(operator.call, allocators)]
        addresses = [*map(Tensor.data_ptr, tensors)]
        if offsets:
            addresses += map(addresses.pop().__add__, offsets)
        values = (*addresses, current_stream(ordinal), *constants)
        for function, pick in launches:
            function(*pick(values))
        return [None if n is None else tensors[n] for n in results]

    return run


def _allocator(buffer: Buffer, device: Device) -> Callable[[], Tensor]:
    dtype, on_cpu = getattr(torch, buffer.dtype), device.platform == "cpu"
    if on_cpu or buffer.zeroed:
        home = torch.device("cpu") if on_cpu else torch.device("cuda", device.ordinal)
        return functools.partial(torch.zeros if buffer.zeroed else torch.empty, buffer.shape, dtype=dtype, device=home)
    strides = ArrayInfo.contiguous(buffer.shape, buffer.dtype).strides
    return functools.partial(torch_private.empty_on_gpu, buffer.shape, strides, dtype)
