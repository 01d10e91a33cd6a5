"""A problem's arrays and numbers, as the kernels' arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attnhub.backends.common.factors import factors_of
from attnhub.backends.common.storage import by_page, by_slot_token_head, check_rows, in_splits
from attnhub.backends.cute.arguments import Data, Strips, Tokens
from attnhub.backends.cute.dilation import period_of
from attnhub.backends.cute.static import Tile
from attnhub.frameworks.cute import Box, Buffer, TensorMap, Wide
from attnhub.plugin import FP8, ITEM_SIZES, ArrayInfo, Problem


class Large(NamedTuple):
    """An array that is laid out as q is."""

    buffer: Buffer
    shape: tuple[int, ...]  # slots, tokens, heads
    tokens: Tokens

    def map(self, tile: Tile, strips: Strips | None = None, tokens: int = 0) -> TensorMap:
        """A copy takes a panel of the whole tile, or of so many tokens."""
        dtype = "float16" if self.buffer.dtype == FP8 else self.buffer.dtype
        x, (slots, length, heads) = self.tokens, self.shape
        shape, strides = [tile.width, heads, length, slots], [x.head, x.token, x.slot]
        if x.period is not None:
            shape[3:3], strides[2:2] = [x.period], [x.remainder]
        taken = [tokens or tile.tokens]
        if strips is not None:
            shape[2:3], strides[2:2] = [strips.width, length // strips.width], [Wide(x.token.value * strips.width)]
            taken = [tile.across, tile.tokens // tile.across]
        box = Box(dtype, (tile.panel, tile.fold, *taken, 1, 1)[: len(shape)], tile.row_bytes)
        return TensorMap(self.buffer, tuple(shape), tuple(strides), box)

    def for_each(self, sequences: int) -> Large:
        """A packed array, as if each sequence had a slot with all of it."""
        return Large(self.buffer, (sequences, *self.shape[1:]), self.tokens._replace(slot=Wide(0)))


class Operands:
    def __init__(self, problem: Problem) -> None:
        check_rows(problem, "cute")
        self.problem, self.factors = problem, factors_of(problem)[1]
        self._period = period_of(problem)
        self.q = self.given(problem.q)
        self.k, self.v = map(self._pool if problem.pages else self.given, (problem.k, problem.v))
        self.arrays = [Buffer(info.shape, info.dtype) for info in problem.arrays]
        strided = ((x, *_in_bytes(info.strides, x)) for x, info in zip(self.arrays, problem.arrays, strict=True))
        self.data = Data(problem.numbers, tuple(strided), problem.b)

    @property
    def inputs(self) -> list[Buffer]:
        return [self.q.buffer, self.k.buffer, self.v.buffer, *self.arrays]

    def given(self, info: ArrayInfo) -> Large:
        return self._large(Buffer(info.shape, info.dtype), in_splits(info))

    def bias(self, slot: int, tile: Tile) -> TensorMap:
        """Keys stand in for the columns of q."""
        p, buffer = self.problem, self.arrays[slot]
        slots, heads, tokens = _in_bytes((0, 0, *p.arrays[slot].strides)[-4:-1], buffer)
        box = Box(buffer.dtype, (tile.panel, tile.fold, tile.tokens, 1), tile.row_bytes)
        return TensorMap(buffer, (p.sk, p.hq, p.sq, p.b), (heads, tokens, slots), box)

    def _pool(self, info: ArrayInfo) -> Large:
        """A page stands in for the slot."""
        buffer = Buffer(info.shape, info.dtype)
        shape, strides = (by_page(self.problem, x) for x in (info.shape, info.strides))
        return Large(buffer, tuple(shape[:3]), Tokens(buffer, *_in_bytes(strides[:3], buffer)))

    def contiguous(self, shape: tuple[int, ...], dtype: str, splits: int = 1) -> Large:
        """With splits, that many in a row, in float32."""
        buffer = Buffer(shape, dtype) if splits == 1 else Buffer((splits, *shape), "float32")
        return self._large(buffer, ArrayInfo.contiguous((splits, *shape), buffer.dtype))

    def per_row(self) -> Tokens:
        """Laid out as lse is."""
        p, n = self.problem, self._period
        buffer = Buffer(p.lse.shape if n == 1 else (p.b // n, p.hq, p.sq * n), "float32")
        return self._tokens(buffer, (0 if p.layout == "packed" else p.hq * p.sq * n, 1, p.sq * n))

    def _large(self, buffer: Buffer, info: ArrayInfo) -> Large:
        (slots, tokens, heads), strides = (by_slot_token_head(self.problem, x) for x in (info.shape, info.strides))
        return Large(buffer, (slots, tokens // self._period, heads), self._tokens(buffer, strides))

    def _tokens(self, buffer: Buffer, strides: Sequence[int]) -> Tokens:
        (slot, token, head), n = strides, self._period
        if n == 1:
            return Tokens(buffer, *_in_bytes(strides, buffer))
        return Tokens(buffer, *_in_bytes((slot, token * n, head, token), buffer))._replace(period=n)


def _in_bytes(strides: Sequence[int], buffer: Buffer) -> list[Wide]:
    return [Wide(stride * ITEM_SIZES[buffer.dtype]) for stride in strides]
