"""Allocates a pass's buffers as torch tensors, and makes its native calls."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.frameworks import torch_private
from attnhub.frameworks.buffers import STREAM, Buffer, Call
from attnhub.spec.problem import ArrayInfo, Device
from attnhub.spec.symbolic import Symbol, current, define, listing

_ALIGNMENT = 256


class _Destination(threading.local):
    """The caller's `out=`, contiguous and aligned. It serves as the next run's first result, if that fits it."""

    tensor: Tensor | None = None

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        tensor, self.tensor = self.tensor, None
        if tensor is None or tensor.dtype is not dtype or tensor.numel() != math.prod(shape):
            return None
        return tensor if tensor.shape == shape else tensor.view(shape)


destination = _Destination()


def runner(
    inputs: Sequence[Buffer], calls: Sequence[Call], results: Sequence[Buffer | None], device: Device
) -> Callable[[Sequence[Tensor]], list[Tensor | None]]:
    """An allocation costs as much host time as a launch, so the temporaries share one."""
    named = dict.fromkeys(x for call in calls for x in call.arguments if isinstance(x, Buffer))
    written = [buffer for buffer in named if buffer not in inputs]
    allocated = [buffer for buffer in written if buffer.zeroed or buffer in results]
    temporaries = [buffer for buffer in written if buffer not in allocated]
    *offsets, size = itertools.accumulate((-(-x.size // _ALIGNMENT) * _ALIGNMENT for x in temporaries), initial=0)

    body = _Body()
    tensors = {buffer: f"t{n}" for n, buffer in enumerate((*inputs, *allocated))}
    lines = [f"{listing([tensors[buffer] for buffer in inputs])} = given"]
    for buffer in allocated:
        lines.append(f"{tensors[buffer]} = {body.call(_allocation(buffer, device))}")
        if buffer is results[0] and not buffer.zeroed:
            taken = body.call(Call(destination.take, [tuple(buffer.shape), getattr(torch, buffer.dtype)]))
            lines[-1] = f"if destination.tensor is None or ({tensors[buffer]} := {taken}) is None: {lines[-1]}"
    if temporaries:
        scratch = body.call(_allocation(Buffer((size,), "uint8"), device))
        lines.append(f"start = (scratch := {scratch}).data_ptr() if {body.text(size)} else 0")
    addresses = {buffer: f"{tensor}.data_ptr()" for buffer, tensor in tensors.items() if buffer in named}
    addresses |= {buffer: f"start + {body.text(offset)}" for buffer, offset in zip(temporaries, offsets, strict=True)}
    stream = Call(int if device.platform == "cpu" else torch_private.current_stream, [device.ordinal])
    for n, (stand_in, value) in enumerate([*addresses.items(), (STREAM, body.call(stream))]):
        body.names[id(stand_in)] = f"a{n}"
        lines.append(f"a{n} = {value}")
    lines += [*map(body.call, calls), f"return [{', '.join(tensors[x] if x else 'None' for x in results)}]"]
    return body.function(lines)


class _Body:
    """Writes a run as straight-line Python. The text holds only names, so that calls of any sizes can share it."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._constants: list[object] = []
        self._symbols: list[Symbol] = []

    def text(self, value: Any) -> str:
        if id(value) in self.names:
            return self.names[id(value)]
        if type(value) is Symbol and not value.pinned:
            self._symbols.append(value)
            return self.names.setdefault(id(value), f"s{len(self._symbols) - 1}")
        if type(value) is tuple and any(type(item) in (Symbol, tuple) for item in value):
            return listing([*map(self.text, value)])
        self._constants.append(value.value if type(value) is Symbol else value)
        return f"c{len(self._constants) - 1}"

    def call(self, call: Call) -> str:
        return self.text(call.function) + listing([*map(self.text, call.arguments)])

    def function(self, lines: list[str]) -> Callable[..., Any]:
        head = [f"{listing([f'c{n}' for n in range(len(self._constants))])} = constants"]
        token = None
        if self._symbols:
            token = self._symbols[0].trace.export(self._symbols)
            head.append(f"{listing([f's{n}' for n in range(len(self._symbols))])} = current.values[token]")
        return functools.partial(_compiled((*head, *lines)), tuple(self._constants), token)


@functools.lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...]) -> Callable[..., Any]:
    return define(["constants", "token", "given"], lines, {"current": current, "destination": destination})


def _allocation(buffer: Buffer, device: Device) -> Call:
    dtype, on_cpu = getattr(torch, buffer.dtype), device.platform == "cpu"
    if on_cpu or buffer.zeroed:
        home = torch.device("cpu") if on_cpu else torch.device("cuda", device.ordinal)
        allocate = functools.partial(torch.zeros if buffer.zeroed else torch.empty, dtype=dtype, device=home)
        return Call(allocate, [tuple(buffer.shape)])
    strides = ArrayInfo.contiguous(buffer.shape, buffer.dtype).strides
    return Call(torch_private.empty_on_gpu, [tuple(buffer.shape), strides, dtype])
