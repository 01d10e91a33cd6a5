"""The forward pass. A block owns query rows, and walks over the keys that they see.

In its turn a group starts this step's q @ k and the last step's p @ v. Two groups take the softmax while the second
runs. Three or more are `serial`: each waits for both, and needs no second set of registers for p. The loop does not
stop between items: the last p @ v of one goes with the first q @ k of the next. So the first round has no p, and a
last round has no q.
"""

from __future__ import annotations

import math
import operator

import numpy as np
from cutlass import Float32, Int32

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import Maps, Tokens, Work
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, each, repeat, select, times, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.jobs import Delivery
from attnhub.backends.cute.kernels.masking import near_columns
from attnhub.backends.cute.kernels.pipeline import Stage
from attnhub.backends.cute.kernels.roles import Consumer, Owned, divide_roles
from attnhub.backends.cute.kernels.rows import FAULTY, VALID, Rows
from attnhub.backends.cute.kernels.scores import Entries, rows_scope
from attnhub.backends.cute.kernels.softmax import Softmax
from attnhub.backends.cute.kernels.steps import CLOSES, DONE, LOST, OPENS, Item, Step
from attnhub.backends.cute.kernels.totals import Fp8Total, Total
from attnhub.backends.cute.static import Static


def forward(maps: Maps, lse: Tokens | None, factors: Factors, work: Work, c: Static) -> None:
    divide_roles(lambda me: _consume(me, lse, factors, work, c), maps, work, c)


class _Current:
    """The item whose keys are being walked."""

    def __init__(self, me: Consumer, work: Work, c: Static) -> None:
        self._me, self._work, self._c, self.near = me, work, c, Var(Int32(0)) if c.config.strip else None
        self._n, self._item = Var(Int32(0)), Var(array([Int32(0)] * 4))
        self._rows = Var(array([Int32(0)] * 8, 4, 2, 1))

    def open(self) -> None:
        stage = self._me.own.take()
        own = self._me.owned(Item.read(stage.note))
        self._n.set(stage.n)
        self._item.set(array(own.item))
        self._rows.set(np.stack([each(lambda x, _: x, field, own.tokens) for field in own.rows]))
        if self.near:
            self.near.set(near_columns(own, self._work, self._c))

    @property
    def stage(self) -> Stage:
        return Stage(self._me.shared.own, self._n.get())

    @property
    def q(self) -> Values:
        return self._me.operands(self.stage)[0]

    @property
    def owned(self) -> Owned:
        item, rows = Item(*self._item.get()), Rows(*self._rows.get())
        return self._me.owned(item, rows if self._c.graphs.packed else rows._replace(b=item.slot))


def _consume(me: Consumer, lse: Tokens | None, factors: Factors, work: Work, c: Static) -> None:
    current, softmax, words = _Current(me, work, c), Softmax(c), c.config.step // 4 >> c.fp8
    total, p = (Fp8Total if c.fp8 else Total)(softmax, c), Var(array([Int32(0)] * words, 2, -1))
    before = Var(Int32(CLOSES | DONE))  # the last step's flags. As there was none, it has nothing to deliver.
    closed, normal = Var(array([Int32(0)] * 5)), Var(array([Float32(0.0)] * 2, 2, 1))

    def add() -> tuple[Stage, Values]:
        v = me.second.take()
        return v, total.start(p.get(), v.data, before.get() & OPENS == 0)

    def delivers() -> Value:
        return before.get() & (CLOSES | DONE) == CLOSES

    def added(v: Stage, out: Values, still_running: int) -> None:
        total.finish(tiles.finish(out, still_running))
        hw.arrive(v.empty)

    def deliver(note: Values, factor: Values) -> None:
        with when(delivers()):
            me.deliver(Stage(me.shared.own, note[0]), Item(*note[1:]), {0: (total.values.get(), factor)})

    with repeat() as again:
        last, serial = (closed.get(), normal.get()), c.config.serial
        if serial:
            me.turns.take()
            v, out = add()
        with when(before.get() & CLOSES != 0):
            current.open()
        k = me.first.take()
        step, own = Step.read(k.note), current.owned
        at = rows_scope(own, work, c)
        if c.fp8:  # The scores take the product's registers.
            added(v, out, 0)
            deliver(*last)
        if not serial:
            me.turns.take()
        s = tiles.matmul(current.q, tiles.over_columns(c.multiplied[0], k.data), c.config.step, c.dtype)
        if not serial:
            v, out = add()
        me.turns.hand_on()
        if serial and not c.fp8:
            added(v, out, 1)
            deliver(*last)

        entries = Entries(at, own, step, me.bias(k), c, current.near and current.near.get())
        s = tiles.finish(s, still_running=int(not serial))
        hw.arrive(k.empty)
        if c.direct:
            with when(step.has(CLOSES)):
                hw.arrive(current.stage.empty)
        next_p = p if serial else Var(array(hw.unset(words), 2, -1))
        total.weigh(entries, s, factors, lambda weights: next_p.set(tiles.packed(entries.drop(weights), c.dtype)))
        with when(step.has(CLOSES)):
            closed.set(array([current.stage.n, *own.item]))
            normal.set(_close(softmax, at.given(), own, step, lse, factors, work, c))

        if not serial:
            added(v, out, 0)
            # Without this copy both would share registers, and ptxas would wait for every matmul.
            p.set(times(next_p.get(), tiles.unseen_one(step.flags)))
            deliver(*last)
        total.move_on(delivers())
        before.set(step.flags)
        again(step.flags & DONE == 0)


def _close(
    softmax: Softmax, at: Scope, own: Owned, step: Step, lse: Tokens | None, factors: Factors, work: Work, c: Static
) -> Values:
    """Stores lse, and gives the factor that turns the sum over v into out."""
    sink, states = None, own.rows.state
    if work.roster is not None:
        states = each(
            lambda owned, state: select(step.has(LOST) & owned, FAULTY, state), at(c.graphs.sequences.owns), states
        )
    if c.graphs.sink is not None:
        counts = work.roster is None or Delivery.of(own.item.split).later == 0
        sink = each(lambda x, state: select((state == VALID) & counts, x, -math.inf), at(c.graphs.sink), states)
    normal, row_lse = softmax.finish(sink)
    poison = each(lambda state: select(state == FAULTY, math.nan, 0.0), states)
    targets = [] if lse is None else [own.in_result(lse, work)]
    for rows in targets + ([] if work.roster is None else [own.in_part(work.roster.lse)]):
        for (address, kept), x in zip(rows, each(operator.add, row_lse, poison).ravel(), strict=True):
            hw.store(address, [x], only_if=kept & (hw.lane() & 3 == 0))
    share = 1.0 if factors.kept is None else factors.kept
    return each(hw.fma, normal, share if c.graphs.scales is None else at(c.graphs.scales.out) * share, poison)
