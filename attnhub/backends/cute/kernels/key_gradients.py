"""dk and dv. A block owns keys and walks over query rows, with the scores transposed so that keys are their rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import Maps, Planes, Residuals, Scratch, Work
from attnhub.backends.cute.kernels import Value, Values, strips, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_item, pull
from attnhub.backends.cute.kernels.chain_dq import Helped, help_with_dq
from attnhub.backends.cute.kernels.flow import Var, array, repeat, times
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.handover import Handover
from attnhub.backends.cute.kernels.masking import near_columns
from attnhub.backends.cute.kernels.pipeline import Stage
from attnhub.backends.cute.kernels.roles import Consumer, Owned, divide_roles
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.shared_dq import SharedDq, Target
from attnhub.backends.cute.kernels.step_stats import StepStats
from attnhub.backends.cute.kernels.steps import CLOSES, IDLE, Step
from attnhub.backends.cute.kernels.transfers import stats_address
from attnhub.backends.cute.static import Static

_Q, _DOUT = 0, 1
_LEVEL, _DELTA = 0, 1


def key_gradients(
    maps: Maps,
    given: Residuals | None,
    dq: Value,
    scratch: Scratch | None,
    planes: Planes,
    factors: Factors,
    work: Work,
    c: Static,
) -> None:
    """It is `given` the residuals only if it is the whole backward pass."""
    stats = None if given is None else StepStats(given, planes, work, c)

    def consume(me: Consumer) -> None:
        if c.config.paired:
            cutlass.if_generate(me.group == 0, lambda: _dv(me, factors, work, c), lambda: _dk(me, factors, work, c))
        elif c.shares_dq and not c.config.chained:
            _both(me, SharedDq(me, Target(dq, planes, factors.scale), c), stats, factors, work, c)
        else:
            _both(me, None, None, factors, work, c)

    helper = functools.partial(help_with_dq, dq=dq, scale=factors.scale, scratch=scratch, c=c)
    divide_roles(consume, maps, work, c, [helper] if stats is None else [helper, stats.help])


class _Step:
    """It has two products of an owned tile with a walked one, k with q and v with dout, and what follows from each."""

    def __init__(self, me: Consumer, c: Static) -> None:
        if c.config.stats_helper:
            hw.wait(me.first.next.ready, me.first.phase.get())
        self._me, self._c, self.stages = me, c, (me.first.take(), me.second.take())
        self.taken, self.stats = Step.read(self.stages[_Q].note), stats_address(me.shared, self.stages[_Q], c)

    def stat(self, which: int, *, most: bool = False) -> Callable[[], Values]:
        """Shared memory takes some 400 cycles to answer under a matmul, so this asks at once for what has registers."""
        c, address, step = self._c, self.stats + 8 * (hw.lane() & 3), self._c.config.step
        tight = c.config.producer == 24 and not c.config.chained  # There, a spilled address costs less than the wait.
        spare = c.config.consumer_registers - c.registers + 8 * tight
        early = step if c.config.paired or most else min(max(spare, 0) // 2 * 8, step)

        def read(start: int, stop: int) -> list[Value]:
            places = (strips.stats_place(n, c) for n in range(start, stop, 8))
            return [
                x
                for own, n in places
                for x in hw.load(address + 4 * own, Float32, 2, which * c.stats_bytes // 2 + 4 * n)
            ]

        first = read(0, early)
        return lambda: array(first + read(early, step))

    def product(self, owned: Values, which: int) -> Values:
        walked = tiles.over_columns(self._c.walked[which], self.stages[which].data)
        return tiles.matmul(owned, walked, self._c.config.step, self._c.dtype)

    def entries(self, at: Scope, own: Owned, near: Value = None) -> Entries:
        return Entries(at, own, self.taken, self._me.bias(self.stages[_Q]), self._c, near)

    def add(self, pairs: Values, which: int, total: Var) -> Values:
        walked = tiles.over_rows(self._c.walked[which], self.stages[which].data)
        return tiles.matmul(pairs, walked, total.get(), self._c.dtype)

    def release(self, which: int) -> None:
        hw.arrive(self.stages[which].empty)


def _both(
    me: Consumer,
    dq: SharedDq | None,
    stats: StepStats | None,
    factors: Factors,
    work: Work,
    c: Static,
) -> None:
    helped = Helped(me, c) if c.config.chained else None

    def take(step: _Step, stage: Stage, own: Owned, at: Scope, near: Value, sums: tuple[Var, Var]) -> None:
        (k, v), (dk, dv) = me.operands(stage), sums
        if not stats:
            level = step.stat(_LEVEL)
        me.turns.take()
        s, dp = step.product(k, _Q), step.product(v, _DOUT)
        me.turns.hand_on()

        if stats:
            first = 8 * me.warp + (hw.lane() >> 2)
            rows = array(first + n for n in range(0, c.config.step, 32 * c.config.groups))
            stats.share(step.taken, rows, step.stats, step.stages[_DOUT].data)
            me.meet()
            level = step.stat(_LEVEL)
        entries = step.entries(at, own, near)
        p, slope = entries.weights(tiles.finish(s, still_running=1), factors, level())
        minus_delta = step.stat(_DELTA, most=True)
        tiles.settle(p, step.taken.flags)
        ds = tiles.packed(times(times(p, slope), pull(tiles.finish(dp), minus_delta(), entries, factors)), c.dtype)
        p = tiles.packed(entries.drop(p), c.dtype)
        if dq:
            dq.offer(ds)
        if helped:
            helped.offer(ds)

        me.turns.take()
        dv_sum, share, dk_sum = step.add(p, _DOUT, dv), dq and dq.start(stage), step.add(ds, _Q, dk)
        me.turns.hand_on()
        if helped:
            helped.announce()
        dv.set(tiles.finish(dv_sum, still_running=2 if dq else 1))
        step.release(_DOUT)
        if dq:
            dq.stage(tiles.finish(share, still_running=1))
        dk.set(tiles.finish(dk_sum))
        step.release(_Q)
        if dq:
            dq.send(step.taken)

    def sit_out(step: _Step) -> None:
        for _ in range(2):
            me.turns.take()
            me.turns.hand_on()
        if helped:
            helped.offer(array([Int32(0)] * (c.config.step // 4), 2, -1))
            helped.announce()
        step.release(_DOUT)
        step.release(_Q)

    with each_item(me) as (stage, own):
        at, near = rows_scope(own, work, c), near_columns(own, work, c)
        dk, dv = Var(tiles.zeros(c.d)), Var(tiles.zeros(c.d_v))
        with repeat() as again:
            step = _Step(me, c)
            busy = functools.partial(take, step, stage, own, at, near, (dk, dv))
            if c.idles:
                cutlass.if_generate(step.taken.flags & IDLE << me.group == 0, busy, functools.partial(sit_out, step))
            else:
                busy()
            again(step.taken.flags & CLOSES == 0)
        if dq:
            dq.close(stage)
        if helped and not c.direct:
            helped.close()
        me.deliver(stage, own.item, {0: (dk.get(), factors.scale), 1: (dv.get(), factors.kept)})
    if dq:
        hw.wait_until_copied_out()


def _dv(me: Consumer, factors: Factors, work: Work, c: Static) -> None:
    """The first of a pair of groups, which own the same keys as dk and dv would not fit one's registers."""
    handover = Handover(me, c, writes=True)
    with each_item(me) as (stage, own):
        k, at, dv = me.operands(stage)[0], rows_scope(own, work, c), Var(tiles.zeros(c.d_v))
        with repeat() as again:
            step = _Step(me, c)
            level, s, entries = step.stat(_LEVEL), step.product(k, _Q), step.entries(at, own)
            p, slope = entries.weights(tiles.finish(s), factors, level())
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
            step = _Step(me, c)
            minus_delta, dp, p = step.stat(_DELTA), step.product(v, _DOUT), handover.take()
            ds = tiles.packed(
                times(p, pull(tiles.finish(dp), minus_delta(), Entries(at, own, step.taken, None, c), factors)), c.dtype
            )
            step.release(_DOUT)
            dk.set(tiles.finish(step.add(ds, _Q, dk)))
            step.release(_Q)
            again(step.taken.flags & CLOSES == 0)
        me.meet()
        me.deliver(stage, own.item, {0: (dk.get(), factors.scale)})
