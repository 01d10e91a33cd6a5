"""From a tile of products, `[own rows, other rows]`, to its scores and weights."""

from __future__ import annotations

import math
import operator

import numpy as np
from cutlass import Float32, cute

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.kernels import Value, Values, masking
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, each, either, fold, select, times
from attnhub.backends.cute.kernels.graph import LOG2_E, Scope
from attnhub.backends.cute.kernels.roles import Owned
from attnhub.backends.cute.kernels.softmax import weights
from attnhub.backends.cute.kernels.steps import Step
from attnhub.backends.cute.static import Static
from attnhub.plugin import Expr, expr

_STEEPEST = 16.0  # slope of a linear score, for each column, at which rounding still does no harm


def rows_scope(own: Owned, work: Work, c: Static) -> Scope:
    """With all that the score and dropout need of the owned rows alone, so that it is not traced at every step."""
    graphs = c.graphs
    at = Scope(
        work.data, graphs, b=own.rows.b, **{graphs.own: own.tokens}, **{} if graphs.own_keys else {"h": own.heads}
    )
    for root in (graphs.score, graphs.kept, graphs.scales and graphs.scales.products):
        at.prepare(root, "sih" if graphs.own_keys else "sj")
    return at


class Entries:
    """A thread's entries of one step. Make it while the step's matmul runs, as its `Mask` takes some working out."""

    def __init__(self, rows: Scope, own: Owned, step: Step, bias: Values | None, c: Static, near: Value = None) -> None:
        self._c, self._bias, self._at = c, bias, rows.given(**masking.columns(step, c))
        self.mask = masking.Mask(rows, own, step, c, near)

    def scaled(self, products: Values, factors: Factors) -> tuple[Values, Values]:
        """With the scales applied, to the products or else to the factor that takes scores to base 2."""
        c, scales = self._c, self._c.graphs.scales
        if scales is None or scales.products is expr.ONE:
            return products, factors.to_log2
        scale = self._at(scales.products)
        if c.shape != "plain" or c.natural:
            return times(products, scale), factors.to_log2
        joined = times(scale, factors.to_log2)
        unfit = cute.arch.vote_any_sync(fold(operator.or_, each(lambda x: x < 1e-30, joined)))  # It must be positive.
        return either(unfit, lambda: times(products, scale), products), each(select, unfit, factors.to_log2, joined)

    def scores(self, products: Values, factors: Factors) -> tuple[Values, Values | None]:
        """Before the mask. With them come their slopes by the products, but for the factor `scale`."""
        c, graphs, s = self._c, self._c.graphs, self._shaped(products, factors)
        slope = each(lambda x: hw.fma(-x, x, 1.0), s) if c.shape == "softcap" and not c.forward else None
        sloped = graphs.slope is not expr.ONE and not c.forward
        if graphs.score is not None:
            scored = self._scoring(graphs.score).given(s=each(operator.mul, s, factors.unit))
            s = each(lambda x, _: x, scored(graphs.score), s)
            if sloped:
                slope = scored(graphs.slope) if slope is None else each(operator.mul, slope, scored(graphs.slope))
        return s, slope

    def attempted(self, products: Values, factors: Factors, to_log2: Values, level: Values) -> Values:
        """The forward pass's weights, for a level in base 2. It may give up on a row, whose weights are then inf.

        A linear score is worked out at the thread's first and last columns, and takes one operation for each other.
        """
        c, graphs = self._c, self._c.graphs
        if graphs.score is None or graphs.bends is None:
            return weights(self.scores(products, factors)[0], LOG2_E if c.natural else to_log2, level, False)
        fixed, ends = masking.fixed(c) * 1.0, self._at.given()(expr.var("kv"))[:, [0, -1]]
        at = self._at.given(kv=ends, s=Float32(0.0))
        first, last = np.hsplit(each(lambda x, _: x, at(graphs.score), ends), 2)
        rise = each(lambda a, b: (b - a) * (LOG2_E / fixed[0, -1]), first, last)
        fits = each(lambda x: cute.math.abs(x) <= _STEEPEST, rise)
        for bend in graphs.bends:
            fits = each(lambda x, a, b: x & ((a < 0) == (b < 0)), fits, *np.hsplit(at(bend), 2))
        start = each(lambda x, a, b: select(x, hw.fma(a, LOG2_E, -b), math.inf), fits, first, level)
        line = each(hw.fma, each(select, fits, rise, 0.0), fixed, start)
        return each(lambda x, y: hw.exp2(hw.fma(x, factors.to_log2, y)), self._shaped(products, factors), line)

    def weights(self, products: Values, factors: Factors, level: Values) -> tuple[Values, Values | None]:
        """For the backward pass, with their slopes."""
        c, (s, slope) = self._c, self.scores(products, factors)
        if c.always_masked:
            p = self.mask.zeroed(weights(s, factors.to_log2, level, c.natural))
        else:
            p = weights(self.mask.hidden(s), factors.to_log2, level, c.natural)
        return p, slope if c.graphs.slope is expr.ONE else each(lambda x, y: select(x == 0.0, 0.0, y), p, slope)

    def drop(self, x: Values) -> Values:
        """Zeroes the entries that dropout does."""
        kept = self._c.graphs.kept
        return x if kept is None else each(select, self._at.given()(kept), x, Float32(0.0))

    def _shaped(self, products: Values, factors: Factors) -> Values:
        s = products if self._c.shape == "plain" else each(operator.mul, products, factors.inner)
        return each(lambda x: hw.approximate("tanh", x), s) if self._c.shape == "softcap" else s

    def _scoring(self, score: Expr) -> Scope:
        """With the step's bias, and with its tokens as floats.

        Adding to one float takes a quarter of the time of adding to an integer and converting each sum.
        """
        graphs, at = self._c.graphs, self._at
        if graphs.bias is not None and self._bias is not None:
            dtype = graphs.arrays[graphs.bias.value].dtype
            entries = (x for pair in self._bias.ravel() for x in hw.unpack(pair, dtype))
            at = at.knowing(graphs.bias, array(entries, 2, -1))
        index = expr.i if graphs.own_keys else expr.j
        as_float, parts = expr.apply("to_float", index), list(expr.walk([score]))
        if as_float not in parts:
            return at
        first, fixed = each(Float32, at.given()(index)[:, :1]), masking.fixed(self._c) // self._c.walked[0].fold * 1.0
        at = at.knowing(as_float, each(operator.add, first, fixed))
        for part in (x for x in parts if x.op == "sub" and as_float in x.args):  # A distance takes one addition too.
            leads = part.args[0] is as_float
            if (other := part.args[leads]).op == "to_float" and other.reads.isdisjoint({index.value, "s"}):
                start = each(operator.sub, *(first, at.given()(other))[:: 1 if leads else -1])
                at = at.knowing(part, each(operator.add if leads else operator.sub, start, fixed))
        return at
