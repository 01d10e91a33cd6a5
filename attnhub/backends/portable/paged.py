"""The forward pass over a page pool, as a dense one whose keys are gathered block by block.

Packed queries are first cut into pieces, each from one sequence, which then stand in for the batch entries.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnhub.backends.common.graphs import rewritten
from attnhub.backends.portable.operations import operations
from attnhub.backends.portable.ops import Block, Ops, Reader
from attnhub.backends.portable.passes import Passes
from attnhub.backends.portable.visibility import overtaken
from attnhub.plugin import Array, ArrayInfo, Problem, Sequences, expr, keys_in_use

_PIECE = 128  # queries at most


class _Entries(NamedTuple):
    """Of the dense pass's batch. These follow the spec's arrays, in 32 bits."""

    b: Array
    first: Array  # query, counted within that sequence
    q_start: Array
    q_len: Array
    kv_len: Array
    faulty: Array
    first_key: Array  # in use


class PagedPass:
    def __init__(self, problem: Problem, ops: Ops) -> None:
        assert problem.pages is not None and problem.slots.page_table is not None
        self._problem, self._ops, self._pages, self._slot = problem, ops, problem.pages, problem.slots.page_table
        self._packed = problem.layout == "packed"
        self._piece, self._count = problem.sq, problem.b
        if self._packed:
            self._piece = min(max(problem.typical_lengths[0] // 2, 1), _PIECE)
            self._count = max(self._first_piece(problem.b, problem.sq), 1)
        self._dense = Passes(self._as_dense(), ops)

    def forward(self, q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array]:
        p, ops = self._problem, self._ops
        if 0 in (p.b, p.sq):
            return ops.full(p.out.shape, 0, p.out_dtype), ops.full(p.lse.shape, -math.inf, p.lse.dtype)
        entries = sequences = self._sequences(arrays)
        if self._packed:
            first_pieces, piece = self._first_piece(sequences.b, sequences.q_start), ops.arange(self._count)
            owner = (ops.count_reached(first_pieces, piece) - 1).clip(0)
            entries = _Entries(*(x[owner] for x in sequences))
            entries = entries._replace(first=(piece - first_pieces[owner]).clip(0) * self._piece)
            q = q[((entries.q_start + entries.first)[:, None] + ops.arange(self._piece)).clip(0, p.sq - 1)]
        k, v = (self._reader(pool, arrays[self._slot], entries) for pool in (k, v))
        out, lse = self._dense.forward_from(q, k, v, [*arrays, *entries])
        return self._packed_again(out, lse, sequences, arrays) if self._packed else (out, lse)

    def _first_piece(self, b: Array, start: Array) -> Array:
        """This leaves each sequence room for its pieces, whatever the others' lengths."""
        return (start + b * (self._piece - 1)) // self._piece

    def _sequences(self, arrays: Sequence[Array]) -> _Entries:
        p, ops, pages, table = self._problem, self._ops, self._pages, arrays[self._slot]
        b, meanings = ops.arange(p.b).reshape(-1, 1, 1, 1), operations(p, ops, arrays)
        known = dict(zip(Sequences._fields, expr.evaluate(p.sequences, meanings, {"b": b}), strict=True))
        start, stop = expr.evaluate(keys_in_use(p.mask), meanings, known | {"b": b})
        faulty = known["faulty"] | overtaken(ops, known["q_start"]) if self._packed else known["faulty"]
        if p.sk:
            first, table = ops.arange(table.shape[1]) * pages.size, table[:, None, None]
            used = ops.maximum(first, start) < ops.minimum(first + pages.size, stop)
            faulty = faulty | ops.amax(used & ((table < 0) | (table >= pages.total)), 3)
        fields = (b, b * 0, known["q_start"], known["q_len"], known["kv_len"], faulty, start)
        return _Entries(*((ops.cast(x, "int32") + b * 0).reshape(-1) for x in fields))

    def _reader(self, pool: Array, table: Array, entries: _Entries) -> Reader:
        p, ops, pages = self._problem, self._ops, self._pages

        def read(columns: Block) -> Array:
            assert columns.tokens is not None
            entry = (columns.batch.start + ops.arange(columns.batch.size)).clip(0, self._count - 1)[:, None]
            key = (columns.tokens.start + ops.arange(columns.tokens.size)).clip(0, p.sk - 1)[None]
            # Keys behind a window have weights of 0, and their pages may hold NaN. The first in use stands in for them.
            key = ops.maximum(key, entries.first_key[entry].clip(0, p.sk - 1))
            page, place = table[entries.b[entry], key // pages.size].clip(0, pages.total - 1), key % pages.size
            return (pool[page, place] if pages.order == "bshd" else pool[page, :, place]).swapaxes(1, 2)

        return read

    def _packed_again(
        self, out: Array, lse: Array, sequences: _Entries, arrays: Sequence[Array]
    ) -> tuple[Array, Array]:
        p, ops, token = self._problem, self._ops, self._ops.arange(self._problem.sq)
        owner = (ops.count_reached(sequences.q_start, token) - 1).clip(0)
        start, faulty = sequences.q_start[owner], sequences.faulty[owner] > 0
        piece = (self._first_piece(owner, start) + (token - start) // self._piece).clip(0, self._count - 1)
        place = (token - start) % self._piece
        at = {"b": owner.reshape(-1, 1, 1, 1), "i": (token - start).reshape(-1, 1, 1, 1)}
        (owned,) = expr.evaluate([p.sequences.owns], operations(p, ops, arrays), at)

        def rows(x: Array, outside: float) -> Array:
            x = ops.where(faulty[:, None, None], math.nan, ops.cast(x[piece, place], p.lse.dtype))
            return ops.where(owned[..., 0], x, outside)

        lse = rows(lse.swapaxes(1, 2)[..., None], -math.inf)[..., 0].swapaxes(0, 1)
        return ops.cast(rows(out, 0), p.out_dtype), lse.reshape(-1).reshape(p.lse.shape)

    def _as_dense(self) -> Problem:
        p, count, index = self._problem, len(_Entries._fields), expr.clamp(expr.b, 0, self._count - 1)
        entry = _Entries(*(expr.node("load", "int", len(p.arrays) + n, index) for n in range(count)))
        q_len = expr.clamp(entry.q_len - entry.first, 0, self._piece)
        dense = dataclasses.replace(
            p,
            sequences=Sequences(expr.ZERO, q_len, expr.ZERO, entry.kv_len, entry.faulty > 0),
            arrays=(*p.arrays, *[ArrayInfo.contiguous((self._count,), "int32")] * count),
            array_names=(*p.array_names, *_Entries._fields),
        )
        if not self._packed:
            return dense
        whole = {expr.b: entry.b, expr.i: expr.i + entry.first, expr.q_start: entry.q_start, expr.q_len: entry.q_len}
        q = ArrayInfo.contiguous((self._count, self._piece, p.hq, p.d), p.dtype)
        return rewritten(dense, whole, layout="bshd", batch=(self._count,), b=self._count, sq=self._piece, q=q)
