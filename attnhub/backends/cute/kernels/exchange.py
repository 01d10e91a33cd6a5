"""What the consumers of `key_gradients` pass each other through shared memory."""

from __future__ import annotations

from cutlass import Float32, Int32, cute

from attnhub.backends.cute.arguments import Planes, Residuals, Work
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, divide, each, times, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.pipeline import Cursor, Stage
from attnhub.backends.cute.kernels.planner import OPENS, Step
from attnhub.backends.cute.kernels.roles import Consumer
from attnhub.backends.cute.kernels.rows import valid
from attnhub.backends.cute.kernels.stats import Stats, dq_address, plane_of
from attnhub.backends.cute.static import Static


class Handover:
    """A step's weights, in float32, from each thread of one group to its like in the other."""

    def __init__(self, me: Consumer, c: Static, *, writes: bool) -> None:
        self._cursor, self._eights = Cursor(me.shared.exchanged, writes=writes), c.config.step // 8
        self._offset = me.warp * (512 * self._eights) + 16 * hw.lane()

    def give(self, p: Values) -> None:
        stage = self._cursor.take()
        tiles.spill(stage.data + self._offset, p)
        cute.arch.sync_warp()
        hw.arrive(stage.full)

    def take(self) -> Values:
        stage = self._cursor.take()
        found = [x for n in range(self._eights) for x in hw.load(stage.data + self._offset, Float32, 4, 512 * n)]
        cute.arch.sync_warp()
        hw.arrive(stage.empty)
        return tiles.shaped(found)


class StepStats:
    """Where no kernel has run ahead, each warp finds the stats of some of a step's rows. Making it starts the loads."""

    def __init__(self, me: Consumer, given: Residuals, planes: Planes, step: Step, work: Work, c: Static) -> None:
        self._me, self._step, first = me, c.config.step, 8 * me.warp + (hw.lane() >> 2)
        self._rows = array(first + n for n in range(0, self._step, 32 * c.config.groups))
        rows = each(lambda row: step.token * c.fold + row, self._rows)
        self._stats = Stats(given, planes, step.slot, step.head, rows, c)
        self._used = Scope(work.data, c.graphs, b=step.slot, q=each(lambda row: divide(row, c.fold)[0], rows))(
            valid("q")
        )

    def share(self, address: Value) -> None:
        for which, values in enumerate((self._stats.levels(self._used), self._stats.minus_deltas())):
            for row, x in zip(self._rows, values, strict=True):
                hw.store(address + 4 * row, [x], 4 * which * self._step, hw.lane() & 3 == 0)
        self._me.meet()


class SharedDq:
    """dq sums over all of the block's keys, so the groups pool their ds and share that product, one step late.

    It is taken transposed, k @ ds, which lets a step have any number of rows. Two buffers need no barrier to free them:
    a group says that its ds is there only once it has finished with the other buffer. An item's first step has no ds
    before it, and its product is thrown away.
    """

    def __init__(self, me: Consumer, dq: Value, scale: Value, planes: Planes, c: Static) -> None:
        """`dq` is the float32 buffer, or where the block's share is the whole, a descriptor of dq itself."""
        self._me, self._dq, self._scale, self._planes, self._c = me, dq, scale, planes, c
        self._cursor, self._rows = Cursor(me.shared.exchanged), c.config.step // c.dq_parts
        self._block: Value = me.group if c.dq_parts == 1 else 0  # of 64 columns
        self._first_row: Value = 0 if c.dq_parts == 1 else me.group * self._rows
        self._last = Var(array([Int32(0)] * 4))
        hw.arrive(self._cursor.next.full)

    def offer(self, ds: Values) -> Stage:
        """Gives the buffer with the last step's."""
        pooled = self._cursor.take()
        tiles.write(self._c.exchanged, self._cursor.next.data, self._me.warp, ds)
        return pooled

    def start(self, own: Stage, pooled: Stage) -> Values:
        c = self._c
        ds = tiles.over_rows(c.exchanged, pooled.data, self._first_row // c.exchanged.panel)
        k = tiles.over_rows(c.own[0], own.data, self._block * (64 // c.own[0].panel))
        return tiles.matmul(k, ds, self._rows, c.dtype)

    def send(self, share: Values, step: Step | None) -> None:
        """Each warp sends off its own 16 columns of the last step's dq."""
        c, planes, last = self._c, self._planes, Step(*self._last.get())
        staged, columns = self._me.shared.dq + self._me.warp * c.dq_bytes, 4 * self._block + (self._me.warp & 3)
        hw.wait_until_copied_out()
        cute.arch.sync_warp()
        if c.config.whole:
            tiles.write_transposed(staged, tiles.packed(times(share, self._scale), c.dtype))
        else:
            tiles.spill(staged + 16 * hw.lane(), share)
        hw.publish()
        counts = (last.token < planes.tokens) & (columns < -(-c.d // 16))
        if step is not None:
            hw.arrive(self._cursor.next.full)
            counts &= step.flags & OPENS == 0
            self._last.set(array(step))
        with when(counts), when(hw.elected()):
            if c.config.whole:
                token = last.token + (self._first_row >> c.fold.bit_length() - 1)
                hw.copy_out(staged, self._dq, c.corner(16 * columns, last.head, token, last.slot))
            else:
                plane, row = plane_of(planes, last.slot, last.head, c), last.token * c.fold + self._first_row
                hw.add_out(staged, dq_address(self._dq, planes, plane, row, columns, c), c.dq_bytes)

    def close(self, own: Stage) -> None:
        hw.wait(self._cursor.next.full, self._cursor.phase.get())
        self.send(tiles.finish(self.start(own, self._cursor.next)), None)
