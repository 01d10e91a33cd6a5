"""dq, and the stats on the way. A block owns query rows, and walks over the keys that they see."""

from __future__ import annotations

from attnhub.backends.common import Factors
from attnhub.backends.cute.arguments import Maps, Planes, Residuals, Work
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels import stats, tiles
from attnhub.backends.cute.kernels.backward import each_item, pull, times
from attnhub.backends.cute.kernels.flow import Var, each, repeat
from attnhub.backends.cute.kernels.planner import CLOSES
from attnhub.backends.cute.kernels.roles import Consumer, divide_roles
from attnhub.backends.cute.kernels.rows import PADDING
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.softmax import weights
from attnhub.backends.cute.static import Static


def query_gradients(maps: Maps, given: Residuals, planes: Planes, factors: Factors, work: Work, c: Static) -> None:
    def consume(me: Consumer) -> None:
        with each_item(me) as (stage, own):
            rows = each(lambda row: own.item.token * c.fold + row, tiles.own_rows(me.warp))
            used = each(lambda state: state != PADDING, own.rows.state)
            level, minus_delta = stats.stats_of(given, planes, own.item.slot, own.item.head, rows, used, c)
            (q, dout), at, dq = me.operands(stage), rows_scope(own, work, c), Var(tiles.zeros(c.d))
            with repeat() as again:
                k = me.first.take()
                entries = Entries(at, own, me.step(k), c)
                me.turns.take()
                s = tiles.matmul(q, tiles.over_columns(c.walked[0], k.data), c.config.step, c.dtype)
                v = me.second.take()
                dp = tiles.matmul(dout, tiles.over_columns(c.walked[1], v.data), c.config.step, c.dtype)
                me.turns.hand_on()

                s, slope = entries.scores(tiles.finish(s, still_running=1), factors)
                p = times(weights(s, factors.to_log2, level, c.natural), slope)
                tiles.settle(p, entries.step.flags)
                dp = tiles.finish(dp)
                hw.arrive(v.empty)
                ds = tiles.packed(times(p, pull(dp, minus_delta, entries, factors)), c.dtype)

                me.turns.take()
                summed = tiles.matmul(ds, tiles.over_rows(c.walked[0], k.data), dq.get(), c.dtype)
                me.turns.hand_on()
                dq.set(tiles.finish(summed))
                hw.arrive(k.empty)
                again(entries.step.flags & CLOSES == 0)
            me.deliver(stage, own.item, {0: times(dq.get(), factors.scale)})

    divide_roles(consume, maps, work, c, lambda item: stats.prefetch(given, planes, item, c))
