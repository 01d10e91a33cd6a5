"""Allocates a pass's buffers as torch tensors, and makes its native calls."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnhub.frameworks import torch_private
from attnhub.frameworks.buffers import STREAM, Buffer, Call
from attnhub.spec.problem import ArrayInfo, Device

_ALIGNMENT = 256


def runner(
    inputs: Sequence[Buffer], calls: Sequence[Call], results: Sequence[Buffer | None], device: Device
) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    """An allocation costs as much host time as a launch, so the temporaries share one."""
    named = dict.fromkeys(x for call in calls for x in call.arguments if isinstance(x, Buffer))
    written = [buffer for buffer in named if buffer not in inputs]
    allocated = [buffer for buffer in written if buffer.zeroed or buffer in results]
    temporaries = [buffer for buffer in written if buffer not in allocated]
    *offsets, size = itertools.accumulate((-(-x.size // _ALIGNMENT) * _ALIGNMENT for x in temporaries), initial=0)
    allocators = [_allocator(buffer, device) for buffer in allocated + [Buffer((size,), "uint8")] * bool(temporaries)]

    # Each call picks its arguments from one list: the buffers' addresses, the stream, and all that never changes.
    places = {id(x): n for n, x in enumerate((*inputs, *allocated, *temporaries, STREAM))}
    constants: list[object] = []
    launches = []
    for function, arguments in calls:
        picks = (places.get(id(x), len(places) + len(constants) + n) for n, x in enumerate(arguments))
        launches.append((function, operator.itemgetter(*picks)))
        constants += arguments
    returned = [None if buffer is None else places[id(buffer)] for buffer in results]
    current_stream, ordinal = int if device.platform == "cpu" else torch_private.current_stream, device.ordinal

    def run(given: Sequence[Tensor]) -> list[Tensor | None]:
        tensors = [*given, *map(operator.call, allocators)]
        addresses = [*map(Tensor.data_ptr, tensors)]
        if offsets:
            addresses += map(addresses.pop().__add__, offsets)
        values = (*addresses, current_stream(ordinal), *constants)
        for function, pick in launches:
            function(*pick(values))
        return [None if n is None else tensors[n] for n in returned]

    return run


def _allocator(buffer: Buffer, device: Device) -> Callable[[], Tensor]:
    dtype, on_cpu = getattr(torch, buffer.dtype), device.platform == "cpu"
    if on_cpu or buffer.zeroed:
        home = torch.device("cpu") if on_cpu else torch.device("cuda", device.ordinal)
        return functools.partial(torch.zeros if buffer.zeroed else torch.empty, buffer.shape, dtype=dtype, device=home)
    strides = ArrayInfo.contiguous(buffer.shape, buffer.dtype).strides
    return functools.partial(torch_private.empty_on_gpu, buffer.shape, strides, dtype)
