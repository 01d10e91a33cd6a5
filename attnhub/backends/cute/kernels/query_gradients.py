"""dq, and the stats on the way. A block owns query rows, and walks over the keys that they see."""

from __future__ import annotations

import functools

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import BiasSums, Maps, Planes, Residuals, Work
from attnhub.backends.cute.kernels import Value, Values, bias_gradients, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_item, pull
from attnhub.backends.cute.kernels.flow import Var, each, repeat, times, when
from attnhub.backends.cute.kernels.masking import near_columns
from attnhub.backends.cute.kernels.roles import Consumer, divide_roles
from attnhub.backends.cute.kernels.rows import PADDING
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.stats import LoadedStats
from attnhub.backends.cute.kernels.steps import CLOSES, Step
from attnhub.backends.cute.static import Static


def query_gradients(
    maps: Maps, given: Residuals, planes: Planes, sums: BiasSums | None, factors: Factors, work: Work, c: Static
) -> None:
    def consume(me: Consumer) -> None:
        with each_item(me) as (stage, own):
            rows = each(lambda row: own.item.token * c.fold + row, tiles.own_rows(me.warp))
            used = each(lambda state: state != PADDING, own.rows.state)
            stats = functools.cache(lambda: LoadedStats(given, planes, own.item.slot, own.item.head, rows, c))
            level, minus_delta = (
                functools.cache(lambda: stats().levels(used)),
                functools.cache(lambda: stats().minus_deltas()),
            )
            operands, at, near = me.operands(stage), rows_scope(own, work, c), near_columns(own, work, c)
            add_to_bias = sums and bias_gradients.adder(sums, at, own.item.token + 16 * me.warp, c)

            def step(onto: Values | int) -> tuple[Values, Value]:
                k = me.first.take()
                taken = Step.read(k.note)
                me.turns.take()
                s = tiles.matmul(operands[0], tiles.over_columns(c.walked[0], k.data), c.config.step, c.dtype)
                v = me.second.take()
                dp = tiles.matmul(operands[1], tiles.over_columns(c.walked[1], v.data), c.config.step, c.dtype)
                me.turns.hand_on()

                stats()
                entries = Entries(at, own, taken, me.bias(k), c, near)
                p, slope = entries.weights(tiles.finish(s, still_running=1), factors, level())
                if not add_to_bias:
                    p, slope = times(p, slope), None
                tiles.settle(p, taken.flags)
                dp = tiles.finish(dp)
                hw.arrive(v.empty)
                ds = times(p, pull(dp, minus_delta(), entries, factors))
                if add_to_bias:
                    add_to_bias(ds, taken.token)
                ds = tiles.packed(times(ds, slope), c.dtype)

                me.turns.take()
                summed = tiles.matmul(ds, tiles.over_rows(c.walked[0], k.data), onto, c.dtype)
                me.turns.hand_on()
                summed = tiles.finish(summed)
                hw.arrive(k.empty)
                return summed, taken.flags & CLOSES == 0

            # The first step stands apart, and finds the stats under its matmuls, in the registers that dq will take.
            first, more = step(c.d)
            stats().store(level(), minus_delta())
            dq = Var(first)
            with when(more), repeat() as again:
                summed, more = step(dq.get())
                dq.set(summed)
                again(more)
            me.deliver(stage, own.item, {0: (dq.get(), factors.scale)})

    divide_roles(consume, maps, work, c)
