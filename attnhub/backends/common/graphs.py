"""Questions about a problem's expressions, and changes to them."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from attnhub.plugin import (
    Expr,
    Problem,
    Scaling,
    expr,
    key_ranges,
)


class Dilation(NamedTuple):
    test: Expr  # the mask's condition i % n == j % n
    remainders: tuple[Expr, Expr]
    n: int


def dilations(p: Problem) -> Iterator[Dilation]:
    """Those that leave each remainder enough tokens for a tile."""
    for part in expr.conjuncts(expr.TRUE if p.mask is None else p.mask):
        sides = {arg.args[0]: arg for arg in part.args if part.op == "eq" and arg.op == "mod"}
        if sides.keys() == {expr.i, expr.j}:
            n, m = (_known(side.args[1], p) for side in sides.values())
            if 1 < n == m <= p.sq // 32:
                yield Dilation(part, (sides[expr.i], sides[expr.j]), n)


def _known(divisor: Expr, p: Problem) -> int:
    """0 unless it is a positive number."""
    given = divisor.args[0] if divisor.op == "maximum" and divisor.args[1] is expr.lift(1) else divisor
    return int(given.value if given.op == "const" else p.numbers[given.value] if given.op == "number" else 0)


@functools.lru_cache(maxsize=256)
def reads_each_entry(graph: Expr | None) -> bool:
    loads = (part for part in expr.walk([] if graph is None else [graph]) if part.op == "load")
    return any({"i", "j"} <= load.reads and not any(x.op == "floordiv" for x in expr.walk([load])) for load in loads)


def row_order_cost(p: Problem) -> float:
    """Roughly, how many times `keys_per_query` a kernel visits that sorts tiles in row order, by intervals alone."""
    rest = key_ranges(p.mask).rest
    periodic = rest is not None and any(part.op == "mod" and part.reads for part in expr.walk([rest]))
    return 6 * spread_of(p) if p.most_keys is not None or periodic or reads_each_entry(rest) else 1


def has_lists(p: Problem) -> bool:
    """Each query lists its own blocks of keys, so that the queries of a tile see most of their range between them."""
    if p.most_keys is None or p.grid is not None or p.mask is None:
        return False
    return any(part.op == "load" and "i" in part.reads for part in expr.ordered((p.mask,)))


def spread_of(p: Problem) -> float:
    """How many times `keys_per_query` those queries then see."""
    return max(p.keys_in_range, 1) / max(p.keys_per_query, 1) if has_lists(p) else 1


def without(mask: Expr, conditions: Container[Expr]) -> Expr:
    return functools.reduce(operator.and_, (x for x in expr.conjuncts(mask) if x not in conditions), expr.TRUE)


def parts_of(p: Problem, b: Expr) -> tuple[dict[Expr, Expr], Expr]:
    """For slots that are parts of the sequence `b`: what b and the lengths become, and whether it is faulty."""
    _, q_len, _, kv_len, faulty, _ = expr.rewrite(p.sequences, lambda part, _: b if part is expr.b else None)
    return {expr.b: b, expr.q_len: q_len, expr.kv_len: kv_len}, faulty


def rewritten(p: Problem, changes: Mapping[Expr, Expr], **fields: Any) -> Problem:
    """With these nodes replaced in the mask, the score, dropout and the scales, and with other fields."""

    def new(graph: Expr) -> Expr:
        return expr.rewrite([graph], lambda part, _: changes.get(part))[0]

    return dataclasses.replace(
        p,
        mask=None if p.mask is None else new(p.mask),
        score=None if p.score is None else new(p.score),
        dropout=p.dropout and p.dropout._replace(keep=new(p.dropout.keep)),
        scales=p.scales and Scaling(*map(new, p.scales)),
        **fields,
    )
