"""A call's expressions, in the forms that one kernel evaluates."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

from attnhub.plugin import (
    Expr,
    Scaling,
    Sequences,
    derivative,
    expr,
    key_ranges,
    keys_in_use,
    query_ranges,
    tile_intervals,
)


class Stored(NamedTuple):
    """How one of the spec's arrays is read."""

    dtype: str
    dense: bool  # its last stride is 1


@dataclasses.dataclass(frozen=True, repr=False)
class Graphs:
    """For a kernel that owns queries or else keys. Other sides' ranges are in tokens."""

    own_keys: bool
    packed: bool  # tiles span sequences
    lengths: bool
    arrays: tuple[Stored, ...]
    sequences: Sequences
    start: Expr
    stop: Expr
    rest: Expr | None  # of the mask, beyond that range
    own_terms: tuple[Expr, ...]  # See `Intervals`.
    other_terms: tuple[Expr, ...]
    some: Expr
    every: Expr
    score: Expr | None
    slope: Expr  # of the score
    kept: Expr | None  # by dropout
    sink: Expr | None
    scales: Scaling | None
    in_use: tuple[Expr, Expr]  # See `keys_in_use`.
    page: Expr | None  # the table's entry of that name
    bias: Expr | None  # the score's load that comes in tiles
    learned: Expr | None  # and that whose gradient is wanted

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(
        own_keys: bool,
        packed: bool,
        lengths: bool,
        arrays: tuple[Stored, ...],
        sequences: Sequences,
        mask: Expr | None,
        score: Expr | None,
        kept: Expr | None,
        sinks: int | None,
        scales: Scaling | None,
        table: int | None,
        tiled: int | None,
        differentiated: int | None,
    ) -> Graphs:
        start, stop, rest = query_ranges(mask) if own_keys else key_ranges(mask)
        queries, keys, some, every = tile_intervals(expr.TRUE if rest is None else rest)
        own, other = (_widened(x, arrays) for x in ((keys, queries) if own_keys else (queries, keys)))
        slope = expr.ONE if score is None else derivative(score)
        sink = None if sinks is None else expr.node("load", "float", sinks, expr.h)
        masking = (start, stop, rest, own, other, some, every)
        page = None if table is None else expr.node("load", "int", table, expr.b, expr.var("entry"))
        scoring = (score, slope, kept, sink, scales)
        loads = {x.value: x for x in expr.walk([] if score is None else [score]) if x.op == "load"}
        arrays_read = (page, loads.get(tiled), loads.get(differentiated))
        return Graphs(own_keys, packed, lengths, arrays, sequences, *masking, *scoring, keys_in_use(mask), *arrays_read)

    @property
    def own(self) -> str:
        return "kv" if self.own_keys else "q"

    @property
    def other(self) -> str:
        return "q" if self.own_keys else "kv"

    @property
    def has_unused(self) -> bool:
        """Some storage may lie outside every sequence, and hold anything."""
        return self.packed or self.lengths

    @property
    def has_plateaus(self) -> bool:
        """A step's columns may all be alike to the mask, as they are within one document.

        The first then stands for them all, so it must be a token of the sequence. Floats' extremes do not show NaN.
        """
        own, other = (expr.j, expr.i) if self.own_keys else (expr.i, expr.j)
        whole = all(term.kind == "int" and term is not other for term in self.other_terms)
        both = self.rest is not None and self.rest.reads >= {own.value, other.value}
        return both and whole and getattr(self.sequences, f"{self.other}_start") is expr.ZERO

    @functools.cached_property
    def key_block(self) -> int:
        """The rest of the mask tells stored keys apart only by their blocks of so many, as `selected` does."""
        if self.rest is None or "j" not in self.rest.reads or self.sequences.kv_start is not expr.ZERO:
            return 1
        readers = (part for part in expr.walk([self.rest]) if expr.j in part.args)
        return math.gcd(*(x.args[1].value if x.op == "floordiv" and x.args[1].op == "const" else 1 for x in readers))

    @functools.cached_property
    def bends(self) -> tuple[Expr, ...] | None:
        """If the score is s plus a term that is linear in j while none of these changes its sign, as ALiBi is."""
        if self.score is None or self.slope is not expr.ONE:
            return None
        moving = [part for part in expr.walk([self.score]) if not part.reads.isdisjoint("sj")]
        return tuple(x.args[0] for x in moving if x.op == "abs") if all(map(_is_linear, moving)) else None

    @functools.cached_property
    def extremes_read(self) -> frozenset[str]:
        """There is a table of extremes for each slot only if this has b, and for each fold of heads only if h."""
        return frozenset().union(*(part.reads for part in (*self.other_terms, *self.sequences[:4])))

    def __repr__(self) -> str:
        """In full, which an expression's own is not."""

        def flat(x: object) -> object:
            return x.__reduce__()[1] if isinstance(x, Expr) else [*map(flat, x)] if isinstance(x, tuple) else x

        return repr([flat(getattr(self, field.name)) for field in dataclasses.fields(self)])


def _is_linear(part: Expr) -> bool:
    if part.op == "mul":  # Integers might wrap.
        return part.kind == "float" and "s" not in part.reads and any("j" not in x.reads for x in part.args)
    return part.op in ("var", "add", "sub") or (part.op in ("to_float", "abs") and "s" not in part.reads)


def _widened(terms: tuple[Expr, ...], arrays: tuple[Stored, ...]) -> tuple[Expr, ...]:
    """Extremes are held in their terms' widths, and a load's own node does not say that its array is int64."""

    def change(part: Expr, args: list[Expr]) -> Expr | None:
        wide = part.op == "load" and arrays[part.value].dtype == "int64"
        return expr.node("wide", "int", None, expr.node("load", "int", part.value, *args)) if wide else None

    return tuple(expr.rewrite(terms, change))
