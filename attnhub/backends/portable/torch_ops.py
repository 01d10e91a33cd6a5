"""The operations in eager torch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from attnhub.backends.portable.ops import Axis, Span, Spans, State
from attnhub.plugin import Device


class TorchOps:
    fixed_shapes = False

    def __init__(self, device: Device, deterministic: bool = False) -> None:
        gpu = device.is_gpu
        self._device = torch.device("cuda", device.ordinal) if gpu else torch.device(device.platform)
        self._sorts = deterministic and device.platform != "cpu"

    @property
    def host(self) -> TorchOps | None:
        return None if self._device.type == "cpu" else TorchOps(Device("cpu"))

    def arange(self, size: int) -> Tensor:
        return torch.arange(size, dtype=torch.int32, device=self._device)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Tensor:
        # torch.tensor would copy from the host, which a CUDA graph cannot capture.
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self._device)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def where(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        return torch.where(condition, if_true, if_false)

    def minimum(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.minimum(x, y)

    def maximum(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.maximum(x, y)

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return x.permute(tuple(order))

    def amin(self, x: Tensor, *axes: int) -> Tensor:
        return x.amin(axes, keepdim=True)

    def amax(self, x: Tensor, *axes: int) -> Tensor:
        return x.amax(axes, keepdim=True)

    def sum(self, x: Tensor, *axes: int) -> Tensor:
        return x.sum(axes, keepdim=True) if axes else x

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return x @ y

    def exp(self, x: Tensor) -> Tensor:
        # torch 2.11 on an AMD EPYC: exp takes 3 times as long as exp2, 6 times with -inf and 18 where it underflows.
        return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh_()

    def apply(self, name: str, x: Tensor) -> Tensor:
        result: Tensor = getattr(torch, name)(x)
        return result

    def scatter_add(self, x: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> Tensor:
        offsets = (index.long() * stride for index, stride in zip(indices, x.stride(), strict=True))
        places = functools.reduce(torch.add, offsets).expand(values.shape).reshape(-1)
        # index_add_ goes in order on a CPU, and uses atomics on a GPU, where index_put_ sorts.
        if self._sorts:
            x.view(-1).index_put_((places,), values.reshape(-1), accumulate=True)
        else:
            x.view(-1).index_add_(0, places, values.reshape(-1))
        return x

    def cummax(self, x: Tensor) -> Tensor:
        return x.cummax(0).values

    def count_reached(self, starts: Tensor, x: Tensor) -> Tensor:
        return torch.searchsorted(self.cummax(starts), x, right=True, out_int32=True)

    def pad(self, x: Tensor, batch: Axis, tokens: Axis) -> Tensor:
        return x

    def read(self, x: Tensor, block: Spans) -> Tensor:
        for axis, span in enumerate(block):
            if span is not None and x.shape[axis] not in (1, span.size):
                x = x.narrow(axis, span.start, span.size)
        return x

    def write(self, x: Tensor, block: Spans, value: Tensor) -> Tensor:
        self.read(x, block).copy_(value)
        return x

    def add(self, x: Tensor, block: Spans, value: Tensor) -> Tensor:
        self.read(x, block).add_(value)
        return x

    def loop(self, axis: Axis, step: Callable[[Span, State], State], state: State, only: Tensor | None = None) -> State:
        tiles = range(axis.tiles) if only is None else only.nonzero().flatten().tolist()
        for first, stop in _runs(tiles, axis.run):
            start = first * axis.tile
            state = step(Span(start, min(stop * axis.tile, axis.size) - start), state)
        return state


def _runs(tiles: Iterable[int], longest: int) -> Iterator[tuple[int, int]]:
    """Rising numbers as half-open runs."""
    first = stop = 0
    for tile in tiles:
        if tile != stop or stop - first == longest:
            if first < stop:
                yield first, stop
            first = tile
        stop = tile + 1
    if first < stop:
        yield first, stop
