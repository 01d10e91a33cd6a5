"""Questions about a problem's expressions, and changes to them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from attnhub.plugin import (
    Expr,
    Problem,
    Scaling,
    expr,
    key_ranges,
)


def remainder_tests(mask: Expr | None) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each of the mask's conditions that is i % n == j % m, as in a dilated one, and then those two remainders."""
    for part in expr.conjuncts(expr.TRUE if mask is None else mask):
        sides = {arg.args[0]: arg for arg in part.args if part.op == "eq" and arg.op == "mod"}
        if sides.keys() == {expr.i, expr.j}:
            yield part, sides[expr.i], sides[expr.j]


@functools.lru_cache(maxsize=256)
def reads_each_entry(graph: Expr | None) -> bool:
    loads = (part for part in expr.walk([] if graph is None else [graph]) if part.op == "load")
    return any({"i", "j"} <= load.reads and not any(x.op == "floordiv" for x in expr.walk([load])) for load in loads)


def row_order_cost(p: Problem) -> float:
    """Roughly, how many times `keys_per_query` a kernel visits that sorts tiles in row order, by intervals alone."""
    rest = key_ranges(p.mask).rest
    periodic = rest is not None and any(part.op == "mod" and part.reads for part in expr.walk([rest]))
    return 6 if p.most_keys is not None or periodic or reads_each_entry(rest) else 1


def rewritten(p: Problem, changes: Mapping[Expr, Expr], **fields: Any) -> Problem:
    """With these nodes replaced in the mask, the score, dropout and the scales, and with other fields."""

    def new(graph: Expr) -> Expr:
        return expr.rewrite([graph], lambda part, _: changes.get(part))[0]

    changed: dict[str, Any] = {
        "mask": None if p.mask is None else new(p.mask),
        "score": None if p.score is None else new(p.score),
        "dropout": p.dropout and p.dropout._replace(keep=new(p.dropout.keep)),
        "scales": p.scales and Scaling(*map(new, p.scales)),
    }
    return dataclasses.replace(p, **changed | fields)
