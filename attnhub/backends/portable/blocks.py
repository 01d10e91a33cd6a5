"""Walks one call's visible blocks, for either pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from attnhub.backends.portable.ops import Block, Ops, Span, State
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
        self._schedule = schedule or (Schedule(self.seen) if problem.sk else None)

    def over_queries(self, step: Callable[[Block, State], State], state: State) -> State:
        def entries(batch: Span, state: State) -> State:
            return self._ops.loop(self._tiling.queries, lambda span, state: step(Block(batch, span), state), state)

        return self._ops.loop(self._tiling.batch, entries, state)

    def over_keys(
        self,
        rows: Block,
        k: Array,
        v: Array,
        step: Callable[[Block, Array, Array, Array | None, State], State],
        state: State,
    ) -> State:
        """Folds `step(columns, k, v, keep, state)` over the keys in the rows' sight. keep is None if they see all."""
        ops, problem = self._ops, self._problem
        if self._schedule is None:
            return state

        def visit(span: Span, state: State, *, masked: bool) -> State:
            columns = Block(rows.batch, span)
            k_tile, v_tile = (ops.cast(ops.read(x, columns), problem.lse.dtype) for x in (k, v))
            if masked and problem.sequences.faulty is not expr.FALSE:
                # Storage outside every sequence may hold NaN, which a weight of 0 would not hide.
                valid = ops.read(self.seen.keys.valid, columns)
                k_tile, v_tile = ops.where(valid, k_tile, 0), ops.where(valid, v_tile, 0)
            return step(columns, k_tile, v_tile, self.seen.keep(rows, columns) if masked else None, state)

        for tiles, masked in zip(self._schedule.sort(rows), (False, True), strict=True):
            state = ops.loop(self._tiling.keys, functools.partial(visit, masked=masked), state, tiles)
        return state
