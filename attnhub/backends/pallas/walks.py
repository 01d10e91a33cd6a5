"""What a kernel is told ahead of its walks, in array operations that XLA fuses. All of it is per token or per tile."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from attnhub.backends.common.storage import slots_of
from attnhub.backends.pallas.configs import per_entry
from attnhub.backends.pallas.kernels.memory import Gaps
from attnhub.backends.pallas.kernels.scores import Scoring, Sources
from attnhub.backends.pallas.kernels.walk import FAULTY, PADDING, Tables
from attnhub.backends.portable.jax_ops import JaxOps
from attnhub.backends.portable.ops import Axis, Block, Span
from attnhub.backends.portable.schedule import Schedule
from attnhub.backends.portable.tiling import Tiling
from attnhub.backends.portable.visibility import Tokens, Visibility
from attnhub.plugin import Array, Expr, Problem, expr, key_ranges, query_ranges

_ALIGNMENT = 8  # of a walk's first place, for the copies and vector loads of per-token arrays


class _Ops(JaxOps):
    def count_reached(self, starts: Array, x: Array) -> Array:
        """Unrolled, since each round of a loop would be two more launches."""
        return jnp.searchsorted(jax.lax.cummax(starts), x, side="right", method="scan_unrolled")


class Walks:
    """The forward pass's tiles are of queries, and walk over keys. The backward pass's are the other way round."""

    def __init__(self, problem: Problem, arrays: Sequence[Array], tile_q: int, tile_k: int) -> None:
        self.batch = slots_of(problem)
        self.queries, self.keys = Axis(problem.sq, tile_q), Axis(problem.sk, tile_k)
        tiling = Tiling(Axis(self.batch, self.batch), self.queries, self.keys)
        self._problem, self._arrays, self.seen = problem, arrays, Visibility(problem, _Ops(False), tiling, arrays)
        self._own_keys = problem.which == "backward"
        self._ranges = (query_ranges if self._own_keys else key_ranges)(problem.mask)
        self._gaps = problem.sequences.faulty is not expr.FALSE

    def scoring(self, also: Sequence[Expr] = ()) -> tuple[Scoring, Sources]:
        """`also` is what else the kernel evaluates, beside the mask, the score and dropout."""
        p, seen, rest = self._problem, self.seen, self._ranges.rest
        roots = [root for root in (rest, p.score, p.dropout and p.dropout.keep, *also) if root is not None]
        parts = expr.walk(roots, per_entry)
        terms = [part for part in parts if not per_entry(part) and part.op not in ("const", "number")]
        values: dict[Expr, Array] = {}
        for keys, tokens in ((False, seen.queries), (True, seen.keys)):
            side = [term for term in terms if ("j" in term.reads) == keys]
            values |= zip(side, seen.evaluate(side, tokens.variables), strict=True)
        slots = {part.value for part in parts if part.op == "load" and per_entry(part)}
        sources = Sources(
            [_loadable(values[term][..., 0], jnp.int32) for term in terms],
            {slot: _loadable(self._arrays[slot], jnp.int8) for slot in slots},
        )
        bounded_below = p.layout == "packed" or self._ranges.start is not expr.ZERO
        ever_partial = p.mask is not None or self._gaps or p.sk % self.keys.tile != 0
        return Scoring(p, self._own_keys, rest, bounded_below, ever_partial, tuple(terms)), sources

    def tables(self) -> Tables:
        sides = [(self.seen.queries, self.queries), (self.seen.keys, self.keys)]
        (tokens, own), (other_tokens, other) = sides[::-1] if self._own_keys else sides
        origin = expr.q_start if self._own_keys else expr.kv_start
        start, stop = self.seen.evaluate((origin + self._ranges.start, origin + self._ranges.stop), tokens.variables)
        stop = jnp.where(tokens.valid, stop, jnp.where(tokens.faulty, FAULTY, PADDING))
        start, stop = (x.astype(jnp.int32)[:, 0, :, 0] for x in jnp.broadcast_arrays(start, stop))
        if not self._gaps and not any("b" in bound.reads for bound in self._ranges[:2]):
            start, stop = start[:1], stop[:1]
        walks, lists = self._runs(start, stop, own, other), None
        if self._ranges.rest is not None:
            walks, lists = self._lists()
        gaps = [self._find_gaps(*side) if self._gaps else None for side in ((tokens, own), (other_tokens, other))]
        return Tables(walks, lists, start, stop, *gaps)

    def _runs(self, start: Array, stop: Array, own: Axis, other: Axis) -> Array:
        start, stop = (x.reshape(len(x), own.tiles, own.tile) for x in (start, stop))
        first = jnp.where(start < stop, start, other.size).min(2) // _ALIGNMENT * _ALIGNMENT
        end = jnp.where(start < stop, stop, 0).max(2)
        steps = self._at_least(-((first - end) // other.tile))
        # A padding query's results are discarded. A padding key's would reach dq, so its tile is never full.
        ignored = (stop < 0) & (not self._own_keys)
        full = jnp.where(ignored, 0, start).max(2), jnp.where(ignored, other.size, stop).min(2)
        return jnp.stack([jnp.minimum(first, other.padded - steps * other.tile), steps, *full], axis=-1)

    def _lists(self) -> tuple[Array, Array]:
        schedule = Schedule(self.seen)

        def sort(b: Array, tile: Array) -> tuple[Array, Array]:
            return schedule.sort(Block(Span(b, 1), None, Span(tile * self.queries.tile, self.queries.tile)))

        numbers = functools.partial(jnp.arange, dtype=jnp.int32)
        full, partial = jax.vmap(jax.vmap(sort, (None, 0)), (0, None))(numbers(self.batch), numbers(self.queries.tiles))
        if self._own_keys:
            full, partial = full.swapaxes(1, 2), partial.swapaxes(1, 2)
        tiles, visited = numbers(full.shape[2]), full | partial
        places = jnp.where(visited, jnp.cumsum(visited, 2, jnp.int32) - 1, len(tiles))
        # A walk with nothing to visit finds tile 0, partial.
        lists = jnp.put_along_axis(jnp.ones_like(places), places, 2 * tiles + partial, 2, inplace=False, mode="drop")
        return jnp.stack([self._at_least(visited.sum(2, jnp.int32))] * 4, axis=-1), lists

    def _at_least(self, steps: Array) -> Array:
        """The forward kernel's pipeline always takes its first step."""
        return jnp.maximum(steps, int(not self._own_keys))

    def _find_gaps(self, tokens: Tokens, axis: Axis) -> Gaps:
        """Past the end of storage there is no gap: copies read zeros there."""
        valid = (tokens.valid | (tokens.place >= axis.size))[:, 0, :, 0]
        within = ~valid.reshape(self.batch, axis.tiles, axis.tile).all(2)
        return Gaps(valid.astype(jnp.int32), (within | jnp.pad(within[:, 1:], ((0, 0), (0, 1)))).astype(jnp.int32))


def _loadable(x: Array, for_booleans: jnp.dtype) -> Array:
    return x.astype(for_booleans) if x.dtype == bool else x
