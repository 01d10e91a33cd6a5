"""The arrays of many copies of a call, as those of the one call that `spec.folding.fold` describes, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from attnhub.frameworks.arrays import arange, cast, cummax, namespace_of
from attnhub.merging import merge
from attnhub.spec.arguments import FP8, FP8_LARGEST
from attnhub.spec.folding import Copies
from attnhub.spec.problem import Problem
from attnhub.spec.record import Array


class Folded:
    """`inputs` are q, k, v and the spec's arrays, each with a leading axis for each vmap, of size 1 where it is shared.

    `fold` gives the whole problem. Kernels take one set of sinks, so where the copies have their own, `sinks` is set
    and they are applied here.
    """

    def __init__(self, p: Problem, inputs: Sequence[Array], fold: Callable[[Copies], Problem]) -> None:
        (q, k, _, *arrays), depth = inputs, inputs[0].ndim - len(p.q.shape)
        self._p, self._xp = p, namespace_of(q=q)
        self._axes, self._pools = tuple(q.shape[:depth]), tuple(k.shape[:depth])
        self.copies = Copies(self._axes, tuple(tuple(x.shape[:depth]) for x in arrays), math.prod(self._pools))
        whole = self.whole = fold(self.copies)
        self.sinks = None if p.slots.sinks is None or whole.slots.sinks is not None else arrays[p.slots.sinks]
        self.qkv = [x.reshape(info.shape) for x, info in zip(inputs, (whole.q, whole.k, whole.v), strict=False)]
        new = self._layout_arrays(arrays)
        self.arrays = [
            (cast(new[slot], getattr(self._xp, info.dtype)) if slot in new else arrays[slot]).reshape(info.shape)
            for slot, info in enumerate(whole.arrays)
        ]

    def residuals(self, given: Sequence[Array]) -> list[Array]:
        """From out, lse, dout and perhaps dlse."""

        def rows(x: Array) -> Array:
            return (self._xp.moveaxis(x, -2, 0) if self._p.layout == "packed" else x).reshape(self.whole.lse.shape)

        return [rows(x) if n % 2 else x.reshape(self.whole.out.shape) for n, x in enumerate(given)]

    def results(self, out: Array, lse: Array | None = None) -> list[Array]:
        """Each copy's out, and its lse if that is given, as it must be with `sinks`."""
        p, xp, out = self._p, self._xp, out.reshape(*self._axes, *self._p.out.shape)
        if lse is None:
            return [out]
        if self.sinks is None:
            return [out, self._rows(lse)]
        # A sink is a key whose value is 0.
        sunk = xp.where(self._rows(xp.broadcast_to(self._valid(lse), lse.shape)), self._per_head(lse), -math.inf)
        out, lse = merge(
            (out, xp.zeros_like(out)), (self._rows(lse), sunk), layout="bhsd" if p.layout == "bhsd" else "bshd"
        )
        return [cast(out.clip(-FP8_LARGEST, FP8_LARGEST), getattr(xp, FP8)) if p.out_dtype == FP8 else out, lse]

    def sink_gradients(self, out: Array, lse: Array, dout: Array, dlse: Array = 0) -> Array:
        assert self.sinks is not None
        delta = (cast(out, lse.dtype) * cast(dout, lse.dtype)).sum(-1)
        delta = (delta if self._p.layout == "bhsd" else delta.swapaxes(-1, -2)) - dlse
        sinks = self._per_head(lse)
        terms = self._xp.where(lse == -math.inf, 0, -self._xp.exp(sinks - lse) * delta)
        total = terms.sum([axis for axis, size in enumerate(sinks.shape) if size == 1])
        return cast(total, self.sinks.dtype).reshape(self.sinks.shape)

    def _layout_arrays(self, arrays: Sequence[Array]) -> dict[int | None, Array]:
        """The whole's offsets, lengths and page table, by slot."""
        p, xp, slots, copies = self._p, self._xp, self._p.slots, math.prod(self._axes)
        new: dict[int | None, Array] = {}

        def each(slot: int) -> Array:
            shape = p.arrays[slot].shape
            return xp.broadcast_to(arrays[slot], (*self._axes, *shape)).reshape(copies, *shape)

        def with_filler(x: Array) -> Array:
            """Under Packed, each copy gains an empty sequence."""
            if p.layout != "packed":
                return x
            return xp.concatenate((x, xp.broadcast_to(arange(1, x), (copies, 1, *x.shape[2:]))), 1)

        for offsets_slot, lengths_slot, new_slot, tokens in (
            (slots.cu_seqlens, slots.lengths, self.whole.slots.lengths, p.sq),
            (slots.cu_seqlens_k, slots.kv_lengths, self.whole.slots.kv_lengths, p.sk),
        ):
            lengths = None if lengths_slot is None else each(lengths_slot).clip(-1, tokens + 1)
            if offsets_slot is not None:
                given = each(offsets_slot)
                held = cummax(cast(given.clip(0, tokens), xp.int32), 1)  # so that no copy reaches into another
                firsts = tokens * arange(copies + 1, held)
                new[offsets_slot] = xp.concatenate(((held + firsts[:-1, None]).reshape(-1), firsts[-1:]))
                sound = (held == given)[:, :-1] & (held == given)[:, 1:]
                lengths = xp.where(sound, xp.diff(held) if lengths is None else lengths, -1)
            if lengths is not None:
                new[new_slot] = with_filler(lengths)
        if p.pages is not None and slots.page_table is not None:
            table, count = each(slots.page_table), p.pages.total
            firsts = xp.broadcast_to(count * arange(self.copies.pools, table).reshape(self._pools), self._axes)
            table = xp.where((table >= 0) & (table < count), table + firsts.reshape(-1, 1, 1), -1)
            new[slots.page_table] = with_filler(table)
        return new

    def _rows(self, x: Array) -> Array:
        """Unfolds an array shaped as lse."""
        p = self._p
        if p.layout == "packed":
            return self._xp.moveaxis(x.reshape(p.hq, *self._axes, p.sq), 0, -2)
        return x.reshape(*self._axes, *p.lse.shape)

    def _valid(self, lse: Array) -> Array:
        """False for padding. It broadcasts to the whole's lse."""
        slots, tokens = self.whole.slots, arange(self.whole.sq, lse)
        if slots.lengths is None:
            return tokens >= 0
        lengths = self.arrays[slots.lengths]
        if slots.cu_seqlens is None:
            return tokens < lengths[:, None, None]
        starts = self.arrays[slots.cu_seqlens]
        owner = self._xp.searchsorted(starts, tokens, side="right") - 1
        return (owner >= 0) & (tokens - starts[owner] < lengths[owner])

    def _per_head(self, lse: Array) -> Array:
        """Sinks that broadcast to the copies' lse."""
        assert self.sinks is not None
        return cast(self.sinks[..., None] if self._p.layout == "packed" else self.sinks[..., None, :, None], lse.dtype)
