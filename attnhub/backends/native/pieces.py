"""Cuts a call into dense pieces that a fused kernel can take, and leaves out what is hidden.

It reads the call's arrays, which torch has checked on a CPU, so no sequence is faulty. Arrays here have the axes of
scores, [b, h, i, j].
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from attnhub.plugin import Array, Expr, Host, Problem, expr, key_ranges, tile_intervals

_QUERIES = 192  # in a tile: the fewest that torch 2.11 takes in blocks of 64
_KEYS = 32  # in a tile that intervals rule out
_UNSORTED = 512  # keys, up to which evaluating a mask is quicker than bounding it first
_EVALUATED = 2**25  # entries that a mask's nodes hold at once
_BOUNDS = ("q_start", "q_len", "kv_start", "kv_len")

Variables = dict[str, Array]


class Piece(NamedTuple):
    """Some queries of sequences that have the same lengths, with every key that they see. Tokens count from 0."""

    sequences: slice
    q_start: int
    kv_start: int
    queries: slice
    keys: slice | Array  # or their rising numbers
    keep: Array | None = None  # booleans that broadcast to the scores, unless all are kept
    causal: bool = False  # the nth query sees keys 0 to n


class Cutter:
    def __init__(self, problem: Problem) -> None:
        p = self._problem = problem
        self._ranges, self._biased = key_ranges(p.mask), p.slots.bias is not None
        self._by_sequence = p.mask is not None and "b" in p.mask.reads
        # Sequences whose masks differ share a piece only while it takes little longer than cutting it.
        scores = p.hq * min(max(p.sq, 32), _QUERIES) * p.sk
        alone = p.layout == "packed" or p.pages is not None
        self._together = 1 if alone else max((2**19 if self._by_sequence else 2**22) // scores, 1)
        self._heads = np.arange(p.hq, dtype=np.int32).reshape(-1, 1, 1)

    def pieces(self, read: Callable[[int], Array]) -> Iterator[Piece]:
        """`read(slot)` gives a numpy array. No query is in two pieces, and one that is in none sees no key."""
        p, host = self._problem, Host(self._problem, read, np.arange(self._problem.b))
        causal, from_end = "causal" in p.features and "offsets" not in p.features, "align_end" in p.features
        # The kernel scales and adds the bias after it hides, which could turn -inf into NaN or +inf.
        kernel_hides = causal and p.scale > 0 and not self._biased
        for sequences, bounds in self._runs(host):
            q_start, q_len, kv_start, kv_len = bounds
            whole = Piece(sequences, q_start, kv_start, slice(0, q_len), slice(0, kv_len))
            if p.mask is None or (causal and from_end and q_len == 1):
                tiles = _tiles(0, q_len, _QUERIES if self._biased else q_len)  # A piece's bias is copied.
                yield from (whole._replace(queries=queries) for queries in tiles)
            elif kernel_hides and q_len > 1 and (q_len == kv_len or not from_end):
                yield whole._replace(keys=slice(0, min(q_len, kv_len)), causal=True)
            else:
                b = _numbers(sequences)[: None if self._by_sequence else 1, None, None, None]
                variables = dict(zip(_BOUNDS, map(np.int32, bounds), strict=True)) | {"b": b, "h": self._heads}
                yield from self._masked(whole, host, variables)

    def _runs(self, host: Host) -> Iterator[tuple[slice, tuple[int, ...]]]:
        """Neighbours that have the same bounds, unless they are empty."""
        columns = (host.known[name].tolist() for name in _BOUNDS)
        each = zip(*(x if isinstance(x, list) else [x] * self._problem.b for x in columns), strict=True)
        stop = 0
        for bounds, run in itertools.groupby(each):
            start, stop = stop, stop + len(list(run))
            if bounds[1] and bounds[3]:
                yield from ((sequences, bounds) for sequences in _tiles(start, stop, self._together))

    def _masked(self, whole: Piece, host: Host, variables: Variables) -> Iterator[Piece]:
        rest, q_len, kv_len = self._ranges.rest, whole.queries.stop, whole.keys.stop
        sorts = kv_len > _UNSORTED and q_len > _KEYS
        sorter = _Sorter(rest, host, variables, kv_len) if rest is not None and sorts else None
        for queries in _tiles(0, q_len, _QUERIES):
            at = variables | {"i": _numbers(queries)[:, None]}
            start, stop = (np.int32(0), np.int32(kv_len)) if rest is self._problem.mask else host(self._ranges[:2], at)
            hull = slice(int(start.min()), int(stop.max()))
            j = _numbers(hull) if sorter is None else sorter.candidates(at, hull)
            if not len(j):
                continue
            conditions = [] if rest is None else [_evaluate(rest, host, at, j)]
            conditions += [start <= j] if start.max() > j[0] else []
            conditions += [stop > j] if stop.min() <= j[-1] else []
            keep = _with_four_axes(functools.reduce(np.logical_and, conditions)) if conditions else None
            if keep is not None:
                j, keep = _narrowed(j, keep)
            if len(j):
                keys = slice(int(j[0]), int(j[-1]) + 1) if j[-1] - j[0] < len(j) else j
                yield whole._replace(queries=queries, keys=keys, keep=None if keep is None or keep.all() else keep)


class _Sorter:
    """Rules out tiles of keys by interval arithmetic."""

    def __init__(self, mask: Expr, host: Host, variables: Variables, kv_len: int) -> None:
        self._host, self._intervals = host, tile_intervals(mask)
        j = _numbers(slice(0, kv_len))
        self._of_keys = {}
        for n, term in enumerate(host(self._intervals.key_terms, variables | {"j": j})):
            for end, extreme in (("low", np.minimum), ("high", np.maximum)):
                self._of_keys[f"kv_{end}{n}"] = extreme.reduceat(term, j[::_KEYS], -1)

    def candidates(self, variables: Variables, keys: slice) -> Array:
        """Those of these keys that the queries may see."""
        tiles = slice(keys.start // _KEYS, -(-keys.stop // _KEYS))
        extremes = {name: x[..., tiles] for name, x in self._of_keys.items()}
        for n, term in enumerate(self._host(self._intervals.query_terms, variables)):
            term = _with_four_axes(term)
            extremes |= {f"q_low{n}": term.min(2, keepdims=True), f"q_high{n}": term.max(2, keepdims=True)}
        (some,) = self._host([self._intervals.some], extremes)
        numbers = _numbers(tiles)
        shown = numbers[np.broadcast_to(_with_four_axes(some).any((0, 1, 2)), len(numbers))]
        j = (shown[:, None] * _KEYS + _numbers(slice(0, _KEYS))).ravel()
        return j[(j >= keys.start) & (j < keys.stop)]


def _evaluate(mask: Expr, host: Host, variables: Variables, j: Array) -> Array:
    rows = math.prod(variables[name].size for name in mask.reads & {"b", "h", "i"})
    parts = []
    for keys in _tiles(0, len(j), max(_EVALUATED // (rows * len(expr.ordered((mask,)))), 1)):
        part = _with_four_axes(host([mask], variables | {"j": j[keys]})[0])
        parts.append(part if part.shape[3] > 1 else part.repeat(len(j[keys]), 3))
    return np.concatenate(parts, 3) if len(parts) > 1 else parts[0]


def _narrowed(j: Array, keep: Array) -> tuple[Array, Array]:
    """Without the keys that no query sees, where that repays gathering the others."""
    used: Any = keep.any((0, 1, 2)).nonzero()[0]
    if len(used) and 4 * len(used) > 3 * (used[-1] - used[0]):
        used = slice(used[0], used[-1] + 1)
    return j[used], keep[..., used]


def _with_four_axes(x: Array) -> Array:
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _numbers(span: slice) -> Array:
    return np.arange(span.start, span.stop, dtype=np.int32)


def _tiles(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
