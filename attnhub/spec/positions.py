"""Where queries and keys stand, from a spec's alignment or offsets."""

from __future__ import annotations

import functools
from typing import TypeAlias

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import MAX_POSITION
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.problem import Feature

Integer: TypeAlias = int | Slot


class Positions:
    """`p` is the query's position and `r` the key's. `features` collects how they were read."""

    def __init__(
        self, data: Data, align: str | None, q_offset: Integer | None, kv_offset: Integer | None, own_keys: bool
    ) -> None:
        self._data, self._align = data, align
        self.offsets = {"q_offset": q_offset, "kv_offset": kv_offset}
        for name, offset in self.offsets.items():
            if isinstance(offset, Slot):
                data.check_per_sequence(name, offset)
        self._offsets_read: dict[str, Expr] = {}
        self._largest_size = expr.ZERO
        self._alignments_differ = own_keys or data.sizes.sq != data.sizes.sk
        self.features: set[Feature] = set()

    def require_32_bits(self) -> None:
        """Kernels add a size to a position or to a distance. Where that fits, sizes clamped to 2^30 are exact too."""
        if not self._offsets_read and max(self._data.sizes.sq, self._data.sizes.sk) < MAX_POSITION:
            return
        offsets = [expr.ZERO, *self._offsets_read.values()]
        low, high = functools.reduce(expr.minimum, offsets), functools.reduce(expr.maximum, offsets)
        tokens = self._data.number(max(self._data.sizes.sq, self._data.sizes.sk))
        self._data.require(
            self._largest_size - MAX_POSITION + tokens < low + (expr.lift(MAX_POSITION) - high),
            "Positions must fit 32 bits: the span of 0, q_offset and kv_offset (from {} to {}), the tokens ({}) and "
            "the mask's largest size ({}) must add up to less than 2^31. Use smaller offsets or a smaller size.",
            *(low, high, tokens, self._largest_size),
        )

    def size(self, name: str, size: Integer, least: int) -> Expr:
        value = self._data.per_sequence(name, size, least)
        self._largest_size = value if self._largest_size is expr.ZERO else expr.maximum(self._largest_size, value)
        return value

    def offset(self, name: str) -> Expr:
        if (given := self.offsets[name]) is None:
            return expr.ZERO
        if name not in self._offsets_read:
            self.features.add("offsets")
            self._offsets_read[name] = self._data.per_sequence(name, given, -MAX_POSITION, MAX_POSITION)
        return self._offsets_read[name]

    @functools.cached_property
    def p(self) -> Expr:
        if self.offsets["q_offset"] is not None or not self._alignments_differ:
            return expr.i + self.offset("q_offset")
        if self._align is None:
            sizes = self._data.sizes
            cause = f"sq is {sizes.sq} and sk is {sizes.sk}"
            raise SpecError(
                "The mask or score reads query positions, and "
                f"{cause if sizes.sq != sizes.sk else 'the keys have lengths or offsets of their own'}, so say where "
                "the queries stand. align='start' gives query i the position i, as torch's SDPA and JAX do. "
                "align='end' puts the last query at the last key, as FlashAttention and a KV cache do. "
                "q_offset gives the first query's position outright."
            )
        self.features.add("align_start" if self._align == "start" else "align_end")
        return expr.i if self._align == "start" else expr.i + (expr.kv_len - expr.q_len)

    @functools.cached_property
    def r(self) -> Expr:
        return expr.j + self.offset("kv_offset")

    @property
    def p_if_stated(self) -> Expr:
        """For dropout, which needs no alignment: p, or i where the spec does not say."""
        return expr.i if self._align is None and self.offsets["q_offset"] is None else self.p
