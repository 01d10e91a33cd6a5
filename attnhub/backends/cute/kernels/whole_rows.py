"""The whole backward pass, for a block whose keys are all that its steps' queries see.

Queries are the rows, so a group has a row's every weight. It finds delta as their sum with dp, and never reads out. Its
dq is final. A crew of groups takes the steps in turn, and hands each one's p and ds to `key_sums.py`.
"""

from __future__ import annotations

import functools
import operator

from cutlass import Float32, Int32

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import Maps, Planes, Work
from attnhub.backends.cute.blocks import GROUP
from attnhub.backends.cute.kernels import Value, Values, tiles, transfers
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_stage, send_dq, stage_dq
from attnhub.backends.cute.kernels.flow import Var, array, each, repeat, select, times, when
from attnhub.backends.cute.kernels.key_sums import sum_for_keys
from attnhub.backends.cute.kernels.pipeline import Stage
from attnhub.backends.cute.kernels.roles import Consumer, divide_roles
from attnhub.backends.cute.kernels.rows import PADDING
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.softmax import over_rows
from attnhub.backends.cute.kernels.stats import Stats
from attnhub.backends.cute.kernels.steps import CLOSES, COUNTS, PARTIAL, REST, Item, Step
from attnhub.backends.cute.static import Static


def whole_rows(
    maps: Maps, stats: Value | None, dq: Value, planes: Planes, factors: Factors, work: Work, c: Static
) -> None:
    """The `stats` are wanted only for the gradients of sinks."""
    by_queries, size = c.by_queries, c.config.rows
    assert by_queries is not None

    def take(me: Consumer, outbox: _Outbox, keys: Step, stages: list[Stage], step: Step) -> None:
        def product(n: int) -> Values:
            walked, owned = stages[1 + n].data, transfers.own_addresses(stages[0], c)[n]
            operands = tiles.over_columns(c.walked[n], walked), tiles.over_columns(c.own[n], owned)
            return tiles.matmul(*operands, size, c.dtype)

        lanes, fetched = tiles.own_rows(me.warp), transfers.stats_address(me.shared, stages[1], c)
        lse, dlse = (
            Float32(0.0) if x is None else each(lambda row, n=n: hw.load(fetched + 4 * row, Float32, 1, n)[0], lanes)
            for n, x in zip((0, 4 * c.config.step), maps.stats, strict=True)
        )
        s, dp = product(0), None if c.config.serial else product(1)
        own = me.owned(Item(*step))
        found = Stats(stats, planes, step.slot, step.head, each(operator.add, lanes, step.token * c.fold), c)
        level = found.levels_from(lse, each(lambda state: state != PADDING, own.rows.state))
        entries = Entries(rows_scope(own, work, by_queries), own, keys, me.bias(stages[1]), by_queries)
        outbox.make_room()

        p, slope = entries.weights(tiles.finish(s, still_running=int(dp is not None)), factors, level)
        pairs = tiles.packed(entries.drop(p), c.dtype)
        if dp is None:  # The weights wait for dp in half the registers.
            tiles.settle(pairs, step.flags)
            dp = product(1)
        outbox.offer_p(pairs)
        dp = entries.drop(times(tiles.finish(dp), factors.kept))
        shares = _dots(_unpacked(pairs, c) if c.config.serial else p, dp)
        minus_delta = found.minus_deltas_from(dlse, shares)
        if c.config.serial:  # Without the factor, ptxas would hold on to them unpacked.
            p = _unpacked(times(pairs, tiles.unseen_one(step.flags)), c)
        ds = tiles.packed(times(times(p, slope), each(operator.add, dp, minus_delta)), c.dtype)
        outbox.write_ds(ds)
        summed = tiles.matmul(ds, tiles.over_rows(c.own[0], stages[0].data), c.d, c.dtype)
        outbox.finish(summed, factors.scale, dq, step)
        found.store(level, minus_delta)

    def consume(me: Consumer) -> None:
        outbox, turn = _Outbox(me, c), Var(Int32(0))
        with each_stage(me.own) as (stage, item):
            with repeat() as again:
                stages = [stage, me.first.take(), me.second.take()]
                step = Step.read(stages[1].note)
                with when(c.config.crew == 1 or turn.get() == me.group):
                    take(me, outbox, _keys(item, step), stages, step)
                turn.set(select(turn.get() == c.config.crew - 1, 0, turn.get() + 1))
                hw.arrive(stages[1].empty)
                again(step.flags & CLOSES == 0)
            hw.arrive(stage.empty if c.direct else stage.ready)
        hw.wait_until_copied_out()

    helper = functools.partial(sum_for_keys, maps=maps, factors=factors, work=work, c=c)
    divide_roles(consume, maps, work, c, [helper])


class _Outbox:
    """A group's two buffers. That of p serves next for dq on its way out. A step calls the methods in order."""

    def __init__(self, me: Consumer, c: Static) -> None:
        self._me, self._c, self._phase = me, c, Var(Int32(0))
        self._p, self._ds = (Stage(me.shared.exchanged, 2 * me.group + n) for n in range(2))

    def make_room(self) -> None:
        hw.wait_until_copied_out()
        hw.sync(1 + self._me.group, GROUP)

    def offer_p(self, pairs: Values) -> None:
        tiles.write(self._c.exchanged, self._p.data, self._me.warp, pairs)
        hw.publish()
        hw.arrive(self._p.full)
        hw.wait(self._ds.empty, self._phase.get() ^ 1)

    def write_ds(self, pairs: Values) -> None:
        tiles.write(self._c.exchanged, self._ds.data, self._me.warp, pairs)

    def finish(self, running: Values, scale: Value, dq: Value, step: Step) -> None:
        """ds is announced only now, so that it also says that the step has done with k."""
        c, warp = self._c, self._me.warp
        hw.wait(self._p.empty, self._phase.get())
        self._phase.set(self._phase.get() ^ 1)
        staged = self._p.data + warp * c.dq_strip.size
        stage_dq(staged, tiles.finish(running), scale, c)
        hw.arrive(self._ds.full)
        with when(step.has(COUNTS)):
            send_dq(staged, dq, step, warp, c)


def _keys(item: Item, step: Step) -> Step:
    """The planner has solved the mask for the other side, which may draw the line between range and rest elsewhere."""
    return Step(*item[:3], select(step.has(PARTIAL | REST), PARTIAL | REST, 0))


def _unpacked(pairs: Values, c: Static) -> Values:
    return array((x for pair in pairs.ravel() for x in hw.unpack(pair, c.dtype)), 2, -1)


def _dots(a: Values, b: Values) -> Values:
    """Of each row, within the thread."""
    sums = each(operator.mul, a[:, :4], b[:, :4])
    for n in range(4, a.shape[1], 4):
        sums = each(hw.fma, a[:, n : n + 4], b[:, n : n + 4], sums)
    return over_rows(operator.add, sums)
