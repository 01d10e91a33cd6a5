"""Interval arithmetic over a mask: is a tile empty, partial or full, without visiting its every (i, j)?

The mask is cut into terms that read only the query's side, terms that read only the key's, and the operations that
join them. A backend takes each term's least and greatest value over a tile's valid tokens, which is linear work, and
the joins then bound the mask over any pair of tiles.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from attnhub.spec import expr
from attnhub.spec.expr import FALSE, TRUE, Expr
from attnhub.spec.ranges import Ranges

_Bounds: TypeAlias = tuple[Expr, Expr]  # the least and the greatest
_MONOTONIC = ("add", "sub", "mul", "floordiv", "minimum", "maximum", "narrow")  # in one argument
_PROBES = 4  # A tile of 128 spans four blocks of 32.


class Intervals(NamedTuple):
    """`some` is false only if the tiles hold no visible pair; `every` is true only if they hold no hidden one.

    Both read the variables `q_low{n}` and `q_high{n}`, the extremes of `query_terms[n]`, and likewise `kv_low{n}` and
    `kv_high{n}`. Terms are integers or floats, never NaN. Key terms read neither i nor h.
    """

    query_terms: tuple[Expr, ...]
    key_terms: tuple[Expr, ...]
    some: Expr
    every: Expr


@functools.lru_cache(maxsize=1024)
def tile_intervals(mask: Expr) -> Intervals:
    terms: dict[str, list[Expr]] = {"q": [], "kv": []}
    bounds: dict[Expr, _Bounds | None] = {}  # None where nothing is known
    for part in expr.walk([mask], _is_mixed):
        if not part.reads:
            bounds[part] = part, part
        elif _is_mixed(part):
            known = [bound for arg in part.args if (bound := bounds[arg]) is not None]
            joined = _unless_overflow(part, known) if len(known) == len(part.args) else None
            bounds[part] = joined or ((FALSE, TRUE) if part.kind == "bool" else None)
        else:
            side = "kv" if "j" in part.reads else "q"
            term = _term(part)
            low, high = (expr.node("var", term.kind, f"{side}_{end}{len(terms[side])}") for end in ("low", "high"))
            terms[side].append(term)
            bounds[part] = (low > 0, high > 0) if part.kind == "bool" else (low, high)
    every, some = bounds[mask] or (FALSE, TRUE)
    return Intervals(tuple(terms["q"]), tuple(terms["kv"]), some, every)


def _term(part: Expr) -> Expr:
    """NaN becomes infinity, and a comparison with a bound that is not finite decides nothing."""
    if part.kind == "float":
        return expr.where(expr.equal(part, part), part, float("inf"))
    return expr.where(part, 1, 0) if part.kind == "bool" else part


def tile_span(ranges: Ranges, index: Expr, length: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """Bounds on the ranges of the valid rows whose `index` lies between the variables `first` and `last`, inclusive.

    They are the least and greatest start, then the least and greatest stop. None if it takes a look at every row.
    """
    bounds = {index: (expr.var("first"), expr.minimum(expr.var("last"), length - 1))}
    attained = {index}  # Their bounds are values that some row has, which therefore fit.
    for part in expr.walk(ranges[:2]):
        if part.reads.isdisjoint("hij"):
            bounds[part] = part, part
        elif part is not index:
            known, moving = [bounds[arg] for arg in part.args], [arg for arg in part.args if index.value in arg.reads]
            if part.op in _MONOTONIC and len(moving) == 1 and moving[0] in attained:
                attained.add(part)
            joined = _join(part, *known) if part in attained else _unless_overflow(part, known)
            # A tile's rows would index more entries than a few probes cover.
            if joined is None or part.op == "load":
                return None
            bounds[part] = joined
    return *bounds[ranges.start], *bounds[ranges.stop]


def _is_mixed(part: Expr) -> bool:
    return "j" in part.reads and not part.reads.isdisjoint("ih")


def _unless_overflow(part: Expr, args: Sequence[_Bounds]) -> _Bounds | None:
    """Bounds can overflow where no value does. The same bounds in floats show it, and then nothing is known."""
    joined = _join(part, *args)
    if joined is None or part.kind != "int" or part.op not in ("add", "sub", "mul"):
        return joined
    most = 2**63 - 1 if part.wide else 2**31 - 1
    (a_low, a_high), (b_low, b_high) = ([expr.apply("to_float", end) for end in arg] for arg in args)
    size_a, size_b = expr.maximum(-a_low, a_high), expr.maximum(-b_low, b_high)
    fits = (size_a * size_b if part.op == "mul" else size_a + size_b) < most * 0.999
    return expr.where(fits, joined[0], -most), expr.where(fits, joined[1], most)


def _join(part: Expr, *args: _Bounds) -> _Bounds | None:
    op, lows, highs = part.op, [low for low, _ in args], [high for _, high in args]
    integers = all(arg.kind != "float" for arg in part.args)
    if op in ("and", "or"):
        logic = operator.and_ if op == "and" else operator.or_
        return logic(*lows), logic(*highs)
    if op in ("add", "to_float", "floor", "sqrt") or (op in ("minimum", "maximum", "narrow", "wide") and integers):
        return expr.node(op, part.kind, None, *lows), expr.node(op, part.kind, None, *highs)
    if op in ("lt", "eq"):
        (low_a, high_a), (low_b, high_b) = args
        every, some = high_a < low_b, low_a < high_b
        if op == "eq":
            every, some = expr.equal(low_a, high_b) & expr.equal(high_a, low_b), (low_a <= high_b) & (low_b <= high_a)
        finite = _all(abs(end) < float("inf") for end in (*lows, *highs) if end.kind == "float" and end.reads)
        return every & finite, some | ~finite
    match op, args:
        case "not", [(low, high)]:
            return ~high, ~low
        case "sub", [(low_a, high_a), (low_b, high_b)]:
            return low_a - high_b, high_a - low_b
        case "abs", [(low, high)]:
            return expr.maximum(expr.maximum(low, -high), 0 if integers else 0.0), expr.maximum(-low, high)
        case "mul" | "floordiv", [(low, high), (factor, same)] if (
            integers and factor is same and expr.is_positive(factor)
        ):
            return expr.node(op, "int", None, low, factor), expr.node(op, "int", None, high, factor)
        case "mul", [a, b]:
            products = [x * y for x in a for y in b]
            low, high = functools.reduce(expr.minimum, products), functools.reduce(expr.maximum, products)
            if a is b:  # a square
                low = expr.where(low < (zero := 0 if integers else 0.0), zero, low)
            return low, high
        case "div", [(low, high), (divisor, same)] if divisor is same:
            return expr.minimum(low / divisor, high / divisor), expr.maximum(low / divisor, high / divisor)
        case "mod", [(low, high), (divisor, same)] if divisor is same:
            within = expr.equal(low // divisor, high // divisor)
            return expr.where(within, low % divisor, 0), expr.where(within, high % divisor, divisor - 1)
        case "where", [(every, some), (low_a, high_a), (low_b, high_b)] if integers and part.kind == "int":
            return (
                expr.where(some, expr.where(every, low_a, expr.minimum(low_a, low_b)), low_b),
                expr.where(some, expr.where(every, high_a, expr.maximum(high_a, high_b)), high_b),
            )
        case "load", _ if part.kind == "bool":
            return _probe(part, args)
    return None


def _probe(load: Expr, indices: Sequence[_Bounds]) -> _Bounds:
    """Whether all, and any, of an array's booleans in a box of indices are true, where a few reads cover the box.

    That is worth trying on up to two axes that count blocks of tokens. On any other, it takes a single index.
    """
    coarse = [n for n, index in enumerate(load.args) if _counts_blocks(index)][-2:]
    covered, choices = TRUE, []
    for n, (index, (low, high)) in enumerate(zip(load.args, indices, strict=True)):
        probes = _PROBES if n in coarse else 1
        covered &= TRUE if low is high else high - low < probes
        # An empty tile's extremes are anything at all, so each probe is clamped as the index itself is.
        last = index.args[0].args[0].args[1] if index.op == "narrow" else index
        choices.append(
            [low if low is high else expr.clamp(expr.minimum(low + k, high), 0, last) for k in range(probes)]
        )
    values = [expr.node("load", load.kind, load.value, *at) for at in itertools.product(*choices)]
    return covered & _all(values), ~covered | functools.reduce(operator.or_, values)


def _counts_blocks(index: Expr) -> bool:
    return any(part.op in ("floordiv", "load") and not part.reads.isdisjoint("ij") for part in expr.walk([index]))


def _all(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, TRUE)
