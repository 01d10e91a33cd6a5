"""A mask that keeps only pairs with i % n == j % n parts each sequence into n that never meet."""

from __future__ import annotations

import dataclasses

from attnhub.backends.common.graphs import dilations, parts_of, rewritten, without
from attnhub.plugin import Problem, Sequences, expr


def by_remainder(p: Problem) -> Problem:
    """With those as its sequences, where n divides the lengths. q, k and v keep their shapes."""
    plain = p.layout != "packed" and not p.pages and not p.differentiated
    for test, _, n in dilations(p) if plain else ():
        if p.sq % n == p.sk % n == 0 and p.mask is not None:
            others = without(p.mask, [test])
            return _parted(dataclasses.replace(p, mask=None if others is expr.TRUE else others), n)
    return p


def period_of(p: Problem) -> int:
    """The n of a problem that `by_remainder` has given, or 1."""
    return 1 if p.layout == "packed" or p.q.shape[0] == p.b else int(p.b // p.q.shape[0])


def _parted(p: Problem, n: int) -> Problem:
    (whole, faulty), remainder = parts_of(p, expr.b // n), expr.b % n
    whole |= {x: x * n + remainder for x in (expr.i, expr.j)}
    q_len, kv_len = ((whole[length] - remainder + (n - 1)) // n for length in (expr.q_len, expr.kv_len))
    sequences = Sequences(expr.ZERO, q_len, expr.ZERO, kv_len, faulty)
    return rewritten(p, whole, b=p.b * n, sq=p.sq // n, sk=p.sk // n, sequences=sequences)
