"""Walks one call's visible blocks, for either pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attnhub.backends.portable.entries import Entries
from attnhub.backends.portable.ops import Block, Ops, Reader, Span, State
from attnhub.backends.portable.schedule import Schedule
from attnhub.backends.portable.tiling import Tiling
from attnhub.backends.portable.visibility import Visibility
from attnhub.plugin import Array, Problem, expr


class Blocks:
    """`schedule` replaces the one that would be made from the call's arrays."""

    def __init__(
        self, problem: Problem, ops: Ops, tiling: Tiling, arrays: Sequence[Array], schedule: Schedule | None
    ) -> None:
        self._problem, self._ops, self._tiling = problem, ops, tiling
        self.seen = Visibility(problem, ops, tiling, arrays)
        overhangs = ops.fixed_shapes and tiling.keys.padded > problem.sk
        self._all_full = problem.mask is None and problem.sequences.faulty is expr.FALSE and not overhangs
        sorts = problem.sk and not self._all_full and tiling.queries.tiles * tiling.keys.tiles > 1
        self._schedule = (schedule or Schedule(self.seen)) if sorts else None
        if problem.sk:
            self._rest = Entries(self.seen, [] if self.seen.rest is None else [self.seen.rest])
            self._dropout = Entries(self.seen, [] if problem.dropout is None else [problem.dropout.keep])

    def over_queries(self, step: Callable[[Block, State], State], state: State) -> State:
        def entries(batch: Span, state: State) -> State:
            return self._ops.loop(
                self._tiling.queries, lambda span, state: step(Block(batch, None, span), state), state
            )

        return self._ops.loop(self._tiling.batch, entries, state)

    def over_keys(
        self,
        rows: Block,
        k: Reader,
        v: Reader,
        step: Callable[[Block, Array, Array, Array | None, State], State],
        state: State,
    ) -> State:
        """Folds `step(columns, k, v, keep, state)` over the keys in the rows' sight. keep is None if they see all."""
        ops, problem, keys = self._ops, self._problem, self._tiling.keys
        if not problem.sk:
            return state

        def visit(span: Span, state: State, keep: Array | None = None) -> State:
            columns = rows._replace(tokens=span)
            k_tile, v_tile = (ops.cast(read(columns), problem.lse.dtype) for read in (k, v))
            if keep is not None and problem.sequences.faulty is not expr.FALSE:
                # Storage outside every sequence may hold NaN, which a weight of 0 would not hide.
                valid = ops.read(self.seen.keys.valid, columns)
                k_tile, v_tile = ops.where(valid, k_tile, 0), ops.where(valid, v_tile, 0)
            return step(columns, k_tile, v_tile, keep, state)

        def visit_masked(span: Span, state: State) -> State:
            keep = self._keep(rows, rows._replace(tokens=span))
            if self.seen.rest is None or ops.host is not None:
                return visit(span, state, keep)

            def visit_part(part: Span, state: State) -> State:
                return visit(Span(span.start + part.start, part.size), state, ops.read(keep, (None, None, None, part)))

            # Intervals cannot see into an array of pairs or a list of blocks, but the mask itself is now at hand.
            parts = keys._replace(size=span.size)
            shown = ops.amax(keep, 0, 1, 2).reshape(-1)[ops.arange(parts.padded).clip(0, span.size - 1)]
            return ops.loop(parts, visit_part, state, ops.amax(shown.reshape(parts.tiles, -1), 1).reshape(-1))

        if self._schedule is None:
            return ops.loop(keys, visit if self._all_full else visit_masked, state)
        full, partial = self._schedule.sort(rows)
        return ops.loop(keys, visit_masked, ops.loop(keys, visit, state, full), partial)

    def undropped(self, rows: Block, columns: Block) -> Array | None:
        """Booleans that broadcast to the block's weights, or None without dropout."""
        dropout = self._problem.dropout
        return None if dropout is None else self._dropout.at(rows, columns)[dropout.keep]

    def _keep(self, rows: Block, columns: Block) -> Array:
        """Booleans that broadcast to the block's scores. They say nothing of a query that is not valid."""
        seen, read = self.seen, self._ops.read
        place = read(seen.keys.place, columns).swapaxes(2, 3)
        keep = (place >= read(seen.start, rows)) & (place < read(seen.stop, rows))
        return keep if seen.rest is None else keep & self._rest.at(rows, columns)[seen.rest]
