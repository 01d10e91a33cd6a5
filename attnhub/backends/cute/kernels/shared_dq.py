"""dq, in a block that owns keys. It sums over all of them, so the groups pool their ds in shared memory.

The product is taken transposed, k @ ds, which lets a step have any number of rows. A warp gets a strip of 16 columns.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int32, cute

from attnhub.backends.cute.arguments import Planes
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, least, times, when
from attnhub.backends.cute.kernels.pipeline import Cursor, Stage
from attnhub.backends.cute.kernels.roles import Consumer
from attnhub.backends.cute.kernels.stats import dq_address, plane_of
from attnhub.backends.cute.kernels.steps import COUNTS, Step
from attnhub.backends.cute.static import Static


class Target(NamedTuple):
    dq: Value  # the float32 buffer, or where the block finishes dq, a descriptor of dq itself
    planes: Planes
    scale: Value


class SharedDq:
    """The groups share the product. As they are half a step apart, they take it one step late.

    Two buffers need no barrier to free them: a group says that its ds is there only once it has finished with the other
    buffer. An item's first step has no ds before it, and its product is thrown away. A step calls the methods in order.
    """

    def __init__(self, me: Consumer, target: Target, c: Static) -> None:
        self._me, self._target, self._c, self._cursor = me, target, c, Cursor(me.shared.exchanged)
        self._block: Value = me.group if c.dq_parts == 1 else 0
        self._first_row: Value = 0 if c.dq_parts == 1 else me.group * c.dq_strip.rows
        self._strip, self._staged = 4 * self._block + (me.warp & 3), me.shared.dq + me.warp * c.dq_bytes
        self._last = Var(array([Int32(0)] * 4))
        hw.arrive(self._cursor.next.full)

    def offer(self, ds: Values) -> None:
        self._pooled = self._cursor.take()
        tiles.write(self._c.exchanged, self._cursor.next.data, self._me.warp, ds)

    def start(self, own: Stage) -> Values:
        c = self._c
        ds = tiles.over_rows(c.exchanged, self._pooled.data, self._first_row // c.exchanged.panel)
        k = tiles.over_rows(c.own[0], own.data, self._block * (64 // c.own[0].panel))
        return tiles.matmul(k, ds, c.dq_strip.rows, c.dtype)

    def stage(self, share: Values) -> None:
        c = self._c
        hw.wait_until_copied_out()
        cute.arch.sync_warp()
        if c.config.finishes_dq:
            tiles.write_columns(c.dq_strip, self._staged, 0, tiles.packed(times(share, self._target.scale), c.dtype))
        else:
            tiles.spill(self._staged + 16 * hw.lane(), share)

    def send(self, step: Step | None) -> None:
        """The fence waits for the warp's writes to land, so the later the better."""
        last = Step(*self._last.get())
        hw.publish()
        if step is not None:
            hw.arrive(self._cursor.next.full)
        with when(last.has(COUNTS) & (self._strip < -(-self._c.d // 16))), when(hw.elected()):
            self._copy_out(last)
        self._last.set(0 if step is None else array(step))

    def close(self, own: Stage) -> None:
        self._pooled = self._cursor.next
        hw.wait(self._pooled.full, self._cursor.phase.get())
        self.stage(tiles.finish(self.start(own)))
        self.send(None)
        self._me.meet()  # Every group reads all of k, and dk is about to take its place.

    def _copy_out(self, step: Step) -> None:
        c, (dq, planes, _) = self._c, self._target
        if c.config.finishes_dq:
            token = step.token + (self._first_row >> c.fold.bit_length() - 1)
            hw.copy_out(self._staged, dq, [16 * self._strip, step.head, *c.corner(token, step.slot)])
        else:
            plane, row = plane_of(planes, step.slot, step.head, c), step.token * c.fold + self._first_row
            with when(c.dq_parts == 1 or row < planes.rows):
                size = 64 * least(planes.rows - row, c.dq_strip.rows)
                hw.add_out(self._staged, dq_address(dq, planes, plane, row, self._strip, c), size)
        hw.commit_copies()
