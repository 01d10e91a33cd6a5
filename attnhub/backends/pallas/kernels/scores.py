"""From products of q and k to logits: the scale, the cap, the score function, the mask and dropout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from attnhub.backends.pallas.configs import ROWS
from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.machine import Machine
from attnhub.backends.pallas.kernels.operations import Operations
from attnhub.backends.pallas.kernels.tiles import BY_COLUMN, BY_ROW, along_columns, along_rows, entry, full, load
from attnhub.backends.pallas.kernels.walk import Tables
from attnhub.plugin import Expr, Problem, expr

LOG2_E = math.log2(math.e)


class Scoring(NamedTuple):
    """What is compiled in. A kernel's rows are its own tokens: queries, or in the backward pass keys."""

    problem: Problem
    own_keys: bool
    rest: Expr | None  # of the mask, beyond each row's range
    bounded_below: bool  # some range may start past place 0
    ever_partial: bool
    terms: tuple[Expr, ...]  # the nodes that read one side only, which are computed ahead

    @property
    def natural(self) -> bool:
        """A level, such as a row's max or lse, is kept in base 2, so that a weight takes one fused multiply-add.

        That rounds the level and not the score, which for a score function's -1e30 would overflow.
        """
        return self.problem.score is not None

    @property
    def factor(self) -> float:
        """From a logit to its level. It is positive, so the greatest logit has the greatest level."""
        problem = self.problem
        return 1.0 if self.natural else LOG2_E * (problem.softcap or (problem.scale if problem.scale > 0 else 1.0))

    @property
    def boost(self) -> float:
        """Of the weights that dropout keeps."""
        return 1 / (1 - self.problem.dropout.rate) if self.problem.dropout else 1.0

    def weights(self, logits: Value, level: Value) -> Value:
        return self.power(logits - level if self.natural else logits * self.factor - level)

    def power(self, levels: Value) -> Value:
        return jnp.exp2(levels * LOG2_E if self.natural else levels)


class Sources(NamedTuple):
    terms: Sequence[Ref]  # [b, h, tokens], any of which may be 1
    arrays: dict[int, Ref]  # by slot: those that are read entry by entry


class Rows:
    """A consumer's 64 tokens."""

    def __init__(
        self, machine: Machine, scoring: Scoring, tables: Tables, sources: Sources, b: Value, first: Value
    ) -> None:
        self.machine, self.scoring, self.sources, self.b, self.span = machine, scoring, sources, b, pl.ds(first, ROWS)
        self.starts, self.stops = (load(entry(x, b).at[self.span], BY_ROW) for x in (tables.starts, tables.stops))


class Entries:
    """Those rows against `columns` tokens of the other side, for one query head."""

    def __init__(self, rows: Rows, h: Value, place: Value, columns: int) -> None:
        self._rows, self._h, self._place, self._columns = rows, h, place, columns
        self._scoring, self._problem = rows.scoring, rows.scoring.problem

    def logits(self, products: Value, partial: Value, also: Sequence[Expr] = ()) -> tuple[Value, Value, list[Value]]:
        """The logits, the cap's tanh if there is a cap, and the values of `also`, which may read the score."""
        problem, s, tanh, values = self._problem, products, None, []
        if problem.softcap:
            s = tanh = jnp.tanh(s * (problem.scale / problem.softcap))
        if problem.score is not None:
            s, *values = self.evaluate([problem.score, *also], s * (problem.softcap or problem.scale))
        elif not problem.softcap and problem.scale <= 0:
            s = s * problem.scale
        if self._scoring.ever_partial:
            s = lax.cond(partial, self._hide, lambda s: s, s)
        return s, tanh, values

    def undropped(self) -> Value | None:
        dropout = self._problem.dropout
        return None if dropout is None else self.evaluate([dropout.keep])[0]

    def evaluate(self, roots: Sequence[Expr], s: Value | None = None) -> list[Value]:
        rows, known = self._rows, dict(zip(self._scoring.terms, self._rows.sources.terms, strict=True))
        table = Operations(rows.machine, self._problem, rows.sources.arrays, self._columns).table
        values = {expr.s: s}
        for part in expr.walk(roots, lambda part: part not in known):
            if part in known:
                values[part] = self._term(part, known[part])
            elif part is not expr.s:
                lead = () if part.value is None else (part.value,)
                values[part] = table[part.op](*lead, *(values[arg] for arg in part.args))
        return [values[root] for root in roots]

    def _term(self, term: Expr, ref: Ref) -> Value:
        tokens = entry(ref, self._rows.b, self._h)
        if ref.shape[2] == 1:
            x = full(self._columns, tokens[0], ref.dtype)
        elif ("j" in term.reads) == self._scoring.own_keys:
            x = along_rows(load(tokens.at[self._rows.span], BY_ROW), self._columns)
        else:
            x = along_columns(load(tokens.at[pl.ds(self._place, self._columns)], BY_COLUMN))
        return x != 0 if term.kind == "bool" else x

    def _hide(self, s: Value) -> Value:
        # With a thread's part of the column moved to the bound's side, each test is against a constant.
        constant, own = self._rows.machine.column_parts(self._columns)

        def bound(places: Value) -> Any:
            return along_rows(places - self._place, self._columns) - own

        keep = constant < bound(self._rows.stops)
        if self._scoring.bounded_below:
            keep &= constant >= bound(self._rows.starts)
        if self._scoring.rest is not None:
            keep &= self.evaluate([self._scoring.rest])[0]
        return jnp.where(keep, s, -math.inf)
