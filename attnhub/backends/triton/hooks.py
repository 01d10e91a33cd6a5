"""Generates the Triton functions through which the kernels know a call's sequences, mask, score and dropout.

Every hook takes a `Data`. b is the sequence; `own` is the `Index` of rows on the side that a block owns, and `other` of
rows on the side that it walks.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from attnhub.backends.common.graphs import without
from attnhub.backends.triton import codegen
from attnhub.backends.triton.codegen import Body
from attnhub.backends.triton.grids import GridTiling
from attnhub.backends.triton.kernels.scores import tanh
from attnhub.frameworks.triton import define
from attnhub.plugin import (
    Expr,
    Ranges,
    Scaling,
    Sequences,
    derivative,
    expr,
    key_ranges,
    keys_in_use,
    query_ranges,
    sites,
    tile_intervals,
    tile_span,
)

_INDEX = {"q": expr.i, "kv": expr.j}
_GUARDED = (codegen.guarded(expr.i, 0), codegen.guarded(expr.j, 1))


class Graphs(NamedTuple):
    """All that the hooks are made from."""

    sequences: Sequences
    mask: Expr | None
    score: Expr | None
    kept: Expr | None  # by dropout
    scattered: tuple[int, ...]  # the arrays whose gradients `sites` places
    whole: frozenset[Expr]  # clamps of i or j that change no valid token
    grid: GridTiling | None
    own_keys: bool
    scales: Scaling | None
    held: int | None  # the bias's slot, for a kernel that loads its tile once


class Hooks:
    """The jitted functions, as attributes:

    - `own_start(data, b)`, `other_start(data, b)`: a sequence's first token.
    - `own_tokens(data, own)`, `other_tokens(data, other)`: the base's token in storage, and each lane's from there.
    - `own_stored(data, own)`, `other_valid(data, b, other)`.
    - `row(data, b, own)`: the range of the other side's tokens that it sees, whether it is valid, whether it is faulty.
    - `span(data, b, first, last)`, if `has_span`: the least and greatest start, then stop, of those tokens' ranges.
    - `rest(data, b, own, other)`, if `has_rest`: conditions that the mask has beyond the range; one, off a grid.
    - `own_terms(data, b, own)`, `other_terms(data, b, other)` and `classify(data, own, other)`, likewise: see
      `Intervals`. The last takes each side's extremes as (low, high, low, high, ...), the other's in `planes` integers.
    - `pitch(data)`, likewise: a tile sees only those whose numbers differ from its own by a multiple of this.
    - `score(data, b, own, other, s)`, if `has_score`: the score and its derivative, which is 1 unless `has_slope`.
    - `sites(data, b, own, other, s, targets)`: (address, weight, ...), given (pointer, *strides) for each gradient.
    - `kept(data, b, own, other)`, if `has_dropout`.
    - `scales(data, b, own)`, if `has_scales`: the fields of `Scaling`.
    - `in_use(data, b)`, where queries are owned: the token past the sequence's queries, and `keys_in_use`.
    - `owns(data, b, own)`, likewise: see `Sequences`.
    - `bias(data, b, own, other)`, if it is `held`: the score then finds that tile as the last of `data.numbers`.
    """

    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self.own_keys, self.on_grid = graphs.own_keys, graphs.grid is not None
        self._own, self._other = ("kv", "q") if graphs.own_keys else ("q", "kv")
        self._blockings = {} if graphs.grid is None else {"q": graphs.grid.queries, "kv": graphs.grid.keys}
        ranges = self._ranges()
        self.starts_at_zero, self.has_rest = ranges.start is expr.ZERO, ranges.rest is not None
        reads = _reads((*graphs.sequences[:4], *ranges))
        self.per_slot, self.per_head = "b" in reads, "h" in reads
        source = self._rows(ranges) + self._rest(ranges.rest) + self._scores()
        self._module = define(codegen.HELPERS + source, {"tanh": tanh})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_module"), name)

    def __repr__(self) -> str:
        flags = (self.own_keys, self.on_grid, self.starts_at_zero, self.per_slot, self.per_head, self.has_slope)
        return f"{self._module.__name__}{flags}"

    def _ranges(self) -> Ranges:
        mask, grid = self._graphs.mask, self._graphs.grid
        ranges = query_ranges(mask) if self.own_keys else key_ranges(mask)
        if grid is None or mask is None:
            return ranges
        start, stop = self._blockings[self._other].hull(ranges.start, ranges.stop)
        implied = expr.conjuncts(grid.implied)
        rest = without(mask, implied)
        return Ranges(start, expr.where(self._valid(self._own), stop, 0), rest)

    def _valid(self, side: str, length: Expr | None = None) -> Expr:
        index = _INDEX[side]
        within = (index >= 0) & (index < (expr.var(f"{side}_len") if length is None else length))
        if self._graphs.grid is None:
            return within
        return _all(self._blockings[side].inside()) & (expr.TRUE if self._graphs.grid.exact else within)

    def _rows(self, ranges: Ranges) -> str:
        own, other = self._own, self._other
        span = None if self.on_grid else tile_span(ranges, _INDEX[own], expr.var(f"{own}_len"))
        self.has_span = span is not None
        source = (
            "" if span is None else self._function("span", "b, first, last", span, {"first": "first", "last": "last"})
        )
        for name, side in (("own", own), ("other", other)):
            plain = [expr.var(f"{side}_base"), expr.var(f"{side}_lane")]
            source += self._function(f"{name}_tokens", name, self._blockings[side].tokens() if self.on_grid else plain)
            source += self._function(f"{name}_start", "b", expr.var(f"{side}_start"))
        if not (self.own_keys or self.on_grid):
            source += self._function("in_use", "b", [expr.q_start + expr.q_len, *keys_in_use(self._graphs.mask)])
            source += self._function("owns", "b, own", self._graphs.sequences.owns)
        tokens = expr.var("tokens")
        stored = self._valid(own, tokens) if self.on_grid else _INDEX[own] < tokens
        source += self._function(
            "own_stored", "own", stored, {"tokens": f"data.tokens[{self.own_keys:d}].to(tl.int32)"}
        )
        faulty = self._graphs.sequences.faulty & (expr.TRUE if self.own_keys else self._graphs.sequences.owns)
        other_start = expr.var(f"{other}_start")
        row = [ranges.start + other_start, ranges.stop + other_start, self._valid(own), faulty]
        return (
            source
            + self._function("row", "b, own", row)
            + self._function("other_valid", "b, other", self._valid(other))
        )

    def _rest(self, rest: Expr | None) -> str:
        self.planes = 0
        if rest is None:
            return ""
        intervals = tile_intervals(rest)
        terms = {"q": intervals.query_terms, "kv": intervals.key_terms}
        some, every = intervals[2:]
        # Corners of a box of values may overflow where none of its actual pairs does.
        widens = any(part.op in ("add", "sub", "mul") and part.reads for part in expr.walk([some, every]))
        extremes: dict[str, str] = {}
        for name, side in (("own", self._own), ("other", self._other)):
            for n, term in enumerate(terms[side]):
                cast = f"as_float({name}[{{}}])" if term.kind == "float" else f"{name}[{{}}]" + ".to(tl.int64)" * widens
                extremes |= {f"{side}_low{n}": cast.format(2 * n), f"{side}_high{n}": cast.format(2 * n + 1)}
        self.planes, parts = 2 * len(terms[self._other]), [rest]
        if self._graphs.grid is not None:  # A block may hang over the grid's edge.
            extremes |= {"all_valid": f"other[{self.planes}]", "any_valid": f"other[{self.planes + 1}]"}
            some, every = some & (expr.var("any_valid") > 0), every & (expr.var("all_valid") > 0)
            self.planes += 2
            parts = self._graphs.grid.by_axis(rest & self._valid(self._other))
        body, grid = Body(extremes), self._graphs.grid
        return (
            body.function("classify", "data, own, other", _tuple(body.values([some, every])))
            + self._function("pitch", "", expr.lift(1) if grid is None else grid.pitch)
            + self._function("rest", "b, own, other", parts)
            + self._function("own_terms", "b, own", terms[self._own])
            + self._function("other_terms", "b, other", terms[self._other])
        )

    def _scores(self) -> str:
        score, kept, scattered = self._graphs.score, self._graphs.kept, self._graphs.scattered
        self.has_score, self.has_dropout = score is not None, kept is not None
        self.has_slope = score is not None and derivative(score) is not expr.ONE
        source = "" if kept is None else self._function("kept", "b, own, other", kept)
        self.has_scales = self._graphs.scales is not None
        if self._graphs.scales is not None:
            source += self._function("scales", "b, own", self._graphs.scales)
        if score is not None and self._graphs.held is not None:
            (bias,) = (part for part in expr.walk([score]) if part.op == "load" and part.value == self._graphs.held)
            tile = bias  # Where it is all that the score adds, its hidden entries are found once too.
            if score.op == "where" and score.args[1] is expr.HIDDEN and score.args[2] is expr.s + bias:
                tile, score = expr.where(score.args[0], expr.HIDDEN, bias), score.args[2]
            source += self._function("bias", "b, own, other", tile)
            (score,) = expr.rewrite([score], lambda part, _: expr.node("number", "float", -1) if part is bias else None)
        if score is not None:
            source += self._function("score", "b, own, other, s", [score, derivative(score)], {"s": "s"})
        if score is not None and scattered:
            body, found = self._body("b, own, other", {"s": "s"}), []
            for site in sites(score, scattered):
                *indices, weight = body.values(
                    [*self._placed(site.indices, guards=False), *self._placed([site.weight])]
                )
                target = f"targets[{scattered.index(site.slot)}]"
                replica = f"tl.program_id(0) % {target}[1] * {target}[2]"
                found += [f"{codegen.address(f'{target}[0]', indices)} + {replica}", weight]
            source += body.function("sites", "data, b, own, other, s, targets", _tuple(found))
        return source

    def _function(
        self, name: str, parameters: str, results: Expr | Sequence[Expr], given: Mapping[str, str] | None = None
    ) -> str:
        body = self._body(parameters, given or {})
        values = body.values(self._placed([results] if isinstance(results, Expr) else results))
        return body.function(name, f"data, {parameters}", values[0] if isinstance(results, Expr) else _tuple(values))

    def _body(self, parameters: str, given: Mapping[str, str]) -> Body:
        """With the graph's variables defined, as far as these parameters allow."""
        body, names = Body({"b": "b", **given}), parameters.split(", ")
        if "b" in names:
            body.variables |= zip(Sequences._fields, body.values(self._graphs.sequences[:4]), strict=False)
        for name, side in (("own", self._own), ("other", self._other)):
            if name in names:
                start = body.variables.get(f"{side}_start", "0")
                body.variables |= {f"{side}_base": f"{name}.base", f"{side}_lane": f"{name}.lane"}
                body.variables[_INDEX[side].value] = f"{name}.base - {start} + {name}.lane"
                body.variables |= {"h": f"{name}.head"} if side == "q" else {}
        return body

    def _placed(self, roots: Sequence[Expr], *, guards: bool = True) -> list[Expr]:
        """With tokens found on the grid, or else with loads guarded where they would be clamped."""
        changes: dict[Expr, Expr] = {}
        for side, blocking in self._blockings.items():
            changes |= blocking.substitutions(_INDEX[side])
        whole = self._graphs.whole if guards and not self.on_grid else frozenset()

        def change(part: Expr, args: list[Expr]) -> Expr | None:
            if part.op != "load":
                return changes.get(part)
            indices = (
                _GUARDED["j" in old.reads] if old in whole else new for old, new in zip(part.args, args, strict=True)
            )
            return expr.node("load", part.kind, part.value, *indices)

        return expr.rewrite(roots, change)


def _reads(graphs: Iterable[Expr | None]) -> frozenset[str]:
    return frozenset().union(*(graph.reads for graph in graphs if graph is not None))


def _all(conditions: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, expr.TRUE)


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


hooks_for = functools.lru_cache(maxsize=256)(Hooks)
