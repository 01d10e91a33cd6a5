"""A problem's arrays and numbers, as the kernels' arguments."""

from __future__ import annotations

import math
from typing import Any

from attnhub.backends.common.factors import Factors, factors_of
from attnhub.backends.common.storage import by_page, by_slot_token_head, in_splits, slots_of
from attnhub.backends.triton.grids import GridTiling
from attnhub.backends.triton.hooks import Graphs, Hooks, hooks_for
from attnhub.backends.triton.kernels.order import Divisor
from attnhub.backends.triton.kernels.pages import PageTable
from attnhub.backends.triton.kernels.rows import Data
from attnhub.backends.triton.kernels.tiles import Strided, Tokens
from attnhub.backends.triton.reads import VECTOR, reads_of
from attnhub.backends.triton.static import Side, Static, Walk, Width
from attnhub.frameworks.triton import Buffer, Const, Stride
from attnhub.plugin import ITEM_SIZES, ArrayInfo, Problem


class Operands:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.reads = problem, reads_of(problem)
        self.packed = problem.layout == "packed"
        self.slots = slots_of(problem)
        self.q = self.given(problem.q)
        self.k, self.v = map(self._pool if problem.pages else self.given, (problem.k, problem.v))
        units = [VECTOR if slot in self.reads.vectors else 1 for slot in range(len(problem.arrays))]
        if problem.pages and problem.k.strides == problem.v.strides and problem.d % 16 == problem.d_v % 16:
            self.v = self.k._replace(base=self.v.base)  # A key's offset then serves its value too.
        self.arrays = [
            Buffer(info.shape, info.dtype, unit > 1) for info, unit in zip(problem.arrays, units, strict=True)
        ]
        tokens = (Stride(problem.sq), Stride(problem.sk, max(units, default=1)))
        self.data = Data(problem.numbers, tuple(map(strided, self.arrays, problem.arrays, units)), tokens)
        self.sinks = None
        if (slot := problem.slots.sinks) is not None:
            self.sinks = Tokens(self.arrays[slot], Const(0), Const(0), Stride(problem.arrays[slot].strides[0]))
        self.table, size = self._page_table(), problem.page_size
        self.page_shift = int(size).bit_length() - 1 if size > 0 and size & (size - 1) == 0 else None
        self.shape, self.factors = _factors(problem)

    @property
    def inputs(self) -> list[Buffer]:
        return [self.q.base, self.k.base, self.v.base, *self.arrays]

    def given(self, info: ArrayInfo) -> Tokens:
        """An input that is laid out as q is."""
        return self._tokens(Buffer(info.shape, info.dtype), in_splits(info))

    def _page_table(self) -> PageTable | None:
        p, slot = self.problem, self.problem.slots.page_table
        if p.pages is None or slot is None:
            return None
        base, row, entry = strided(self.arrays[slot], p.arrays[slot])
        return PageTable(base, row, entry, p.arrays[slot].shape[1], divisor(p.pages.size), p.pages.total)

    def _pool(self, info: ArrayInfo) -> Any:
        p = self.problem
        strides = by_page(p, info.strides)
        if "strided_pages" in p.features:
            return Strided(Buffer(info.shape, info.dtype, aligned=False), *map(Stride, strides))
        return Tokens(Buffer(info.shape, info.dtype), *(Stride(stride, self._unit(info)) for stride in strides[:3]))

    def contiguous(self, shape: tuple[int, ...], dtype: str, splits: int = 1) -> Tokens:
        """A contiguous array that is laid out as q is. With splits, that many in a row, in float32."""
        buffer = in_parts(shape, dtype, splits)
        return self._tokens(buffer, ArrayInfo.contiguous((splits, *shape), buffer.dtype))

    def per_row(self, splits: int = 1, width: int = 1) -> Tokens:
        """Likewise, laid out as lse is, with `width` values a row."""
        p = self.problem
        buffer = in_parts(p.lse.shape if width == 1 else (*p.lse.shape, width), "float32", splits)
        return Tokens(buffer, Stride(p.hq * p.sq * width, width), Const(width), Stride(p.sq * width, width))

    def _tokens(self, buffer: Buffer, info: ArrayInfo) -> Tokens:
        strides = by_slot_token_head(self.problem, info.strides)
        return Tokens(buffer, *(Stride(stride, self._unit(info)) for stride in strides))

    def _unit(self, info: ArrayInfo) -> int:
        return 1 if self.problem.device.platform == "cpu" else math.gcd(info.shape[-1], 16 // ITEM_SIZES[info.dtype])

    def side(self, tile: int, fold: int, warps: int) -> Side:
        p = self.problem
        row_bytes = Width.of(max(p.d, p.d_v)).parts[0] * ITEM_SIZES[p.dtype]
        return Side(tile, fold, max(warps * 32 * 16 // row_bytes, 1))

    def hooks(
        self, grid: GridTiling | None, *, own_keys: bool, scattered: tuple[int, ...] = (), held: int | None = None
    ) -> Hooks:
        p = self.problem
        kept = None if p.dropout is None else p.dropout.keep
        return hooks_for(
            Graphs(p.sequences, p.mask, p.score, kept, scattered, self.reads.whole, grid, own_keys, p.scales, held)
        )

    def static(self, walk: Walk, *, split: bool) -> Static:
        p = self.problem
        precision = "ieee" if p.dtype != "float32" or p.device.platform != "cuda" else "tf32" if p.tf32 else "tf32x3"
        pins = p.device.arch in ("sm89", "sm90")  # For sm100, Triton 3.6 cannot pipeline a loop that does.
        return Static(
            walk, Width.of(p.d, p.dtype), Width.of(p.d_v), self.shape, precision, split, pins, self.page_shift
        )


def in_parts(shape: tuple[int, ...], dtype: str, splits: int) -> Buffer:
    return Buffer(shape, dtype) if splits == 1 else Buffer((splits, *shape), "float32")


def strided(buffer: Buffer, info: ArrayInfo, unit: int = 1) -> tuple[Buffer | Stride | Const, ...]:
    """Masks read along the last axis entry by entry, where a 64-bit multiplication would double their cost."""
    strides: list[Stride | Const] = [Stride(stride, unit) for stride in info.strides]
    if info.shape[-1:] == (1,) or info.strides[-1:] == (1,):
        strides[-1] = Const(1)
    return buffer, *strides


def divisor(value: int) -> Divisor:
    """The multiplier needs all 32 bits, and travels as the signed integer that has them."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value) - (1 << 32), shift)


def _factors(p: Problem) -> tuple[str, Factors]:
    shape, factors = factors_of(p)
    fast = shape == "softcap" and p.device.platform == "cuda" and p.dtype != "float32"
    return "fast_softcap" if fast else shape, factors._replace(kept=factors.kept or Const(1.0))
