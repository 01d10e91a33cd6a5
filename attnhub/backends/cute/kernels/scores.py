"""From a tile of products, `[own rows, other rows]`, to its scores: the softcap, the score function and the mask."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cutlass import Float32

from attnhub.backends.common import Factors
from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, each, either, least, most, select
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.planner import PARTIAL, REST, Step
from attnhub.backends.cute.kernels.roles import Owned
from attnhub.backends.cute.static import Static
from attnhub.plugin import expr


class Scores(NamedTuple):
    s: Values  # -inf where hidden
    slope: Values | None  # of the score by the product, but for the factor `scale`
    drop: Callable[[Values], Values]  # zeroes the entries that dropout does


def rows_scope(own: Owned, work: Work, c: Static) -> Scope:
    """With all that the score and dropout need of the owned rows alone, so that it is not traced at every step."""
    graphs = c.graphs
    at = Scope(
        work.data, graphs, b=own.rows.b, **{graphs.own: own.tokens}, **{} if graphs.own_keys else {"h": own.heads}
    )
    for root in (graphs.score, graphs.kept):
        at.prepare(root, "sih" if graphs.own_keys else "sj")
    return at


def scores_of(products: Values, at: Scope, own: Owned, step: Step, factors: Factors, c: Static) -> Scores:
    graphs, s, slope = c.graphs, products, None
    at = at.given(**_columns(step, c))
    if c.shape != "plain":
        s = each(operator.mul, s, factors.inner)
    if c.shape == "softcap":
        s = each(lambda x: hw.approximate("tanh", x), s)
        slope = None if c.forward else each(lambda x: hw.fma(-x, x, 1.0), s)
    if graphs.score is not None:
        scored = at.given(s=each(operator.mul, s, factors.unit))
        s = np.broadcast_to(each(lambda x, _: x, scored(graphs.score), s[:, :1]), s.shape)
        if graphs.slope is not expr.ONE and not c.forward:
            slope = scored(graphs.slope) if slope is None else each(operator.mul, slope, scored(graphs.slope))
    s = either(step.has(PARTIAL), lambda: _within_ranges(s, own, step, c), s)
    if (rest := graphs.rest) is not None:
        s = either(step.has(REST), lambda: each(select, at.given()(rest), s, Float32(-math.inf)), s)
    if graphs.slope is not expr.ONE and not c.forward:
        slope = each(lambda x, y: select(x == -math.inf, 0.0, y), s, slope)
    kept = graphs.kept
    return Scores(s, slope, lambda x: x if kept is None else each(select, at(kept), x, Float32(0.0)))


def _columns(step: Step, c: Static) -> dict[str, Callable[[], Values]]:
    """A column is a sum of a thread's part and a register's, whose bits differ. So its token and head are too."""
    fold, pair = c.walked[0].fold, 2 * (hw.lane() & 3)
    fixed = [eight + n for eight in range(0, c.config.step, 8) for n in range(2)]

    def spread(first: Value, part: Callable[[Value], Value]) -> Values:
        own = first + part(pair)
        return array(map(functools.cache(lambda offset: own + offset), map(part, fixed)), 1, -1)

    tokens = {c.graphs.other: lambda: spread(step.token, lambda column: column >> fold.bit_length() - 1)}
    return tokens | ({"h": lambda: spread(step.head, lambda column: column & fold - 1)} if c.graphs.own_keys else {})


def _within_ranges(s: Values, own: Owned, step: Step, c: Static) -> Values:
    """Each row's range becomes a bit for each of the thread's columns."""
    tile = c.walked[0]

    def columns_before(token: Value) -> Value:
        column = most(least(most(token - step.token, 0), tile.tokens) * tile.fold - 2 * (hw.lane() & 3), 0)
        return 2 * (column >> 3) + least(column & 7, 2)

    kept, starts, stops = [], *(each(columns_before, x).ravel() for x in (own.rows.start, own.rows.stop))
    for row, start, stop in zip(s, starts, stops, strict=True):
        for first in range(0, len(row), 32):
            low, high = (most(x - first, 0) if first else x for x in (start, stop))
            kept += hw.hide_unless(hw.bits(low, high - low), row[first : first + 32])
    return array(kept, 2, -1)
