"""Keeps a stream of new lengths on the kernels that are already compiled.

The first few shapes of a call each get the fastest candidate. After those its lengths evidently vary, and a candidate
that would have to be compiled must be faster by a margin.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.offers import Offer
from attnhub.spec.problem import Problem

FEW_SHAPES = 8
MANY_SHAPES = 16


class _Seen(NamedTuple):
    shapes: list[tuple[int, int, int]]  # the first of them
    labels: set[str]


_seen: BoundedCache[_Seen] = BoundedCache(1024)


def record(problem: Problem, label: str) -> None:
    key = _structure(problem)
    seen = _seen.get(key) or _seen.add(key, _Seen([], set()))
    seen.labels.add(label)
    if len(seen.shapes) < MANY_SHAPES and _shape(problem) not in seen.shapes:
        seen.shapes.append(_shape(problem))


def forget() -> None:
    _seen.clear()


def expect_many(problem: Problem) -> None:
    """Treats a call that has been recorded as if it had already come in many other shapes."""
    if (seen := _seen.get(_structure(problem))) is not None:
        seen.shapes[:] = [(-1, -1, -1)] * MANY_SHAPES


def lengths_vary(problem: Problem) -> bool:
    """Whether this call has come in so many shapes that it pays to compile now what other lengths will need."""
    seen = _seen.get(_structure(problem))
    return seen is not None and len(seen.shapes) >= MANY_SHAPES


def handicap(problem: Problem) -> Callable[[str, Offer, float], float]:
    """Gives a candidate's cost in microseconds, with what compiling it would add."""
    # A deterministic call's choice may not depend on the calls before it, so its lengths are taken to vary.
    deterministic = "deterministic" in problem.features
    seen = None if deterministic else _seen.get(_structure(problem))
    varied = seen is not None and len(seen.shapes) >= FEW_SHAPES and _shape(problem) not in seen.shapes[:FEW_SHAPES]
    shuns_plans = (varied or deterministic) and problem.framework != "jax"  # JAX compiles for each shape in any case.

    def cost(label: str, offer: Offer, microseconds: float) -> float:
        if shuns_plans and offer.backend.compiles_per_shape(problem, offer.config):
            return 2 * microseconds + 1000  # a plan takes some 100 ms, spread over a model's layers
        if varied and seen is not None and label not in seen.labels:
            return 1.15 * microseconds + 10  # within 10 us, the host is the limit
        return microseconds

    return cost


def _structure(p: Problem) -> Hashable:
    function = p.mask, p.score, p.features, p.differentiated
    return p.which, p.framework, p.device, p.layout, p.dtype, p.tf32, p.hq, p.hk, p.d, p.d_v, function


def _shape(problem: Problem) -> tuple[int, int, int]:
    return problem.b, problem.sq, problem.sk
