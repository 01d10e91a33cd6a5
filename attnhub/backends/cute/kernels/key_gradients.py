"""dk and dv. A block owns keys and walks over query rows, with the scores transposed so that keys are their rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

import cutlass
from cutlass import Float32

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import Maps, Planes, Residuals, Work
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_item, pull
from attnhub.backends.cute.kernels.exchange import Handover, SharedDq, StepStats
from attnhub.backends.cute.kernels.flow import Var, array, repeat, times
from attnhub.backends.cute.kernels.planner import CLOSES, Step
from attnhub.backends.cute.kernels.roles import Consumer, divide_roles
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.softmax import weights
from attnhub.backends.cute.kernels.transfers import stats_address
from attnhub.backends.cute.static import Static

_Q, _DOUT = 0, 1


def key_gradients(
    maps: Maps, given: Residuals | None, dq: Value, planes: Planes, factors: Factors, work: Work, c: Static
) -> None:
    """It is `given` the residuals only if it is the whole backward pass."""

    def consume(me: Consumer) -> None:
        if c.config.paired:
            cutlass.if_generate(me.group == 0, lambda: _dv(me, factors, work, c), lambda: _dk(me, factors, work, c))
        else:
            stats = None if given is None else lambda step: StepStats(me, given, planes, step, work, c)
            _both(me, SharedDq(me, dq, factors.scale, planes, c) if c.shares_dq else None, stats, factors, work, c)

    divide_roles(consume, maps, work, c)


class _Step:
    """It has two products of an owned tile with a walked one, k with q and v with dout, and what follows from each."""

    def __init__(self, me: Consumer, factors: Factors, c: Static) -> None:
        self._factors, self._c, self._stages = factors, c, (me.first.take(), me.second.take())
        self.taken, self.stats = me.step(self._stages[_Q]), stats_address(me.shared, self._stages[_Q], c)

    def product(self, owned: Values, which: int) -> Values:
        walked = tiles.over_columns(self._c.walked[which], self._stages[which].data)
        return tiles.matmul(owned, walked, self._c.config.step, self._c.dtype)

    def weights(self, products: Values, still_running: int, entries: Entries) -> tuple[Values, Values | None]:
        """And their slopes."""
        level = self._stat(0)
        s, slope = entries.scores(tiles.finish(products, still_running), self._factors)
        return weights(s, self._factors.to_log2, level(), self._c.natural), slope

    def pulls(self, products: Values, entries: Entries) -> Values:
        minus_delta = self._stat(1)
        return pull(tiles.finish(products), minus_delta(), entries, self._factors)

    def add(self, pairs: Values, which: int, total: Var) -> Values:
        walked = tiles.over_rows(self._c.walked[which], self._stages[which].data)
        return tiles.matmul(pairs, walked, total.get(), self._c.dtype)

    def release(self, which: int) -> None:
        hw.arrive(self._stages[which].empty)

    def _stat(self, which: int) -> Callable[[], Values]:
        """Shared memory takes some 400 cycles to answer under a matmul, so this asks at once if registers are free."""
        c, address, step = self._c, self.stats + 8 * (hw.lane() & 3), self._c.config.step

        @functools.cache
        def read() -> Values:
            return array(x for n in range(0, step, 8) for x in hw.load(address, Float32, 2, 4 * (which * step + n)))

        if c.config.paired or (c.d + c.d_v) // 2 + step * 5 // 4 + 24 <= c.config.consumer_registers:
            read()
        return read


def _both(
    me: Consumer,
    dq: SharedDq | None,
    stats: Callable[[Step], StepStats] | None,
    factors: Factors,
    work: Work,
    c: Static,
) -> None:
    with each_item(me) as (stage, own):
        (k, v), at = me.operands(stage), rows_scope(own, work, c)
        dk, dv = Var(tiles.zeros(c.d)), Var(tiles.zeros(c.d_v))
        with repeat() as again:
            step = _Step(me, factors, c)
            me.turns.take()
            s, dp = step.product(k, _Q), step.product(v, _DOUT)
            me.turns.hand_on()

            if stats:
                stats(step.taken).share(step.stats)
            entries = Entries(at, own, step.taken, c)
            p, slope = step.weights(s, 1, entries)
            tiles.settle(p, step.taken.flags)
            ds = tiles.packed(times(times(p, slope), step.pulls(dp, entries)), c.dtype)
            p = tiles.packed(entries.drop(p), c.dtype)
            pooled: Value = dq and dq.offer(ds)

            me.turns.take()
            dv_sum, share, dk_sum = step.add(p, _DOUT, dv), dq and dq.start(stage, pooled), step.add(ds, _Q, dk)
            me.turns.hand_on()
            dv.set(tiles.finish(dv_sum, still_running=1 + c.shares_dq))
            step.release(_DOUT)
            if dq:
                dq.send(tiles.finish(share, still_running=1), step.taken)
            dk.set(tiles.finish(dk_sum))
            step.release(_Q)
            again(step.taken.flags & CLOSES == 0)
        if dq:
            dq.close(stage)
            me.meet()  # Every group reads all of k for dq, and dk is about to take its place.
        me.deliver(stage, own.item, {0: (dk.get(), factors.scale), 1: (dv.get(), factors.kept)})
    if dq:
        hw.wait_until_copied_out()


def _dv(me: Consumer, factors: Factors, work: Work, c: Static) -> None:
    """The first of a pair of groups, which own the same keys as dk and dv would not fit one's registers."""
    handover = Handover(me, c, writes=True)
    with each_item(me) as (stage, own):
        k, at, dv = me.operands(stage)[0], rows_scope(own, work, c), Var(tiles.zeros(c.d_v))
        with repeat() as again:
            step = _Step(me, factors, c)
            s, entries = step.product(k, _Q), Entries(at, own, step.taken, c)
            p, slope = step.weights(s, 0, entries)
            step.release(_Q)
            handover.give(times(p, slope))
            dv.set(tiles.finish(step.add(tiles.packed(entries.drop(p), c.dtype), _DOUT, dv)))
            step.release(_DOUT)
            again(step.taken.flags & CLOSES == 0)
        me.meet()  # dv takes the place of v, which the other group reads.
        me.deliver(stage, own.item, {1: (dv.get(), factors.kept)})


def _dk(me: Consumer, factors: Factors, work: Work, c: Static) -> None:
    handover = Handover(me, c, writes=False)
    with each_item(me) as (stage, own):
        v, at, dk = me.operands(stage)[1], rows_scope(own, work, c), Var(tiles.zeros(c.d))
        with repeat() as again:
            step = _Step(me, factors, c)
            dp, p = step.product(v, _DOUT), handover.take()
            ds = tiles.packed(times(p, step.pulls(dp, Entries(at, own, step.taken, c))), c.dtype)
            step.release(_DOUT)
            dk.set(tiles.finish(step.add(ds, _Q, dk)))
            step.release(_Q)
            again(step.taken.flags & CLOSES == 0)
        me.meet()
        me.deliver(stage, own.item, {0: (dk.get(), factors.scale)})
