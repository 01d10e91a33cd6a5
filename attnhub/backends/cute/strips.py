"""A neighbourhood on a 2-d grid, as a window over each of the grid's vertical strips.

A strip is a slot. Its owned tokens are STRIP columns of the grid, in row order. The other side's are those and a margin
on each side, `Config.strip` columns in all. The mask then only says which rows of the grid are near enough.
`kernels/strips.py` says which columns are.
"""

from __future__ import annotations

import dataclasses

from attnhub.backends.common.graphs import parts_of, rewritten, without
from attnhub.backends.cute.arguments import Strips
from attnhub.backends.cute.blocks import STRIP, Config
from attnhub.backends.cute.dilation import period_of
from attnhub.plugin import FP8, Problem, Sequences, expr


def has_strips(p: Problem) -> bool:
    plain = "lengths" not in p.features and p.k.dtype != FP8 and period_of(p) == 1 and not p.differentiated
    return p.grid is not None and len(p.grid.sizes) == 2 and plain


def strips_of(p: Problem) -> Strips:
    assert p.grid is not None
    return Strips((p.grid.sizes[1] + STRIP - 1) // STRIP, p.grid.sizes[1], p.grid.radius[1])


def in_strips(p: Problem, makes: tuple[str, ...], config: Config) -> Problem:
    """As one kernel sees it. q, k and v keep their shapes."""
    if not config.strip or p.grid is None or p.mask is None:
        return p
    strips, height = strips_of(p), p.grid.sizes[0]
    across_q, across_k = (config.strip, STRIP) if "dk" in makes else (STRIP, config.strip)
    numbers = (strips.count, strips.width, p.grid.radius[0], height)
    count, width, radius, rows = (expr.node("number", "int", len(p.numbers) + n) for n in range(len(numbers)))

    count = expr.maximum(count, 1)
    whole, faulty = parts_of(p, expr.b // count)
    for x, across in ((expr.i, across_q), (expr.j, across_k)):
        whole[x] = x // across * width + expr.b % count * STRIP + x % across - (across - STRIP) // 2
    cut = rewritten(
        dataclasses.replace(p, mask=without(p.mask, expr.conjuncts(p.grid.near))),
        whole,
        b=p.b * strips.count,
        sq=height * across_q,
        sk=height * across_k,
        sequences=Sequences(expr.ZERO, rows * across_q, expr.ZERO, rows * across_k, faulty),
        numbers=(*p.numbers, *numbers),
        grid=None,
        most_keys=None,
    )
    assert cut.mask is not None
    y, key_y = expr.i // across_q, expr.j // across_k
    return dataclasses.replace(cut, mask=(key_y >= y - radius) & (key_y <= y + radius) & cut.mask)
