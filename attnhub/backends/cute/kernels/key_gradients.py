"""dk and dv. A block owns keys and walks over query rows, with the scores transposed so that keys are their rows."""

from __future__ import annotations

from typing import NamedTuple

import cutlass
import numpy as np
from cutlass import Float32

from attnhub.backends.common import Factors
from attnhub.backends.cute.arguments import Maps, Planes, Work
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_item, pull, times
from attnhub.backends.cute.kernels.exchange import Handover, SharedDq
from attnhub.backends.cute.kernels.flow import Var, array, repeat
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.pipeline import Stage
from attnhub.backends.cute.kernels.planner import CLOSES
from attnhub.backends.cute.kernels.roles import Consumer, Owned, divide_roles
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.softmax import weights
from attnhub.backends.cute.kernels.transfers import stats_address
from attnhub.backends.cute.static import Static


def key_gradients(maps: Maps, dq: Value, planes: Planes, factors: Factors, work: Work, c: Static) -> None:
    def consume(me: Consumer) -> None:
        if c.config.paired:
            cutlass.if_generate(me.group == 0, lambda: _dv(me, factors, work, c), lambda: _dk(me, factors, work, c))
        else:
            _both(me, SharedDq(me, dq, planes, c) if c.adds_dq else None, factors, work, c)

    divide_roles(consume, maps, work, c)


class _Step(NamedTuple):
    """One step's two products of an owned tile with a walked one, and what follows from each.

    Where it can, a product starts from its column's stat. Shared memory answers slowly under a matmul, so a stat that
    is read after one costs some 300 cycles.
    """

    q: Stage
    dout: Stage
    entries: Entries
    stats: Value
    factors: Factors
    c: Static

    @staticmethod
    def take(me: Consumer, at: Scope, own: Owned, factors: Factors, c: Static) -> _Step:
        q, dout = me.first.take(), me.second.take()
        stats = stats_address(me.shared, q, c) + 8 * (hw.lane() & 3)
        return _Step(q, dout, Entries(at, own, me.step(q), c), stats, factors, c)

    def scores_from(self) -> Values | int:
        plain = self.c.shape == "plain" and not self.c.natural
        return times(self._stat(0), -hw.approximate("rcp", self.factors.to_log2)) if plain else self.c.config.step

    def pulls_from(self) -> Values | int:
        return self._stat(1) if self.factors.kept is None else self.c.config.step

    def start(self, owned: Values, which: int, onto: Values | int) -> Values:
        return tiles.matmul(owned, tiles.over_columns(self.c.walked[which], self[which].data), onto, self.c.dtype)

    def weights(self, products: Values, onto: Values | int) -> tuple[Values, Values | None]:
        """And their slopes."""
        s, slope = self.entries.scores(products, self.factors)
        return weights(s, self.factors.to_log2, self._stat(0) if isinstance(onto, int) else None, self.c.natural), slope

    def pulls(self, products: Values, onto: Values | int) -> Values:
        return pull(products, self._stat(1), self.entries, self.factors) if isinstance(onto, int) else products

    def add(self, pairs: Values, which: int, total: Var) -> Values:
        return tiles.matmul(pairs, tiles.over_rows(self.c.walked[which], self[which].data), total.get(), self.c.dtype)

    def _stat(self, which: int) -> Values:
        step = self.c.config.step
        found = array(x for n in range(0, step, 8) for x in hw.load(self.stats, Float32, 2, 4 * (which * step + n)))
        return np.stack([found, found])


def _both(me: Consumer, dq: SharedDq | None, factors: Factors, work: Work, c: Static) -> None:
    with each_item(me) as (stage, own):
        (k, v), at = me.operands(stage), rows_scope(own, work, c)
        dk, dv = Var(tiles.zeros(c.d)), Var(tiles.zeros(c.d_v))
        with repeat() as again:
            step = _Step.take(me, at, own, factors, c)
            s_from, dp_from = tiles.ready(step.scores_from(), step.pulls_from())
            me.turns.take()
            s, dp = step.start(k, 0, s_from), step.start(v, 1, dp_from)
            me.turns.hand_on()

            p, slope = step.weights(tiles.finish(s, still_running=1), s_from)
            tiles.settle(p, step.entries.step.flags)
            ds = tiles.packed(times(times(p, slope), step.pulls(tiles.finish(dp), dp_from)), c.dtype)
            p = tiles.packed(step.entries.drop(p), c.dtype)
            pooled = dq and dq.offer(ds)

            me.turns.take()
            dv_sum, share, dk_sum = step.add(p, 1, dv), dq and dq.start(stage, pooled), step.add(ds, 0, dk)
            me.turns.hand_on()
            dv.set(tiles.finish(dv_sum, still_running=1 + c.adds_dq))
            hw.arrive(step.dout.empty)
            if dq:
                dq.send(tiles.finish(share, still_running=1), step.entries.step)
            dk.set(tiles.finish(dk_sum))
            hw.arrive(step.q.empty)
            again(step.entries.step.flags & CLOSES == 0)
        if dq:
            dq.close(stage)
            me.meet()  # Every group reads all of k for dq, and dk is about to take its place.
        me.deliver(stage, own.item, {0: times(dk.get(), factors.scale), 1: times(dv.get(), factors.kept)})
    if dq:
        hw.wait_until_copied_out()


def _dv(me: Consumer, factors: Factors, work: Work, c: Static) -> None:
    """The first of a pair of groups, which own the same keys as dk and dv would not fit one's registers."""
    handover = Handover(me, c, writes=True)
    with each_item(me) as (stage, own):
        k, at, dv = me.operands(stage)[0], rows_scope(own, work, c), Var(tiles.zeros(c.d_v))
        with repeat() as again:
            step = _Step.take(me, at, own, factors, c)
            s_from = step.scores_from()
            p, slope = step.weights(tiles.finish(step.start(k, 0, s_from)), s_from)
            hw.arrive(step.q.empty)
            handover.give(times(p, slope))
            dv.set(tiles.finish(step.add(tiles.packed(step.entries.drop(p), c.dtype), 1, dv)))
            hw.arrive(step.dout.empty)
            again(step.entries.step.flags & CLOSES == 0)
        me.meet()  # dv takes the place of v, which the other group reads.
        me.deliver(stage, own.item, {1: times(dv.get(), factors.kept)})


def _dk(me: Consumer, factors: Factors, work: Work, c: Static) -> None:
    handover = Handover(me, c, writes=False)
    with each_item(me) as (stage, own):
        v, at, dk = me.operands(stage)[1], rows_scope(own, work, c), Var(tiles.zeros(c.d))
        with repeat() as again:
            step = _Step.take(me, at, own, factors, c)
            dp_from = step.pulls_from()
            dp = step.start(v, 1, dp_from)
            p = handover.take()
            ds = tiles.packed(times(p, step.pulls(tiles.finish(dp), dp_from)), c.dtype)
            hw.arrive(step.dout.empty)
            dk.set(tiles.finish(step.add(ds, 0, dk)))
            hw.arrive(step.q.empty)
            again(step.entries.step.flags & CLOSES == 0)
        me.meet()
        me.deliver(stage, own.item, {0: times(dk.get(), factors.scale)})
