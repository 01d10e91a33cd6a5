"""A problem's arrays, as the kernels' arguments."""

from __future__ import annotations

import math

from attnhub.backends.triton.kernels.softmax import Score
from attnhub.backends.triton.kernels.tiles import Tokens
from attnhub.backends.triton.kernels.walk import Data
from attnhub.frameworks.triton import Buffer, Const, Stride
from attnhub.plugin import ITEM_SIZES, ArrayInfo, Problem

_AXES = {"bshd": (0, 1, 2), "bhsd": (0, 2, 1)}  # of slot, token and head


class Operands:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.packed = problem.layout == "packed"
        self.slots = 1 if self.packed else problem.b
        self.q, self.k, self.v = map(self.given, (problem.q, problem.k, problem.v))
        self.arrays = [Buffer(info.shape, info.dtype, aligned=False) for info in problem.arrays]
        strided = zip(self.arrays, problem.arrays, strict=True)
        self.data = Data(problem.numbers, tuple((buffer, *_strides(info)) for buffer, info in strided))
        self.sinks = None
        if (slot := problem.slots.sinks) is not None:
            self.sinks = Tokens(self.arrays[slot], Const(0), Const(0), Stride(problem.arrays[slot].strides[0]))

    @property
    def inputs(self) -> list[Buffer]:
        return [self.q.base, self.k.base, self.v.base, *self.arrays]

    def given(self, info: ArrayInfo) -> Tokens:
        """An input that is laid out as q is."""
        return self._tokens(Buffer(info.shape, info.dtype), ArrayInfo((1, *info.shape), info.dtype, (0, *info.strides)))

    def contiguous(self, shape: tuple[int, ...], dtype: str, splits: int = 1) -> Tokens:
        """A contiguous array that is laid out as q is. With splits, that many in a row, in float32."""
        buffer = _buffer(shape, dtype, splits)
        return self._tokens(buffer, ArrayInfo.contiguous((splits, *shape), buffer.dtype))

    def per_row(self, splits: int = 1) -> Tokens:
        """Likewise, laid out as lse is."""
        p = self.problem
        return Tokens(_buffer(p.lse.shape, "float32", splits), Stride(p.hq * p.sq), Const(1), Stride(p.sq))

    def _tokens(self, buffer: Buffer, info: ArrayInfo) -> Tokens:
        """`info` has a leading axis of splits, which under Packed stands in for the batch."""
        slot, token, head = (
            info.strides[:3] if self.packed else (info.strides[1 + n] for n in _AXES[self.problem.layout])
        )
        on_gpu = self.problem.device.platform != "cpu"
        unit = math.gcd(info.shape[-1], 16 // ITEM_SIZES[info.dtype]) if on_gpu else 1
        return Tokens(buffer, Stride(slot, unit), Stride(token, unit), Stride(head, unit))

    def score(self) -> tuple[str, Score]:
        """The kind of score, and its numbers."""
        p, log2_e = self.problem, math.log2(math.e)
        if p.softcap is not None:
            cap = min(max(p.softcap, 1e-30), 1e30)  # so that it and its reciprocal are ordinary float32 numbers
            fast = p.device.platform == "cuda" and p.dtype != "float32"
            return "fast_softcap" if fast else "softcap", Score(p.scale / cap, cap * log2_e, p.scale)
        if p.scale < 1e-30:
            return "scaled", Score(p.scale, log2_e, p.scale)
        return "plain", Score(None, p.scale * log2_e, p.scale)


def _buffer(shape: tuple[int, ...], dtype: str, splits: int) -> Buffer:
    return Buffer(shape, dtype) if splits == 1 else Buffer((splits, *shape), "float32")


def _strides(info: ArrayInfo) -> list[Stride | Const]:
    """Masks read along the last axis entry by entry, where a 64-bit multiplication would double their cost."""
    unit = info.shape[-1:] == (1,) or info.strides[-1:] == (1,)
    return [*map(Stride, info.strides[:-1]), Const(1)] if unit else [*map(Stride, info.strides)]
