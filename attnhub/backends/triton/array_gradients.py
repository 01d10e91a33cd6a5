"""The launches that give the gradients of a score's arrays and of the bias."""

from __future__ import annotations

import math
from typing import Any

from attnhub.backends.triton.configs import bias_config
from attnhub.backends.triton.kernels import bias, sums
from attnhub.backends.triton.kernels.bias import Sharing
from attnhub.backends.triton.kernels.tiles import Tokens
from attnhub.backends.triton.operands import Operands, divisor, in_parts, strided
from attnhub.backends.triton.static import Walk
from attnhub.frameworks.triton import Buffer, Launch, Stride
from attnhub.plugin import ArrayInfo, Problem


class ArrayGradients:
    """A bias with an entry for each (i, j) gets a kernel of its own. The dq kernel scatters the rest, into `parts`."""

    def __init__(self, x: Operands) -> None:
        p = x.problem
        self._x = x
        self.results = {slot: Buffer(*p.arrays[slot][:2]) for slot in p.differentiated}
        self._tiled = p.slots.bias in self.results and p.arrays[p.slots.bias].shape[-2:] == (p.sq, p.sk)
        self.scattered = tuple(slot for slot in self.results if not (self._tiled and slot == p.slots.bias))
        self._copies = [_copies(p.arrays[slot]) for slot in self.scattered]

    @property
    def parts(self) -> tuple[Any, ...] | None:
        """For each scattered array: (pointer, *strides), the number of copies and the size of one."""
        infos = [ArrayInfo.contiguous(copies.shape[1:], "float32") for copies in self._copies]
        found = zip(self._copies, infos, strict=True)
        return tuple((strided(x, info), x.shape[0], Stride(math.prod(info.shape))) for x, info in found) or None

    def launches(self, dout: Tokens, stats: Tokens) -> list[Launch]:
        """To follow the dq kernel."""
        found = [
            add_splits(copies, self.results[slot]) for slot, copies in zip(self.scattered, self._copies, strict=True)
        ]
        return found + self._bias(dout, stats) if self._tiled else found

    def _bias(self, dout: Tokens, stats: Tokens) -> list[Launch]:
        x, p = self._x, self._x.problem
        assert p.slots.bias is not None
        result, config = self.results[p.slots.bias], bias_config(p)
        own, shared = _axes(p, result.shape)
        planes, members = (math.prod(size for size, _ in axes) for axes in (own, shared))
        q_tiles, k_tiles = -(-p.sq // config.tile_q), -(-p.sk // config.tile_k)
        blocks = planes * q_tiles * k_tiles
        splits = max(min(16 * p.device.cores // blocks, members // 16), 1)
        sharing = Sharing(
            tuple((divisor(size), stride) for size, stride in own),
            tuple((divisor(size), stride) for size, stride in shared),
            divisor(planes),
            members,
            -(-members // splits),
            *map(divisor, (p.hq, p.group, q_tiles, k_tiles)),
        )
        queries, keys = (x.side(tile, 1, config.warps) for tile in (config.tile_q, config.tile_k))
        walk = Walk(x.hooks(None, own_keys=False, held=p.slots.bias), queries, keys, lengths="lengths" in p.features)
        target = result if splits == 1 else in_parts(result.shape, result.dtype, splits)
        args = (x.q, x.k, x.v, dout, stats, target, x.factors, x.data, sharing)
        launch = Launch(
            bias.bias_gradients, blocks * splits, args, x.static(walk, split=False), config.warps, config.stages
        )
        return [launch] if splits == 1 else [launch, add_splits(target, result)]


def add_splits(parts: Buffer, total: Buffer) -> Launch:
    size, block = math.prod(total.shape), 1024
    args = (parts, total, parts.shape[0], Stride(size, 8 if size % 8 == 0 else 1))
    return Launch(sums.add_splits, -(-size // block), args, block)


def _copies(info: ArrayInfo) -> Buffer:
    """Atomics on one address take turns, so blocks share a small array's gradient among copies."""
    return Buffer((min(max(2**20 // max(math.prod(info.shape), 1), 1), 32), *info.shape), "float32", zeroed=True)


def _axes(p: Problem, shape: tuple[int, ...]) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """The (size, stride) of the axes along which the bias has entries, and of those over which it broadcasts."""
    sizes = (*p.batch, p.hq)
    own, shared = list[tuple[int, int]](), list[tuple[int, int]]()
    for axis in reversed(range(len(sizes))):
        broadcasts = len(shape) == 2 or shape[axis] == 1
        (shared if broadcasts else own).append((sizes[axis], math.prod(sizes[axis + 1 :])))
    return own, shared
