"""The running softmax. Exponentials are in base 2, which is what the hardware has.

A level, such as a row's max or lse, is kept in base 2, so that a weight takes one fused multiply-add. That rounds the
level and not the score, which for a score function's -1e30 would overflow. So with `natural`, levels stay as they are.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32, cute

from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, each, fold, select, times, when
from attnhub.backends.cute.kernels.graph import LOG2_E
from attnhub.backends.cute.kernels.masking import Mask
from attnhub.backends.cute.static import Static

_SLACK = 5.0  # by which a row's max may outgrow its level before the sums are rescaled
_LARGEST = {"float16": 2.0**13, "bfloat16": 2.0**40}  # that a thread's weights of one step may add up to
_SMALL = 1024.0  # A natural level within so much of 0 is rounded to base 2 without harm.
_LACKING, _GROWN = 1, 2  # why a warp is wary of its levels


def level_of(s: Value, to_log2: Value, natural: bool) -> Value:
    return s if natural else s * to_log2


def weights(s: Values, to_log2: Value, level: Values, natural: bool) -> Values:
    if natural:
        return each(lambda x, shift: hw.exp2((x - shift) * LOG2_E), s, level)
    return each(lambda x, factor, shift: hw.exp2(hw.fma(x, factor, shift)), s, to_log2, each(operator.neg, level))


def over_rows(function: Callable[[Value, Value], Value], x: Values, chains: int = 2) -> Values:
    """Within the thread."""
    return array((fold(function, row, chains) for row in x), -1, 1)


def over_quad(function: Callable[[Value, Value], Value], x: Values) -> Values:
    """Over the four threads that share a row."""
    for distance in (1, 2):
        x = each(lambda own, distance=distance: function(own, cute.arch.shuffle_sync_bfly(own, distance)), x)
    return x


class Softmax:
    """For a thread's two rows. It keeps its own columns' share of the sums.

    A level need not be the max, as long as it is some score of the row and no weight grows large. Finding the max takes
    a quarter of the softmax's time, so a step first tries the level that it has, and starts over if the weights show
    that to be too low. It looks first where a row has no level yet or has just outgrown one. bfloat16 has room for
    weights so large that the max of a few scores will do for a first level.
    """

    def __init__(self, c: Static) -> None:
        self._c, self._natural, self._wary = c, c.natural, Var(Int32(_LACKING))
        self._level, self._peak, self._shift, self._sum = (
            Var(array([Float32(x)] * 2, 2, 1)) for x in (-math.inf, -math.inf, 0.0, 0.0)
        )

    def absorb(
        self,
        scores: Callable[[], Values],
        attempted: Callable[[Values], Values],
        mask: Mask,
        to_log2: Value,
        keep: Callable[[Values], None],
    ) -> tuple[Values, Value]:
        """Hands the weights to `keep`. Gives the factor that brings earlier ones to their scale, and if it is not 1."""
        rescale, grew = Var(array([Float32(1.0)] * 2, 2, 1)), Var(Int32(0))
        sums, looks = Var(self._sum.get()), Var(self._wary.get())

        def take(p: Values) -> Values:
            keep(p)
            sums.set(over_rows(operator.add, p))
            return sums.get()

        def attempt(masked: bool) -> None:
            p = attempted(times(self._shift.get(), LOG2_E if self._natural else None))
            looks.set(_any(each(lambda x: x > _LARGEST[self._c.dtype], take(mask.zeroed(p) if masked else p))))

        if self._c.dtype == "bfloat16" and not self._natural:
            with when(self._wary.get() == _LACKING):
                level, sampled = self._level.get(), self._highest(mask.sample(scores()), to_log2)
                self._set(each(lambda x, y: select(x == -math.inf, y, x), level, sampled))
                lacking = each(self._unfit, self._level.get())
                self._wary.set(_any(lacking))
                looks.set(_any(each(operator.and_, lacking, mask.may_see())))
        if self._c.always_masked:
            with when(looks.get() == 0):
                attempt(True)
        elif self._natural:  # A third copy of a score function would take long to compile.
            looks.set(select(mask.needed, 1, looks.get()))
            with when(looks.get() == 0):
                attempt(False)
        else:
            with when(looks.get() == 0):
                cutlass.if_generate(mask.needed, lambda: attempt(True), lambda: attempt(False))
        with when(looks.get() != 0):
            s = mask.hidden(scores())
            old, new = self._level.get(), self._highest(s, to_log2)
            grows = each(lambda a, b: b > a + _SLACK, old, new)
            rescale.set(self._move_to(each(select, grows, new, old)))
            take(weights(s, to_log2, self._shift.get(), self._natural))
            grew.set(_any(each(lambda x, level: x & (level != -math.inf), grows, old)))
            self._wary.set(select(grew.get() != 0, _GROWN, Int32(_any(each(self._unfit, self._level.get())))))
        self._sum.set(each(hw.fma, self._sum.get(), rescale.get(), sums.get()))
        return rescale.get(), grew.get() != 0

    def absorb_for_fp8(self, s: Values, to_log2: Values, keep: Callable[[Values], None]) -> Values:
        """Likewise, with a level that gives each step's own max a weight of 256. It only gives the factor.

        By the row's max, the weights of a long tail would round to 0. A step 2^-40 below that no longer matters.
        """
        bit, highest = 1 / LOG2_E if self._natural else 1.0, self._highest(s, to_log2)
        self._peak.set(each(cute.arch.fmax, self._peak.get(), highest))
        level = each(lambda x, peak: cute.arch.fmax(x, peak - 40 * bit) - 8 * bit, highest, self._peak.get())
        rescale = self._move_to(level)
        p = weights(s, to_log2, self._shift.get(), self._natural)
        keep(p)
        self._sum.set(each(hw.fma, self._sum.get(), rescale, over_rows(operator.add, p)))
        return rescale

    def _unfit(self, level: Value) -> Value:
        """For a step that does not look first."""
        return cute.math.abs(level) > _SMALL if self._natural else level == -math.inf

    def _highest(self, s: Values, to_log2: Values) -> Values:
        row_max = over_quad(cute.arch.fmax, over_rows(cute.arch.fmax, s, chains=4))
        return each(level_of, row_max, to_log2, self._natural)

    def finish(self, sink: Values | None) -> tuple[Values, Values]:
        """The factor that normalises the weights, and lse: 0 and -inf for a row with no key. Then it starts again."""
        total, share = over_quad(operator.add, self._sum.get()), Float32(1.0)
        if sink is not None:
            sink = each(level_of, sink, LOG2_E, self._natural)
            share = self._move_to(each(cute.arch.fmax, self._level.get(), sink))
            total = each(hw.fma, total, share, weights(sink, 1.0, self._shift.get(), self._natural))
        unit = 1.0 if self._natural else 1 / LOG2_E
        lse = each(lambda level, x: level * unit + hw.approximate("lg2", x) * (1 / LOG2_E), self._level.get(), total)
        self._level.set(-math.inf)
        self._peak.set(-math.inf)
        self._sum.set(0.0)
        self._wary.set(_LACKING)
        return each(lambda x, y: select(x == 0.0, 0.0, y * hw.approximate("rcp", x)), total, share), lse

    def _move_to(self, level: Values) -> Values:
        old = self._level.get()
        self._set(level)
        return weights(old, 1.0, self._shift.get(), self._natural)

    def _set(self, level: Values) -> None:
        self._level.set(level)
        self._shift.set(each(lambda x: select(x == -math.inf, 0.0, x), level))  # With no key, -inf - -inf is NaN.


def _any(x: Values) -> Value:
    """In the whole warp."""
    return cute.arch.vote_any_sync(fold(operator.or_, x))
