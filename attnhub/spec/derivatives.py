"""A score's derivatives, as expressions."""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnhub.spec import expr
from attnhub.spec.expr import ONE, Expr

_NOUGHT = expr.lift(0.0)


class Site(NamedTuple):
    """One place where the score reads an array. Its gradient there grows by `weight` times the score's."""

    slot: int
    indices: tuple[Expr, ...]
    weight: Expr


@functools.lru_cache(maxsize=1024)
def derivative(score: Expr, by: Expr = expr.s) -> Expr:
    """Holds where the score is not `expr.HIDDEN`; elsewhere it may be anything, and the gradient is 0.

    Derivatives are carried forwards, so that `where` discards those of the branch that it does not take, NaN included.
    """
    slopes: dict[Expr, Expr] = {by: ONE}
    for part in expr.walk([score], lambda part: part.kind == "float"):
        known = [slopes.get(arg) for arg in part.args]
        if part.kind == "float" and any(slope is not None for slope in known):
            slope = _chain(part, known, is_result=part is score)
            if slope is not None:
                slopes[part] = slope
    return slopes.get(score, _NOUGHT)


@functools.lru_cache(maxsize=1024)
def sites(score: Expr, slots: tuple[int, ...]) -> tuple[Site, ...]:
    """Where these arrays bear on the score. An array may have several sites, or none."""
    loads = [part for part in expr.walk([score]) if part.op == "load" and part.value in slots]
    found = (Site(load.value, load.args, derivative(score, load)) for load in loads)
    return tuple(site for site in found if site.weight is not _NOUGHT)


def _chain(part: Expr, slopes: list[Expr | None], *, is_result: bool) -> Expr | None:
    x, y = part.args[0], part.args[-1]
    if part.op == "where":
        _, if_true, if_false = (_NOUGHT if slope is None else slope for slope in slopes)
        if is_result and expr.HIDDEN in part.args:
            return if_true if y is expr.HIDDEN else if_false
        return if_true if if_true is if_false else expr.where(x, if_true, if_false)
    if part.op in ("minimum", "maximum"):
        dx, dy = (_NOUGHT if slope is None else slope for slope in slopes)
        chosen = expr.where(x < y if part.op == "minimum" else x > y, dx, dy)
        return expr.where(expr.equal(x, y), (dx + dy) * 0.5, chosen)  # A tie shares it, as in torch and JAX.
    factors = _partials(part, x, y)
    terms = [_times(part, slope, factor) for slope, factor in zip(slopes, factors, strict=False) if slope is not None]
    return functools.reduce(Expr.__add__, terms) if terms else None


def _times(part: Expr, slope: Expr, factor: Expr) -> Expr:
    """These partials are infinite at 0. A flat argument, as in sqrt(maximum(s, 0)), still gives a flat result."""
    if part.op in ("sqrt", "log", "div") and slope.op != "const":
        return expr.where(expr.equal(slope, _NOUGHT), _NOUGHT, slope * factor)
    return slope * factor


def _partials(part: Expr, x: Expr, y: Expr) -> tuple[Expr, ...]:
    match part.op:
        case "add":
            return ONE, ONE
        case "sub":
            return ONE, expr.lift(-1.0)
        case "mul":
            return y, x
        case "div":
            return ONE / y, -part / y
        case "abs":
            return (expr.where(x > 0.0, 1.0, expr.where(x < 0.0, -1.0, 0.0)),)
        case "exp":
            return (part,)
        case "log":
            return (ONE / x,)
        case "tanh":
            return (ONE - part * part,)
        case "sqrt":
            return (expr.lift(0.5) / part,)
        case "sin":
            return (expr.apply("cos", x),)
        case "cos":
            return (-expr.apply("sin", x),)
    assert part.op == "floor", part.op
    return ()
