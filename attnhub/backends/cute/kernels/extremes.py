"""The least and greatest of a mask's terms over some tokens, and what those say of a tile. See `Intervals`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
from cutlass import Float32, Int8, Int32, Int64, cute

from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.graphs import Graphs
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, divide, each, fold, least, most, select
from attnhub.backends.cute.kernels.graph import Scope, kind_of
from attnhub.backends.cute.static import SURVEYED, Static
from attnhub.plugin import Expr

Bounds = tuple[Value, Value]


def over_warp(x: Value, pick: Callable[[Value, Value], Value]) -> Value:
    """`pick` is `least` or `most`."""
    if isinstance(x, Int32):
        return cute.arch.warp_redux_sync(x, "min" if pick is least else "max")
    for distance in (1, 2, 4, 8, 16):
        x = pick(x, cute.arch.shuffle_sync_bfly(x, distance))
    return x


def scan(x: Value, join: Callable[[Value, Value], Value]) -> tuple[Value, Value]:
    """Over a block of 1024, for values that are not negative: up to this thread's own, and over all."""

    def within_warp(x: Value) -> Value:
        for distance in (1, 2, 4, 8, 16):
            x = join(x, select(hw.lane() >= distance, cute.arch.shuffle_sync(x, hw.lane() - distance & 31), type(x)(0)))
        return x

    shared, warp, x = cute.arch.get_dyn_smem(Int8, 16).toint(), hw.thread() >> 5, within_warp(x)
    hw.store(shared + 8 * warp, [x], only_if=hw.lane() == 31)
    cute.arch.sync_threads()
    warps = within_warp(hw.load(shared + 8 * hw.lane(), type(x))[0])
    cute.arch.sync_threads()
    before = select(warp > 0, cute.arch.shuffle_sync(warps, warp - 1 & 31), type(x)(0))
    return join(x, before), cute.arch.shuffle_sync(warps, 31)


def of_terms(at: Scope, terms: Sequence[Expr], counted: Values) -> list[Bounds]:
    """Over all of a warp's `counted` tokens."""
    return [(over_warp(low, least), over_warp(high, most)) for low, high in within_thread(at, terms, counted)]


def within_thread(at: Scope, terms: Sequence[Expr], counted: Values) -> list[Bounds]:
    found = []
    for term in terms:
        kind = kind_of(term)
        top = np.inf if kind is Float32 else 2 ** (kind.width - 1) - 1
        values = each(kind, at(term))
        low, high = (each(select, counted, values, kind(end)) for end in (top, -top - 1))
        found.append((fold(least, low), fold(most, high)))
    return found


def sort(
    own: Sequence[Bounds], other: Sequence[Bounds], inside: Value, work: Work, graphs: Graphs
) -> tuple[Value, Value]:
    """With a bit for each lane's bounds: whether some of its pairs may be visible, and whether every one is."""
    named = {
        f"{side}_{end}{n}": value
        for side, bounds in ((graphs.own, own), (graphs.other, other))
        for n, pair in enumerate(bounds)
        for end, value in zip(("low", "high"), pair, strict=True)
    }
    at = Scope(work.data, graphs, None, **named)
    some, every = (cute.arch.vote_ballot_sync(at(test) & inside) for test in (graphs.some, graphs.every))
    return Int32(some), Int32(every)


def same_as_next(other: Sequence[Bounds]) -> Value:
    """With a bit for each lane: whether each term has a single value over its tokens and the next lane's."""
    tests = (
        end == cute.arch.shuffle_sync(opposite, hw.lane() + 1 & 31)
        for low, high in other
        for end, opposite in ((low, high), (high, low))
    )
    return Int32(cute.arch.vote_ballot_sync(fold(operator.and_, array(tests))))


def folds_of(work: Work, c: Static) -> Value:
    """Of the query heads."""
    return divide(work.order.heads * work.group, c.fold)[0] if c.graphs.own_keys else work.order.heads


class Table:
    """One slot's and fold's part of `Work.extremes`. Entries count granules, and from `coarse` on, groups of 32."""

    def __init__(self, work: Work, c: Static, slot: Value, fold: Value) -> None:
        self._work, self._graphs = work, (graphs := c.graphs)
        self.groups = divide(work.other_tokens + SURVEYED - 1, SURVEYED)[0]
        self.coarse, reads = 32 * self.groups, graphs.extremes_read
        table = Int64(slot if "b" in reads else 0)
        table = table * folds_of(work, c) + fold if "h" in reads else table
        self._first = table * len(graphs.other_terms)

    def write(self, entry: Value, bounds: Sequence[Bounds], only_if: Value) -> None:
        for n, pair in enumerate(bounds):
            hw.store(self._at(n, entry), [*map(to_bits, pair)], only_if=only_if)

    def read(self, entry: Value) -> list[Bounds]:
        terms = enumerate(self._graphs.other_terms)
        return [from_bits(hw.load(self._at(n, entry), Int64, 2), term) for n, term in terms]

    def _at(self, term: int, entry: Value) -> Value:
        return self._work.extremes + ((self._first + term) * (33 * self.groups) + entry) * 16


def to_bits(x: Value) -> Value:
    return Int64(x.bitcast(Int32) if isinstance(x, Float32) else x)


def from_bits(pair: Sequence[Value], term: Expr) -> Bounds:
    low, high = (Int32(x).bitcast(Float32) if term.kind == "float" else kind_of(term)(x) for x in pair)
    return low, high
