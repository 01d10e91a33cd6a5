"""Sorts a query tile's key tiles into hidden, partial and full, without visiting every (i, j)."""

from __future__ import annotations

import dataclasses

from attnhub.backends.portable.ops import Axis, Block, Ops, Span
from attnhub.backends.portable.tiling import Tiling
from attnhub.backends.portable.visibility import Tokens, Visibility
from attnhub.plugin import Array, Expr, Problem, expr, tile_intervals

_IN_USE = expr.var("in_use") > 0  # the query tile holds a valid query
_SOME = _IN_USE & (expr.var("start_low") < expr.var("tile_stop")) & (expr.var("tile_start") < expr.var("stop_high"))
_EVERY = _IN_USE & (expr.var("start_high") <= expr.var("tile_start")) & (expr.var("tile_stop") <= expr.var("stop_low"))


class Schedule:
    """Holds each tile's extremes. None counts as full unless `seen` is `exact`: it hides all that the call does."""

    def __init__(self, seen: Visibility, *, exact: bool = True) -> None:
        self._seen = seen
        ops, (_, queries, keys) = seen.ops, seen.tiling
        tile_start = ops.arange(keys.tiles).reshape(1, 1, -1, 1) * keys.tile
        self._of_keys = {"tile_start": tile_start, "tile_stop": tile_start + keys.tile}
        self._of_queries = {"in_use": ops.where(_by_tile(ops, seen.queries.valid, queries, "high"), 1, 0)}
        self._of_queries |= self._extremes("start_{}", seen.start, seen.queries, queries)
        self._of_queries |= self._extremes("stop_{}", seen.stop, seen.queries, queries)
        some, every = _SOME, _EVERY if exact else expr.FALSE
        if seen.rest is not None:
            intervals = tile_intervals(seen.rest)
            for n, term in enumerate(seen.evaluate(intervals.query_terms, seen.queries.variables)):
                self._of_queries |= self._extremes(f"q_{{}}{n}", term, seen.queries, queries)
            for n, term in enumerate(seen.evaluate(intervals.key_terms, seen.keys.variables)):
                self._of_keys |= self._extremes(f"kv_{{}}{n}", term, seen.keys, keys)
            some, every = some & intervals.some, every & intervals.every
        self._tests = some, every

    def sort(self, rows: Block) -> tuple[Array, Array]:
        """Whether each key tile is full, and whether it is partial."""
        seen, ops = self._seen, self._seen.ops
        assert rows.tokens is not None
        tile = Block(rows.batch, None, Span(rows.tokens.start // seen.tiling.queries.tile, 1))
        variables = {name: ops.read(x, tile) for name, x in self._of_queries.items()}
        variables |= {name: ops.read(x, (rows.batch,)) for name, x in self._of_keys.items()}
        some, every = seen.evaluate(self._tests, variables)
        some, every = ops.amax(some, 0, 1).reshape(-1), ops.amin(every, 0, 1).reshape(-1)
        return some & every, some & ~every

    def _extremes(self, name: str, x: Array, tokens: Tokens, axis: Axis) -> dict[str, Array]:
        """Over each tile's valid tokens. The others stand in with a value that cannot win."""
        ops = self._seen.ops
        losers = {"low": ops.amax(x, 2), "high": ops.amin(x, 2)}
        return {name.format(end): _by_tile(ops, ops.where(tokens.valid, x, y), axis, end) for end, y in losers.items()}


def _by_tile(ops: Ops, x: Array, axis: Axis, end: str) -> Array:
    return (ops.amin if end == "low" else ops.amax)(x.reshape(*x.shape[:2], axis.tiles, axis.tile), 3)


def schedule_from_shapes(problem: Problem, host: Ops, tiling: Tiling) -> Schedule:
    """For where array contents cannot steer a loop: the schedule of a call that shows whatever they might."""
    unknown = {name for name, bound in problem.sequences._asdict().items() if _loads(bound)} | {"b"}
    # A window reads only i - j, which is the difference of the places if both sides have the same offsets.
    slides = problem.window is not None and problem.slots.cu_seqlens == problem.slots.cu_seqlens_k
    if problem.layout == "packed" and not slides:
        unknown |= {"i", "j"}
    mask = expr.TRUE if problem.mask is None else problem.mask
    whole = type(problem.sequences)(expr.ZERO, expr.lift(problem.sq), expr.ZERO, expr.lift(problem.sk), expr.FALSE)
    loose = dataclasses.replace(problem, layout="bshd", b=1, sequences=whole, mask=_loosen(mask, unknown))
    exact = loose.mask is mask and problem.sequences.faulty is expr.FALSE
    return Schedule(Visibility(loose, host, tiling._replace(batch=Axis(1, 1)), ()), exact=exact)


def _loosen(mask: Expr, unknown: set[str]) -> Expr:
    """A mask that keeps all that `mask` does, and reads neither arrays nor the unknown variables."""
    bounds: dict[Expr, tuple[Expr, Expr]] = {}  # surely, perhaps
    for part in expr.walk([mask], lambda part: part.op in ("and", "or", "not")):
        if part.op == "not":
            surely, perhaps = bounds[part.args[0]]
            bounds[part] = ~perhaps, ~surely
        elif part.op in ("and", "or"):
            join = Expr.__and__ if part.op == "and" else Expr.__or__
            (surely_a, perhaps_a), (surely_b, perhaps_b) = (bounds[arg] for arg in part.args)
            bounds[part] = join(surely_a, surely_b), join(perhaps_a, perhaps_b)
        else:
            bounds[part] = (expr.FALSE, expr.TRUE) if part.reads & unknown or _loads(part) else (part, part)
    return bounds[mask][1]


def _loads(value: Expr) -> bool:
    return any(part.op == "load" for part in expr.walk([value]))
