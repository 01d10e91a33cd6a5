"""The gradients of q, k and v.

`key_gradients` gives a block a tile of keys, and walks over the query rows of all of the group's heads, with scores
transposed so that keys are the rows. Long walks have it add dq to a float32 buffer as well, for five matmuls a step.
Otherwise `query_gradients` runs first, and owns query rows: seven matmuls in all, but deterministic, with no such buffer
to zero, add to and read back.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

from cutlass import Float32, cute

from attnhub.backends.common import Factors
from attnhub.backends.cute.arguments import Maps, Planes, Residuals, Work
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, each, repeat, when
from attnhub.backends.cute.kernels.pipeline import CONSUMERS, Cursor, Stage
from attnhub.backends.cute.kernels.planner import CLOSES, Step
from attnhub.backends.cute.kernels.roles import Consumer, Owned, divide_roles
from attnhub.backends.cute.kernels.rows import PADDING
from attnhub.backends.cute.kernels.scores import Scores, rows_scope, scores_of
from attnhub.backends.cute.kernels.softmax import weights
from attnhub.backends.cute.kernels.stats import dq_address, plane_of, stats_of
from attnhub.backends.cute.kernels.transfers import stats_address
from attnhub.backends.cute.static import GROUP, ROW_BLOCK, Static


def query_gradients(maps: Maps, given: Residuals, planes: Planes, factors: Factors, work: Work, c: Static) -> None:
    """It also stores the stats."""

    def consume(me: Consumer) -> None:
        with _each_item(me) as (stage, own):
            rows = each(lambda row: own.item.token * c.fold + row, tiles.own_rows(me.warp))
            used = each(lambda state: state != PADDING, own.rows.state)
            level, delta = stats_of(given, planes, own.item.slot, own.item.head, rows, used, c)
            (q, dout), at, dq = me.operands(stage), rows_scope(own, work, c), Var(tiles.zeros(c.d))
            with repeat() as again:
                k, v, step, s, dp = _start_step(me, q, dout, c)
                scores = scores_of(tiles.finish(s, still_running=1), at, own, step, factors, c)
                p = _sloped(weights(scores.s, factors.to_log2, level, c.natural), scores)
                tiles.settle(p, step.flags)
                dp = tiles.finish(dp)
                hw.arrive(v.empty)
                ds = tiles.packed(_score_gradients(p, dp, delta, scores, factors), c.dtype)
                me.turns.take()
                summed = tiles.matmul(ds, tiles.over_rows(c.walked[0], k.data), dq.get(), c.dtype)
                me.turns.hand_on()
                dq.set(tiles.finish(summed))
                hw.arrive(k.empty)
                again(step.flags & CLOSES == 0)
            me.deliver(stage, own.item, [each(operator.mul, dq.get(), factors.scale)])

    divide_roles(consume, maps, work, c)


def key_gradients(maps: Maps, dq: Value, planes: Planes, factors: Factors, work: Work, c: Static) -> None:
    """Where both would not fit the registers, it runs once for dk and once for dv."""

    def consume(me: Consumer) -> None:
        exchange = _Exchange(me, dq, planes, c)
        with _each_item(me) as (stage, own):
            (k, *v), at = me.operands(stage), rows_scope(own, work, c)
            sums = {name: Var(tiles.zeros(width)) for name, width in (("dk", c.d), ("dv", c.d_v)) if name in c.makes}
            with repeat() as again:
                q, dout, step, s, dp = _start_step(me, k, v[0] if v else None, c)
                stats = stats_address(me.shared, q, c) + 8 * (hw.lane() & 3)
                scores = scores_of(tiles.finish(s, still_running=len(v)), at, own, step, factors, c)
                p = weights(scores.s, factors.to_log2, _of_columns(stats, 0, c), c.natural)
                left = {"dv": p} if "dv" in sums else {}
                if "dk" in sums:
                    tiles.settle(p, step.flags)
                    dp, delta = tiles.finish(dp), _of_columns(stats, 1, c)
                    left["dk"] = _score_gradients(_sloped(p, scores), dp, delta, scores, factors)
                left = {name: tiles.packed(scores.drop(x) if name == "dv" else x, c.dtype) for name, x in left.items()}
                if c.adds_dq:
                    exchange.offer(left["dk"])

                me.turns.take()
                right = {"dv": (c.walked[1], dout), "dk": (c.walked[0], q)}
                running = {
                    name: tiles.matmul(
                        x, tiles.over_rows(right[name][0], right[name][1].data), sums[name].get(), c.dtype
                    )
                    for name, x in left.items()
                }
                me.turns.hand_on()
                if c.adds_dq:
                    share = exchange.start_dq(stage)
                for n, name in enumerate(("dv", "dk")):
                    if name in running:
                        later = (name == "dv" and "dk" in running) + c.adds_dq
                        sums[name].set(tiles.finish(running[name], later))
                    hw.arrive(right[name][1].empty)
                if c.adds_dq:
                    exchange.add_dq(share, step)
                again(step.flags & CLOSES == 0)
            if c.adds_dq:  # Every group reads all of k for dq, and dk is about to take its place.
                hw.sync(CONSUMERS, GROUP * c.config.groups)
            factor = {"dk": factors.scale, "dv": factors.kept}
            me.deliver(stage, own.item, [_times(total.get(), factor[name]) for name, total in sums.items()])
            if c.direct:
                hw.arrive(stage.empty)
        if c.adds_dq:
            exchange.drain()

    divide_roles(consume, maps, work, c)


@contextlib.contextmanager
def _each_item(me: Consumer) -> Iterator[tuple[Stage, Owned]]:
    with repeat() as again:
        stage = me.own.take()
        item = me.item(stage)
        with when(item.split >= 0):
            yield stage, me.owned(item)
        again(item.split >= 0)


def _start_step(me: Consumer, x: Values, y: Values | None, c: Static) -> tuple[Stage, Stage, Step, Values, Values]:
    """Starts the products that give the scores, and those that give the weights' gradients."""
    first = me.first.take()
    step = me.step(first)
    me.turns.take()
    s = tiles.matmul(x, tiles.over_columns(c.walked[0], first.data), c.config.step, c.dtype)
    second = me.second.take()
    dp = None if y is None else tiles.matmul(y, tiles.over_columns(c.walked[1], second.data), c.config.step, c.dtype)
    me.turns.hand_on()
    return first, second, step, s, dp


