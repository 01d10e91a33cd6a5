"""A score function on a block: its values, and the gradients that pass through it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attnhub.backends.portable.cuts import cut_of
from attnhub.backends.portable.entries import Entries
from attnhub.backends.portable.ops import Block
from attnhub.backends.portable.visibility import Visibility
from attnhub.plugin import Array, Expr, Site, derivative, expr, sites

Values = dict[Expr, Array]


class Scoring:
    """Scores are [b, hq, queries, keys] here."""

    def __init__(self, seen: Visibility, score: Expr, *, backward: bool) -> None:
        self._ops, self._problem, self._score = seen.ops, seen.problem, score
        roots = [score]
        if backward:
            self._slope = derivative(score)
            found = sites(score, seen.problem.differentiated)
            self._cuts = {site: cut_of(seen.problem, site.slot, site.indices) for site in found}
            roots += [self._slope, *(site.weight for site in found)]
            roots += [index for site, cut in self._cuts.items() if cut is None for index in site.indices]
        self._entries = Entries(seen, roots)

    def apply(self, rows: Block, columns: Block, s: Array) -> tuple[Array, Values]:
        """The new scores, which share no storage with the call's arrays, and what `pull_back` needs."""
        values = self._entries.at(rows, columns, s)
        scores = values[self._score]
        return scores if "s" in self._score.reads else self._ops.full(s.shape, 0, self._wide) + scores, values

    def pull_back(
        self, rows: Block, columns: Block, values: Values, visible: Array, ds: Array, darrays: Sequence[Array]
    ) -> tuple[Array, tuple[Array, ...]]:
        """From the new scores' gradient: that of the old ones, and `darrays` with the block's share added."""
        ops, totals = self._ops, dict(zip(self._problem.differentiated, darrays, strict=True))
        shares = {
            weight: ops.where(visible, ds if weight is expr.ONE else ds * values[weight], 0)
            for weight in dict.fromkeys((self._slope, *(site.weight for site in self._cuts)))
        }
        for site, cut in self._cuts.items():
            total, share = totals[site.slot], shares[site.weight]
            totals[site.slot] = (
                self._scatter(site, total, values, share) if cut is None else cut.add(ops, total, rows, columns, share)
            )
        return shares[self._slope], tuple(totals.values())

    def _scatter(self, site: Site, total: Array, values: Values, share: Array) -> Array:
        ops, indices = self._ops, tuple(values[index] for index in site.indices)
        share = ops.sum(share, *(axis for axis in range(4) if all(index.shape[axis] == 1 for index in indices)))
        if math.prod(total.shape) > math.prod(share.shape):
            return ops.scatter_add(total, indices, share)
        # A small table takes very many terms, which would round away if added to its total one by one.
        return total + ops.scatter_add(ops.full(total.shape, 0, self._wide), indices, share)

    @property
    def _wide(self) -> str:
        return self._problem.lse.dtype
