"""Interval arithmetic over a mask: is a tile empty, partial or full, without visiting its every (i, j)?

The mask is cut into terms that read only the query's side, terms that read only the key's, and the operations that
join them. A backend takes each term's least and greatest value over a tile's valid tokens, which is linear work, and
the joins then bound the mask over any pair of tiles.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnhub.spec import expr
from attnhub.spec.expr import FALSE, TRUE, Expr
from attnhub.spec.ranges import Ranges


class Intervals(NamedTuple):
    """`some` is false only if the tiles hold no visible pair; `every` is true only if they hold no hidden one.

    Both read the variables `q_low{n}` and `q_high{n}`, the extremes of the integer `query_terms[n]`, and likewise
    `kv_low{n}` and `kv_high{n}`. Key terms read neither i nor h.
    """

    query_terms: tuple[Expr, ...]
    key_terms: tuple[Expr, ...]
    some: Expr
    every: Expr


@functools.lru_cache(maxsize=1024)
def tile_intervals(mask: Expr) -> Intervals:
    terms: dict[str, list[Expr]] = {"q": [], "kv": []}
    bounds: dict[Expr, tuple[Expr, Expr] | None] = {}  # least and greatest; None where nothing is known
    for part in expr.walk([mask], _is_mixed):
        if not part.reads:
            bounds[part] = part, part
        elif part.kind == "float":
            bounds[part] = None
        elif _is_mixed(part):
            known = [bound for arg in part.args if (bound := bounds[arg]) is not None]
            joined = _join(part.op, *known) if len(known) == len(part.args) else None
            bounds[part] = joined or ((FALSE, TRUE) if part.kind == "bool" else None)
        else:
            side = "kv" if "j" in part.reads else "q"
            low, high = (expr.var(f"{side}_{end}{len(terms[side])}") for end in ("low", "high"))
            terms[side].append(expr.where(part, 1, 0) if part.kind == "bool" else part)
            bounds[part] = (low > 0, high > 0) if part.kind == "bool" else (low, high)
    every, some = bounds[mask] or (FALSE, TRUE)
    return Intervals(tuple(terms["q"]), tuple(terms["kv"]), some, every)


def tile_span(ranges: Ranges, index: Expr, length: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """Bounds on the ranges of the valid rows whose `index` lies between the variables `first` and `last`, inclusive.

    They are the least and greatest start, then the least and greatest stop. None if it takes a look at every row.
    """
    bounds = {index: (expr.var("first"), expr.minimum(expr.var("last"), length - 1))}
    for part in expr.walk(ranges[:2]):
        if part.reads.isdisjoint("hij"):
            bounds[part] = part, part
        elif part is not index:
            joined = _join(part.op, *(bounds[arg] for arg in part.args))
            if joined is None:
                return None
            bounds[part] = joined
    return *bounds[ranges.start], *bounds[ranges.stop]


def _is_mixed(part: Expr) -> bool:
    return "j" in part.reads and not part.reads.isdisjoint("ih")


def _join(op: str, *args: tuple[Expr, Expr]) -> tuple[Expr, Expr] | None:
    match op, args:
        case "not", [(low, high)]:
            return ~high, ~low
        case "and", [(low_a, high_a), (low_b, high_b)]:
            return low_a & low_b, high_a & high_b
        case "or", [(low_a, high_a), (low_b, high_b)]:
            return low_a | low_b, high_a | high_b
        case "lt", [(low_a, high_a), (low_b, high_b)]:
            return high_a < low_b, low_a < high_b
        case "eq", [(low_a, high_a), (low_b, high_b)]:
            return expr.equal(low_a, high_b) & expr.equal(high_a, low_b), (low_a <= high_b) & (low_b <= high_a)
        case "add" | "minimum" | "maximum" | "narrow", _:
            return expr.node(op, "int", None, *(low for low, _ in args)), expr.node(
                op, "int", None, *(high for _, high in args)
            )
        case "sub", [(low_a, high_a), (low_b, high_b)]:
            return low_a - high_b, high_a - low_b
        case "mul" | "floordiv", [(low, high), (factor, same)] if factor is same and expr.is_positive(factor):
            return expr.node(op, "int", None, low, factor), expr.node(op, "int", None, high, factor)
        case "where", [(every, some), (low_a, high_a), (low_b, high_b)] if low_a.kind == "int":
            return (
                expr.where(some, expr.where(every, low_a, expr.minimum(low_a, low_b)), low_b),
                expr.where(some, expr.where(every, high_a, expr.maximum(high_a, high_b)), high_b),
            )
    return None