def _times(x: Values, factor: Values | None) -> Values:
    return x if factor is None else each(operator.mul, x, factor)


def _sloped(p: Values, scores: Scores) -> Values:
    return _times(p, scores.slope)


def _score_gradients(p: Values, dp: Values, delta: Values, scores: Scores, factors: Factors) -> Values:
    return each(lambda weight, x, y: weight * (x - y), p, scores.drop(_times(dp, factors.kept)), delta)


def _of_columns(stats: Value, which: int, c: Static) -> Values:
    step = c.config.step
    return array((x for n in range(0, step, 8) for x in hw.load(stats, Float32, 2, 4 * (which * step + n))), 1, -1)


class _Exchange:
    """dq sums over all of the block's keys, so the groups pool their ds in shared memory and share that product.

    It is taken transposed, k @ ds, which lets a step have any number of rows. Two buffers need no barrier to free them:
    a group that has seen every offer of one step knows that all have finished with the step before.
    """

    def __init__(self, me: Consumer, dq: Value, planes: Planes, c: Static) -> None:
        self._me, self._dq, self._planes, self._c = me, dq, planes, c
        self._cursor, self._rows = Cursor(me.shared.exchanged), c.config.step // c.dq_parts
        self._blocks = -(-c.d // 64) * c.dq_parts // c.config.groups  # of 64 columns, for each group
        self._first_block, self._first_row = (
            (me.group * self._blocks, 0) if c.dq_parts == 1 else (0, me.group * self._rows)
        )

    def offer(self, ds: Values) -> None:
        stage = self._cursor.next
        tiles.write(self._c.exchanged, stage.data, self._me.warp, ds)
        hw.publish()
        hw.arrive(stage.full)

    def start_dq(self, own: Stage) -> Values:
        c, stage = self._c, self._cursor.take()
        assert self._blocks == 1
        ds = tiles.over_rows(c.exchanged, stage.data, self._first_row // c.exchanged.panel)
        k = tiles.over_rows(c.own[0], own.data, self._first_block * (64 // c.own[0].panel))
        return tiles.matmul(k, ds, self._rows, c.dtype)

    def add_dq(self, share: Values, step: Step) -> None:
        """Each warp sends its own 16 columns off, as they lie in its registers."""
        c, planes, staged = self._c, self._planes, self._me.shared.dq + self._me.warp * self._c.dq_bytes
        columns, first = 4 * self._first_block + (self._me.warp & 3), step.token * c.fold + self._first_row
        self.drain()
        share = tiles.finish(share)
        with when((step.token < planes.tokens) & (columns < -(-c.d // 16))):
            for n in range(self._rows // ROW_BLOCK):
                hw.store(staged + 16 * hw.lane(), share[:, 2 * n : 2 * n + 2].ravel(), 512 * n)
            hw.publish()
            plane = plane_of(planes, step.slot, step.head, c)
            hw.add_out(staged, dq_address(self._dq, planes, plane, first, columns, c), c.dq_bytes)

    def drain(self) -> None:
        hw.wait_until_copied_out()
        cute.arch.sync_warp()
