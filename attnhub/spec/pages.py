"""Which of a page table's entries are in use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.expr import Expr
from attnhub.spec.host import Host
from attnhub.spec.intervals import tile_span
from attnhub.spec.problem import Problem
from attnhub.spec.ranges import key_ranges


@functools.lru_cache(maxsize=256)
def keys_in_use(mask: Expr | None) -> tuple[Expr, Expr]:
    """A sequence's keys from the first that some query's range may hold, as (start, stop). They read b and the lengths.

    Under Paged, the pages that hold them are in use, and no other may be read.
    """
    span = tile_span(key_ranges(mask), expr.i, expr.q_len)
    ends = {expr.var("first"): expr.ZERO, expr.var("last"): expr.q_len}
    start = expr.ZERO if span is None else expr.rewrite(span[:1], lambda part, _: ends.get(part))[0]
    return start, expr.where(expr.q_len > 0, expr.kv_len, 0)


def check_table(problem: Problem, read: Callable[[int], Any]) -> None:
    """Raises for an entry in use that names no page of the pool."""
    pages, slot = problem.pages, problem.slots.page_table
    if pages is None or slot is None or problem.empty:
        return
    start, stop = Host(problem, read, np.arange(problem.b)[:, None])(keys_in_use(problem.mask))
    table = np.asarray(read(slot))
    first = np.arange(table.shape[1]) * pages.size
    lost = (np.maximum(first, start) < np.minimum(first + pages.size, stop)) & ((table < 0) | (table >= pages.total))
    if lost.any():
        b, n = np.argwhere(lost)[0]
        raise SpecError(f"page_table[{b}, {n}] is {table[b, n]}, and in use. It must lie in [0, {pages.total - 1}].")
