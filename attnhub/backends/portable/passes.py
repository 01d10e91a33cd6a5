"""The two passes: an online softmax over blocks of keys, and its gradients from out and lse."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnhub.backends.portable.blocks import Blocks
from attnhub.backends.portable.ops import Axis, Block, Ops, Reader
from attnhub.backends.portable.schedule import schedule_from_shapes
from attnhub.backends.portable.scoring import Scoring
from attnhub.backends.portable.tiling import choose_tiling
from attnhub.plugin import FP8, FP8_LARGEST, Array, Gradients, Problem


class Softmax(NamedTuple):
    """Each row's greatest score so far, and its sums of weights and of weighted values, relative to that."""

    row_max: Array
    row_sum: Array
    weighted: Array


class Passes:
    """Inside, every array is a [b, h, s, d] view, and all arithmetic is in lse's dtype."""

    def __init__(self, problem: Problem, ops: Ops) -> None:
        self._problem, self._ops, self._wide = problem, ops, problem.lse.dtype
        self._tiling = choose_tiling(problem, ops.fixed_shapes)
        self._kept = 1.0 if problem.dropout is None else 1 - problem.dropout.rate
        host = None if problem.empty else ops.host
        self._schedule = None if host is None else schedule_from_shapes(problem, host, self._tiling)

    def forward(self, q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array]:
        return self.forward_from(q, self._reader(k), self._reader(v), arrays)

    def forward_from(self, q: Array, k: Reader, v: Reader, arrays: Sequence[Array]) -> tuple[Array, Array]:
        problem, ops, queries = self._problem, self._ops, self._tiling.queries
        out = ops.full(problem.out.shape, 0, problem.out_dtype)
        lse = ops.full(problem.lse.shape, -math.inf, self._wide)
        if 0 in (problem.b, problem.sq):
            return out, lse
        blocks, sinks = Blocks(problem, ops, self._tiling, arrays, self._schedule), self._sinks(arrays)
        scoring = self._scoring(blocks, backward=False)
        q, scales = self._enter(q, queries), blocks.seen.evaluate(problem.scales or (), blocks.seen.queries.variables)

        def query_tile(rows: Block, results: tuple[Array, Array]) -> tuple[Array, Array]:
            q_tile = self._fold(ops.cast(ops.read(q, rows), self._wide))
            ones = ops.full((*q_tile.shape[:3], 1), 1, self._wide)
            factor = self._fold(self._unfold(ones) * ops.read(scales[0], rows)) if scales else None

            def absorb(columns: Block, k_tile: Array, v_tile: Array, keep: Array | None, state: Softmax) -> Softmax:
                s = self._scores(q_tile, k_tile, factor)
                if scoring is not None:
                    s = self._fold(scoring.apply(rows, columns, self._unfold(s))[0])
                s = self._select(keep, s, -math.inf)
                row_max = ops.maximum(state.row_max, ops.amax(s, 3))
                shift = ops.where(row_max == -math.inf, 0, row_max)  # no key seen yet: -inf minus -inf is NaN
                s -= shift
                p, rescale = ops.exp(s), ops.exp(state.row_max - shift)
                weighted = ops.matmul(self._select(blocks.undropped(rows, columns), p, 0), v_tile)
                weighted += state.weighted * rescale
                return Softmax(row_max, state.row_sum * rescale + ops.sum(p, 3), weighted)

            # A sink is a key whose value is 0. Without one the score is -inf, and the first rescale clears its 1.
            sunk = ones * -math.inf if sinks is None else self._fold(self._unfold(ones) * sinks)
            state = Softmax(sunk, ones, ops.full((*q_tile.shape[:3], problem.d_v), 0, self._wide))
            row_max, row_sum, weighted = map(self._unfold, blocks.over_keys(rows, k, v, absorb, state))
            valid, faulty = ops.read(blocks.seen.queries.valid, rows), ops.read(blocks.seen.queries.faulty, rows)
            live = valid & (row_max != -math.inf)
            row_sum = ops.where(faulty, math.nan, ops.where(live, row_sum, 1))
            weighted = weighted * ops.read(scales[1], rows) if scales else weighted
            out_tile = ops.where(live, weighted, 0) / (row_sum * self._kept)
            out_tile = out_tile.clip(-FP8_LARGEST, FP8_LARGEST) if problem.out_dtype == FP8 else out_tile
            lse_tile = ops.where(live, row_max, -math.inf) + ops.apply("log", row_sum)
            return ops.write(results[0], rows, out_tile), ops.write(results[1], rows, lse_tile)

        out, lse = blocks.over_queries(query_tile, (self._enter(out, queries), self._enter_rows(lse)))
        return self._leave(out, queries), self._crop(lse, queries).reshape(problem.lse.shape)

    def backward(
        self,
        q: Array,
        k: Array,
        v: Array,
        arrays: Sequence[Array],
        out: Array,
        lse: Array,
        dout: Array,
        dlse: Array | None,
    ) -> Gradients:
        problem, ops, (_, queries, keys) = self._problem, self._ops, self._tiling
        sinks = self._sinks(arrays)
        zeros = Gradients(
            self._enter(ops.full(q.shape, 0, problem.dtype), queries),
            self._enter(ops.full(k.shape, 0, self._wide), keys),
            self._enter(ops.full(v.shape, 0, self._wide), keys),
            None if sinks is None else ops.full(sinks.shape, 0, self._wide),
            tuple(ops.full(arrays[slot].shape, 0, self._wide) for slot in problem.differentiated),
        )
        if 0 in (problem.b, problem.sq):
            return self._finish(zeros)
        blocks = Blocks(problem, ops, self._tiling, arrays, self._schedule)
        scoring = self._scoring(blocks, backward=True)
        q, out, dout = (self._enter(x, queries) for x in (q, out, dout))
        k, v, lse = self._reader(k), self._reader(v), self._enter_rows(lse)
        dlse = None if dlse is None else self._enter_rows(dlse)

        def query_tile(rows: Block, total: Gradients) -> Gradients:
            lse_tile = ops.read(lse, rows)
            live = ops.read(blocks.seen.queries.valid, rows) & (lse_tile != -math.inf)

            def load(x: Array) -> Array:
                return ops.where(live, ops.cast(ops.read(x, rows), self._wide), 0)

            dout_tile = load(dout)
            delta = ops.sum(dout_tile * load(out), 3)
            delta = delta if dlse is None else delta - load(dlse)
            lse_tile = ops.where(live, lse_tile, math.inf)  # gives the other rows weights of 0
            if sinks is not None:
                total = total._replace(dsinks=total.dsinks - ops.sum(ops.exp(sinks - lse_tile) * delta, 0, 2))
            dout_tile = dout_tile if problem.dropout is None else dout_tile / self._kept
            q_tile, dout_tile, lse_tile, delta = map(self._fold, (load(q), dout_tile, lse_tile, delta))

            def absorb(columns: Block, k_tile: Array, v_tile: Array, keep: Array | None, sums: Gradients) -> Gradients:
                s, undropped = self._scores(q_tile, k_tile), blocks.undropped(rows, columns)
                cap_slope = None if problem.softcap is None else 1 - (s / problem.softcap) ** 2
                if scoring is None:
                    s -= lse_tile
                else:
                    s, values = scoring.apply(rows, columns, self._unfold(s))
                    keep = (s != -math.inf) & (live if keep is None else live & keep)
                    s = self._fold(s) - lse_tile
                p = ops.exp(self._select(keep, s, -math.inf))
                ds = self._select(undropped, ops.matmul(dout_tile, v_tile.swapaxes(2, 3)), 0)
                ds -= delta
                ds *= p
                darrays = sums.darrays
                if scoring is not None:
                    ds, darrays = scoring.pull_back(rows, columns, values, keep, self._unfold(ds), darrays)
                    ds = self._fold(ds)
                if cap_slope is not None:
                    ds *= cap_slope
                dk = ops.add(sums.dk, columns, ops.matmul(ds.swapaxes(2, 3), q_tile) * problem.scale)
                dv = ops.add(sums.dv, columns, ops.matmul(self._select(undropped, p, 0).swapaxes(2, 3), dout_tile))
                return Gradients(sums.dq + ops.matmul(ds, k_tile), dk, dv, sums.dsinks, darrays)

            sums = blocks.over_keys(rows, k, v, absorb, total._replace(dq=ops.full(q_tile.shape, 0, self._wide)))
            return sums._replace(dq=ops.write(total.dq, rows, self._unfold(sums.dq) * problem.scale))

        return self._finish(blocks.over_queries(query_tile, zeros))

    def _finish(self, total: Gradients) -> Gradients:
        problem, ops, (_, queries, keys) = self._problem, self._ops, self._tiling
        dk, dv = (ops.cast(self._leave(x, keys), problem.dtype) for x in (total.dk, total.dv))
        slot, dsinks = problem.slots.sinks, total.dsinks
        if slot is not None and dsinks is not None:
            dsinks = ops.cast(dsinks.reshape(-1), problem.arrays[slot].dtype)
        dtypes = (problem.arrays[slot].dtype for slot in problem.differentiated)
        return Gradients(self._leave(total.dq, queries), dk, dv, dsinks, tuple(map(ops.cast, total.darrays, dtypes)))

    def _scoring(self, blocks: Blocks, *, backward: bool) -> Scoring | None:
        score = self._problem.score
        return None if score is None or self._problem.empty else Scoring(blocks.seen, score, backward=backward)

    def _scores(self, q: Array, k: Array, factor: Array | None = None) -> Array:
        # Scaling comes after the product, since 16-bit values are exact in tf32 and scaled ones are not.
        scale, softcap = self._problem.scale, self._problem.softcap
        s = self._ops.matmul(q, k.swapaxes(2, 3))
        if factor is not None:
            s *= factor
        s *= scale if softcap is None else scale / softcap
        if softcap is not None:
            s = self._ops.tanh(s)
            s *= softcap
        return s

    def _select(self, keep: Array | None, x: Array, otherwise: float) -> Array:
        return x if keep is None else self._fold(self._ops.where(keep, self._unfold(x), otherwise))

    def _sinks(self, arrays: Sequence[Array]) -> Array | None:
        slot = self._problem.slots.sinks
        return None if slot is None else self._ops.cast(arrays[slot], self._wide).reshape(1, -1, 1, 1)

    def _fold(self, x: Array) -> Array:
        """Stacks the rows of the query heads that share a key head, so that k and v are never repeated."""
        return x.reshape(x.shape[0], self._problem.hk, -1, x.shape[3])

    def _unfold(self, x: Array) -> Array:
        return x.reshape(x.shape[0], self._problem.hq, -1, x.shape[3])

    def _enter(self, x: Array, tokens: Axis) -> Array:
        layout = self._problem.layout
        x = x[None] if layout == "packed" else x
        return self._ops.pad(x if layout == "bhsd" else x.swapaxes(1, 2), self._tiling.batch, tokens)

    def _reader(self, x: Array) -> Reader:
        return functools.partial(self._ops.read, self._enter(x, self._tiling.keys))

    def _enter_rows(self, x: Array) -> Array:
        """For arrays shaped like lse."""
        batch, queries, _ = self._tiling
        return self._ops.pad(x.reshape(batch.size, self._problem.hq, queries.size, 1), batch, queries)

    def _crop(self, x: Array, tokens: Axis) -> Array:
        return x[: self._tiling.batch.size, :, : tokens.size]

    def _leave(self, x: Array, tokens: Axis) -> Array:
        layout, x = self._problem.layout, self._crop(x, tokens)
        x = x if layout == "bhsd" else x.swapaxes(1, 2)
        return x[0] if layout == "packed" else x
