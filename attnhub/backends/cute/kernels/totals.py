"""The forward pass's sum of p @ v over an item's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable

from cutlass import Float32

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, each, times, when
from attnhub.backends.cute.kernels.scores import Entries
from attnhub.backends.cute.kernels.softmax import Softmax
from attnhub.backends.cute.static import Static


class Total:
    """The tensor cores add it up themselves. A round calls the methods in order."""

    def __init__(self, softmax: Softmax, c: Static) -> None:
        self._softmax, self._c, self.values = softmax, c, Var(tiles.zeros(c.d_v))

    def start(self, p: Values, v: Value, adds: Value) -> Values:
        return tiles.matmul(p, tiles.over_rows(self._c.multiplied[1], v), self.values.get(), self._c.dtype, adds)

    def weigh(self, entries: Entries, s: Values, factors: Factors, keep: Callable[[Values], None]) -> None:
        """The next step's scores."""
        s, to_log2 = entries.scaled(s, factors)
        attempted = functools.partial(entries.attempted, s, factors, to_log2)
        self._rescale, self._grew = self._softmax.absorb(
            lambda: entries.scores(s, factors)[0], attempted, entries.mask, to_log2, keep
        )

    def finish(self, product: Values) -> None:
        self.values.set(product)

    def move_on(self, delivered: Value) -> None:
        with when(self._grew):
            self.values.set(times(self.values.get(), self._rescale))


class Fp8Total(Total):
    """Their fp8 sums keep only some 14 bits, so each step's starts from 0."""

    def __init__(self, softmax: Softmax, c: Static) -> None:
        super().__init__(softmax, c)
        self._pending = Var(array([Float32(0.0)] * 2, 2, 1))  # the factor that goes with the product in flight

    def start(self, p: Values, v: Value, adds: Value) -> Values:
        return tiles.matmul(p, tiles.over_columns(self._c.multiplied[1], v), self._c.d_v, self._c.dtype)

    def weigh(self, entries: Entries, s: Values, factors: Factors, keep: Callable[[Values], None]) -> None:
        s, to_log2 = entries.scaled(s, factors)
        self._rescale = self._softmax.absorb_for_fp8(entries.mask.hidden(entries.scores(s, factors)[0]), to_log2, keep)

    def finish(self, product: Values) -> None:
        self.values.set(each(hw.fma, self.values.get(), self._pending.get(), product))

    def move_on(self, delivered: Value) -> None:
        self._pending.set(self._rescale)
        with when(delivered):  # A factor of 0 would keep a NaN.
            self.values.set(0.0)
