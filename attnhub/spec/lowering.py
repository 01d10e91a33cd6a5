"""What each built-in mask means, as an expression."""

from __future__ import annotations

import functools
import operator
from typing import TypeAlias

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import FLOAT_DTYPES, MAX_POSITION
from attnhub.spec.data import INTEGER_DTYPES, Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.mask import MAX_NODES, Mask, Term
from attnhub.spec.problem import Feature

Integer: TypeAlias = int | Slot
Window: TypeAlias = tuple[int | None, int | None]


class MaskLowering:
    """Lowers one call's mask. A term's name is that of its method here. `features` collects how positions were read."""

    def __init__(
        self, data: Data, align: str | None, q_offset: Integer | None, kv_offset: Integer | None, own_keys: bool
    ) -> None:
        self._data, self._align = data, align
        self._offsets = {"q_offset": q_offset, "kv_offset": kv_offset}
        for name, offset in self._offsets.items():
            data.check_per_sequence(name, offset)
        self._offsets_read: dict[str, Expr] = {}
        self._largest_size = expr.ZERO
        self._alignments_differ = own_keys or data.sizes.sq != data.sizes.sk
        self.features: set[Feature] = set()

    def lower(self, mask: Mask) -> Expr:
        lowered = mask.fold(self._term, {"&": operator.and_, "|": operator.or_, "~": operator.invert})
        if (nodes := len(expr.walk([lowered]))) > MAX_NODES:
            raise SpecError(f"mask has {nodes} expression nodes; the limit is {MAX_NODES}.")
        if self._offsets_read or max(self._data.sizes.sq, self._data.sizes.sk) == MAX_POSITION:
            self._require_32_bits()
        return lowered

    def _require_32_bits(self) -> None:
        """Kernels add a size to a position or to a distance. Where that fits, sizes clamped to 2^30 are exact too."""
        offsets = [expr.ZERO, *self._offsets_read.values()]
        low, high = functools.reduce(expr.minimum, offsets), functools.reduce(expr.maximum, offsets)
        tokens = self._data.number(max(self._data.sizes.sq, self._data.sizes.sk))
        self._data.require(
            self._largest_size - MAX_POSITION + tokens < low + (expr.lift(MAX_POSITION) - high),
            "Positions must fit 32 bits: the span of 0, q_offset and kv_offset (from {} to {}), the tokens ({}) and "
            "the mask's largest size ({}) must add up to less than 2^31. Use smaller offsets or a smaller size.",
            *(low, high, tokens, self._largest_size),
        )

    def _size(self, name: str, size: Integer, least: int) -> Expr:
        value = self._data.per_sequence(name, size, least)
        self._largest_size = value if self._largest_size is expr.ZERO else expr.maximum(self._largest_size, value)
        return value

    def _offset(self, name: str) -> Expr:
        if (given := self._offsets[name]) is None:
            return expr.ZERO
        if name not in self._offsets_read:
            self.features.add("offsets")
            self._offsets_read[name] = self._data.per_sequence(name, given, -MAX_POSITION, MAX_POSITION)
        return self._offsets_read[name]

    def _term(self, term: Term) -> Expr:
        name, *args = term.values()
        lowered: Expr = getattr(self, name)(*args)
        return lowered

    @functools.cached_property
    def p(self) -> Expr:
        if self._offsets["q_offset"] is not None or not self._alignments_differ:
            return expr.i + self._offset("q_offset")
        if self._align is None:
            sizes = self._data.sizes
            cause = f"sq is {sizes.sq} and sk is {sizes.sk}"
            raise SpecError(
                "The mask reads query positions, and "
                f"{cause if sizes.sq != sizes.sk else 'the keys have lengths or offsets of their own'}, so say where "
                "the queries stand. align='start' gives query i the position i, as torch's SDPA and JAX do. "
                "align='end' puts the last query at the last key, as FlashAttention and a KV cache do. "
                "q_offset gives the first query's position outright."
            )
        self.features.add("align_start" if self._align == "start" else "align_end")
        return expr.i if self._align == "start" else expr.i + (expr.kv_len - expr.q_len)

    @functools.cached_property
    def r(self) -> Expr:
        return expr.j + self._offset("kv_offset")

    def causal(self) -> Expr:
        return self.r <= self.p

    def window(self, left: Integer | None, right: Integer | None) -> Expr:
        keep = expr.TRUE
        if left is not None:
            keep &= self.r >= self.p - self._size("window's left", left, 0)
        if right is not None:
            keep &= self.r <= self.p + self._size("window's right", right, 0)
        return keep

    def sliding_window(self, size: Integer) -> Expr:
        return (self.r > self.p - self._size("sliding_window's size", size, 1)) & self.causal()

    def prefix(self, n: Integer) -> Expr:
        return self.r < self._size("prefix's n", n, 0)

    def chunks(self, size: Integer) -> Expr:
        divisor = expr.maximum(self._size("chunks' size", size, 1), 1)
        return expr.equal(self.p // divisor, self.r // divisor)

    def segments(self, ids: Slot, kv_ids: Slot | None) -> Expr:
        data = self._data
        if kv_ids is None and data.sizes.sq != data.sizes.sk:
            raise SpecError(f"segments needs kv_ids, since sq is {data.sizes.sq} and sk is {data.sizes.sk}.")
        return expr.equal(
            data.per_token("segments' ids", ids, INTEGER_DTYPES, keys=False),
            data.per_token("segments' kv_ids" if kv_ids else "segments' ids", kv_ids or ids, INTEGER_DTYPES, keys=True),
        )

    def key_padding(self, keep: Slot) -> Expr:
        kept = self._data.per_token("key_padding's keep", keep, ("bool", *INTEGER_DTYPES, *FLOAT_DTYPES), keys=True)
        return kept if kept.kind == "bool" else ~expr.equal(kept, 0)

    def compressed(self, block: Integer | None, stride: Integer | None) -> Expr:
        data, sizes = self._data, self._data.sizes
        if sizes.sq < sizes.sk and (block is None or self._offsets["q_offset"] is None):
            raise SpecError(
                f"compressed needs its block and the spec's q_offset when there are fewer queries ({sizes.sq}) than "
                f"keys ({sizes.sk}): the shapes do not tell the ratio, or where the queries stand."
            )
        step = block if stride is None else stride
        ratio = expr.q_len // expr.maximum(expr.kv_len, 1)
        width = ratio if block is None else data.per_sequence("compressed's block", block, 1)
        spacing = width if stride is None else data.per_sequence("compressed's stride", stride, 1)
        if step is not None:
            widest, keys = data.number(sizes.sq) if block is None else width, data.number(sizes.sk)
            data.require(
                spacing <= (expr.lift(MAX_POSITION) - widest) // expr.maximum(keys - 1, 1),
                "compressed's stride of {} and blocks of up to {} put the last of {} keys past position 2^30. "
                "Use a smaller stride or block, or fewer keys a call.",
                *(spacing, widest, keys),
            )
        position = expr.i + self._offset("q_offset")
        keep = expr.j * expr.maximum(spacing, 1) + width - 1 <= position
        # A sequence with fewer queries than keys has a ratio of 0, which puts every key at the same place.
        return keep | (expr.equal(ratio, 0) & (position >= -1)) if step is None else keep


def as_window(mask: Mask) -> Window | None:
    """The mask as (left, right), if it is causal and windows of plain integers joined by `&`."""

    def term(term: Term) -> Window | None:
        match term.values():
            case ["causal"]:
                return None, 0
            case ["sliding_window", int(size)]:
                return min(size - 1, MAX_POSITION), 0
            case ["window", int() | None as left, int() | None as right]:
                return left and min(left, MAX_POSITION), right and min(right, MAX_POSITION)
        return None

    def both(a: Window | None, b: Window | None) -> Window | None:
        if a is None or b is None:
            return None
        left, right = (
            min((side for side in pair if side is not None), default=None) for pair in zip(a, b, strict=True)
        )
        return left, right

    return mask.fold(term, {"&": both, "|": lambda *_: None, "~": lambda _: None})
