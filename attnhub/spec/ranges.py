"""Solves a mask for the keys that a query sees, or the queries that see a key.

Causal, windows, prefixes, chunks, compression and lengths all come to one half-open range per row, in closed form.
Whatever does not is handed back as `rest`.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnhub.spec import expr
from attnhub.spec.expr import TRUE, Expr

_FAR = 2**30  # beyond every token


class Ranges(NamedTuple):
    """The mask, padding included, is `start <= x < stop` and `rest`.

    `start` and `stop` do not read x and lie within the sequence. The range is empty where stop <= start, as it is for
    every padding row. `rest` is None where the range says it all.
    """

    start: Expr
    stop: Expr
    rest: Expr | None


@functools.lru_cache(maxsize=1024)
def key_ranges(mask: Expr | None) -> Ranges:
    """The range of j for each (b, i), which holds for every head."""
    return _solve(mask, expr.j, frozenset("jh"), expr.kv_len, (expr.i >= 0) & (expr.i < expr.q_len))


@functools.lru_cache(maxsize=1024)
def query_ranges(mask: Expr | None) -> Ranges:
    """The range of i for each (b, j), which holds for every head."""
    return _solve(mask, expr.i, frozenset("ih"), expr.q_len, (expr.j >= 0) & (expr.j < expr.kv_len))


class _Span(NamedTuple):
    """start <= x < stop, and `when`, which does not read x. None is unbounded."""

    start: Expr | None = None
    stop: Expr | None = None
    when: Expr = TRUE


def _solve(mask: Expr | None, x: Expr, unknown: frozenset[str], length: Expr, valid: Expr) -> Ranges:
    whole, rest = _Span(when=valid), TRUE
    parts = expr.conjuncts(TRUE if mask is None else mask)
    spans = _spans(parts, x, unknown)
    for part in parts:
        span = spans[part][0]
        if span is None:
            rest &= part
        else:
            whole = _intersect(whole, span)
    start = expr.ZERO if whole.start is None else expr.clamp(whole.start, 0, length)
    stop = length if whole.stop is None else expr.clamp(whole.stop, 0, length)
    return Ranges(start, expr.where(whole.when, stop, 0), None if rest is TRUE else rest)


def _spans(roots: list[Expr], x: Expr, unknown: frozenset[str]) -> dict[Expr, tuple[_Span | None, _Span | None]]:
    """For each condition, the span on which it is true and that on which it is false, where they are spans."""
    spans: dict[Expr, tuple[_Span | None, _Span | None]] = {}
    for part in expr.walk(roots, lambda part: part.op in ("and", "or", "not")):
        if not part.reads & unknown:
            spans[part] = _Span(when=part), _Span(when=~part)
        elif part.op == "not":
            true, false = spans[part.args[0]]
            spans[part] = false, true
        elif part.op in ("and", "or"):
            (true_a, false_a), (true_b, false_b) = (spans[arg] for arg in part.args)
            join_true, join_false = (_intersect, _unite) if part.op == "and" else (_unite, _intersect)
            spans[part] = (
                true_a and true_b and join_true(true_a, true_b),
                false_a and false_b and join_false(false_a, false_b),
            )
        elif part.op in ("lt", "eq") and part.args[0].kind == part.args[1].kind == "int":
            spans[part] = _compare(part, x, unknown)
        else:
            spans[part] = None, None
    return spans


def _compare(comparison: Expr, x: Expr, unknown: frozenset[str]) -> tuple[_Span | None, _Span | None]:
    left, right = comparison.args
    moving, bound = (right, left) if right.reads & unknown else (left, right)
    if moving.wide and not bound.wide:  # The bound must saturate at 64 bits too, so it gains a 0 that has them.
        source = next(part for part in expr.walk([moving]) if part.wide)
        bound += source - source
    below, at_most = _below(moving, bound, x, unknown), _below(moving, _add(bound, expr.lift(1)), x, unknown)
    if below is None or at_most is None or bound.reads & unknown:
        return None, None
    if comparison.op == "eq":
        return _intersect(at_most, _flip(below)), None
    true = below if moving is left else _flip(at_most)
    return true, _flip(true)


def _below(value: Expr, bound: Expr, x: Expr, unknown: frozenset[str]) -> _Span | None:
    """The half-line of x on which value < bound, found by undoing one operation at a time."""
    rising = True
    while value is not x:
        moving = [bool(arg.reads & unknown) for arg in value.args]
        if moving not in ([True, False], [False, True]):
            return None
        inner, other = value.args if moving[0] else value.args[::-1]
        if value.op == "add":
            bound = _subtract(bound, other)
        elif value.op == "sub" and moving[0]:
            bound = _add(bound, other)
        elif value.op == "sub":
            bound, rising = _add(_subtract(other, bound), expr.lift(1)), not rising
        elif value.op == "mul" and expr.is_positive(other):
            bound = _subtract(bound, expr.lift(1)) // other + 1
        elif value.op == "floordiv" and moving[0]:
            bound = _multiply(bound, other)
        else:
            return None
        value = inner
    return _Span(stop=bound) if rising else _Span(start=bound)


# Undoing an operation can overflow where the mask itself does not, as for `i - j < 2**31 - 1`. So these saturate.


def _add(value: Expr, term: Expr) -> Expr:
    most = _largest(value, term)
    if term.op == "const" and term.value > 0:
        return (value if value.op == "var" else expr.minimum(value, most.value - term.value)) + term
    return expr.maximum(expr.minimum(value, most - expr.maximum(term, 0)), -most - expr.minimum(term, 0)) + term


def _subtract(value: Expr, term: Expr) -> Expr:
    most = _largest(value, term)
    return expr.maximum(expr.minimum(value, most + expr.minimum(term, 0)), expr.maximum(term, 0) - most) - term


def _multiply(value: Expr, factor: Expr) -> Expr:
    most = _largest(value, factor)
    limit = most // factor
    product = expr.maximum(expr.minimum(value, limit), -limit) * factor
    return expr.where(value > limit, most, expr.where(value < -limit, -most, product))


def _largest(*values: Expr) -> Expr:
    return expr.lift(2**63 - 1 if any(value.wide for value in values) else 2**31 - 1)


def _flip(half_line: _Span) -> _Span:
    return _Span(half_line.stop, half_line.start)


def _intersect(a: _Span, b: _Span) -> _Span:
    start = a.start if b.start is None else b.start if a.start is None else expr.maximum(a.start, b.start)
    stop = a.stop if b.stop is None else b.stop if a.stop is None else expr.minimum(a.stop, b.stop)
    return _Span(start, stop, a.when & b.when)


def _unite(a: _Span, b: _Span) -> _Span | None:
    """The union, which is sure to be one span only if both are open at the same end."""
    if a.start is None and b.start is None:
        stops = (expr.where(span.when, _FAR if span.stop is None else span.stop, -_FAR) for span in (a, b))
        return _Span(stop=expr.maximum(*stops))
    if a.stop is None and b.stop is None:
        starts = (expr.where(span.when, -_FAR if span.start is None else span.start, _FAR) for span in (a, b))
        return _Span(start=expr.minimum(*starts))
    return None
