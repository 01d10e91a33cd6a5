"""Tokens in storage: which sequence each belongs to, and the range of the other side's that it sees."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int32, Int64

from attnhub.backends.cute.arguments import Data, Work
from attnhub.backends.cute.graphs import Graphs
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, each, fold, least, most, repeat, select
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.plugin import Expr, expr

PADDING, VALID, FAULTY = range(3)
_WAYS = 8  # Each round of the search waits for memory once, so four rounds cover 4096 sequences.


class Rows(NamedTuple):
    """`stop` is never below `start`. `state` is PADDING, VALID or FAULTY."""

    b: Values
    start: Values
    stop: Values
    state: Values


def valid(side: str) -> Expr:
    index = expr.i if side == "q" else expr.j
    return (index >= 0) & (index < expr.var(f"{side}_len"))


def scope_of(data: Data, graphs: Graphs, side: str, slot: Value, token: Value) -> Scope:
    """For one token of either side."""
    return Scope(data, graphs, b=_search(data, graphs, side, token) if graphs.packed else slot, **{side: token})


def solve(at: Scope, graphs: Graphs) -> Rows:
    offset = getattr(graphs.sequences, f"{graphs.other}_start")
    faulty = graphs.sequences.faulty & (expr.TRUE if graphs.own_keys else graphs.sequences.owns)
    state = expr.where(faulty, FAULTY, expr.where(valid(graphs.own), VALID, PADDING))
    # The pages that a bad length takes in may hold NaN, which would reach the padding rows of the same tile.
    end = graphs.stop if graphs.page is None else expr.where(graphs.sequences.faulty, 0, graphs.stop)
    start, stop = at(graphs.start + offset), at(end + offset)
    return Rows(at(expr.b), each(Int32, start), each(lambda a, b: Int32(most(a, b)), start, stop), at(state))


def rows_of(work: Work, graphs: Graphs, slot: Value, tokens: Values) -> Rows:
    """For an array of owned tokens, which may lie past the end of storage."""
    if not graphs.packed:
        b, *rest = solve(Scope(work.data, graphs, b=slot, **{graphs.own: tokens}), graphs)
        return Rows(b, *(each(lambda x, _: x, field, tokens) for field in rest))
    stored = [hw.load(work.rows + Int64(least(token, work.own_tokens - 1)) * 16, Int32, 4) for token in tokens.ravel()]
    b, start, stop, state = (array(field, *tokens.shape) for field in zip(*stored, strict=True))
    inside = each(lambda token: token < work.own_tokens, tokens)
    return Rows(b, start, each(select, inside, stop, start), each(select, inside, state, PADDING))


def _search(data: Data, graphs: Graphs, side: str, token: Value) -> Value:
    """The last sequence that starts at or before the token, else the first."""
    start, last = getattr(graphs.sequences, f"{side}_start"), data.sequences - 1
    found, spacing = Var(Int32(0)), Var(data.sequences)
    with repeat() as again:
        b, step = found.get(), (spacing.get() + _WAYS - 1) >> _WAYS.bit_length() - 1
        ahead = array(least(b + n * step, last) for n in range(1, _WAYS))
        starts = Scope(data, graphs, b=ahead)(start)
        found.set(fold(most, each(lambda at, first: select(first <= token, at, b), ahead, starts)))
        spacing.set(step)
        again(step > 1)
    return found.get()
