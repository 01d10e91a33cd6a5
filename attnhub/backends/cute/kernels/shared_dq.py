"""dq, in a block that owns keys. It sums over all of them, so the groups pool their ds in shared memory.

The product is taken transposed, k @ ds, which lets a step have any number of rows. A warp gets a strip of 16 columns.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from cutlass import Int32, Int64, cute

from attnhub.backends.cute.arguments import Planes, Scratch
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_stage
from attnhub.backends.cute.kernels.flow import Var, array, either, least, repeat, times, when
from attnhub.backends.cute.kernels.pipeline import Cursor, Shared, Stage
from attnhub.backends.cute.kernels.roles import Consumer
from attnhub.backends.cute.kernels.stats import dq_address, plane_of
from attnhub.backends.cute.kernels.steps import CLOSES, COUNTS, FINAL, NUMBER, RESUMES, Step
from attnhub.backends.cute.static import Static


class Target(NamedTuple):
    dq: Value  # the float32 buffer, or where the block finishes dq, a descriptor of dq itself
    planes: Planes
    scale: Value
    scratch: Scratch | None


class _Strip:
    """A warp's, of the `block`th 64 columns and the `part`th of a step's rows, in the `place`th buffer."""

    def __init__(self, shared: Shared, block: Value, part: Value, place: Value, target: Target, c: Static) -> None:
        self._target, self._c, self._block, self.rows = target, c, block, c.dq_strip.rows
        self._first_row, self._number = part * self.rows, 4 * block + hw.uniform(hw.thread() >> 5 & 3)
        self._staged = shared.dq + place * c.dq_bytes

    def takes(self, step: Step, flags: int, without: int = 0) -> Value:
        return (step.flags & (flags | without) == flags) & (self._number < -(-self._c.d // 16))

    def start(self, own: Stage, pooled: Stage, onto: Values | int, row: int = 0) -> Values:
        c = self._c
        ds = tiles.over_rows(c.exchanged, pooled.data, (self._first_row + row) // c.exchanged.panel)
        k = tiles.over_rows(c.own[0], own.data, self._block * (64 // c.own[0].panel))
        return tiles.matmul(k, ds, onto, c.dtype)

    def stage(self, share: Values, row: int = 0) -> None:
        if row == 0:
            hw.wait_until_copied_out()
            cute.arch.sync_warp()
        if self._c.config.finishes_dq:
            tiles.write_transposed(
                self._staged + 32 * row, tiles.packed(times(share, self._target.scale), self._c.dtype)
            )
        else:
            tiles.spill(self._staged + 64 * row + 16 * hw.lane(), share)

    def send(self, step: Step) -> None:
        """Once it is published."""
        c, (dq, planes, *_) = self._c, self._target
        with when(hw.elected()):
            if c.config.finishes_dq:
                token = step.token + (self._first_row >> c.fold.bit_length() - 1)
                hw.copy_out(self._staged, dq, c.corner(16 * self._number, step.head, token, step.slot))
            else:
                plane, row = plane_of(planes, step.slot, step.head, c), step.token * c.fold + self._first_row
                with when(c.dq_parts == 1 or row < planes.rows):
                    size = 64 * least(planes.rows - row, self.rows)
                    hw.add_out(self._staged, dq_address(dq, planes, plane, row, self._number, c), size)
            hw.commit_copies()

    def kept(self, step: Step) -> Value:
        """Its place in a chain's scratch. A thread reads back only what it has written, so that needs no fence."""
        scratch = self._target.scratch
        assert scratch is not None
        number = Int64(cute.arch.block_idx()[0]) * scratch.steps + (step.flags >> NUMBER)
        return scratch.address + (number * -(-self._c.d // 16) + Int64(self._number)) * (64 * self.rows)


class SharedDq:
    """The groups share the product. As they are half a step apart, they take it one step late.

    Two buffers need no barrier to free them: a group says that its ds is there only once it has finished with the other
    buffer. An item's first step has no ds before it, and its product is thrown away. A step calls the methods in order.
    """

    def __init__(self, me: Consumer, target: Target, c: Static) -> None:
        self._me, self._c, self._cursor = me, c, Cursor(me.shared.exchanged)
        block, part = (me.group, 0) if c.dq_parts == 1 else (0, me.group)
        self._strip, self._last = _Strip(me.shared, block, part, me.warp, target, c), Var(array([Int32(0)] * 4))
        hw.arrive(self._cursor.next.full)

    def offer(self, ds: Values) -> None:
        self._pooled = self._cursor.take()
        tiles.write(self._c.exchanged, self._cursor.next.data, self._me.warp, ds)

    def start(self, own: Stage) -> Values:
        return self._strip.start(own, self._pooled, self._strip.rows)

    def stage(self, share: Values) -> None:
        self._strip.stage(share)

    def send(self, step: Step | None) -> None:
        """The fence waits for the warp's writes to land, so the later the better."""
        last = Step(*self._last.get())
        hw.publish()
        if step is not None:
            hw.arrive(self._cursor.next.full)
        with when(self._strip.takes(last, COUNTS)):
            self._strip.send(last)
        self._last.set(0 if step is None else array(step))

    def close(self, own: Stage) -> None:
        self._pooled = self._cursor.next
        hw.wait(self._pooled.full, self._cursor.phase.get())
        self.stage(tiles.finish(self.start(own)))
        self.send(None)
        self._me.meet()  # Every group reads all of k, and dk is about to take its place.


class Helped:
    """The groups hand their ds to `help_with_dq`."""

    def __init__(self, me: Consumer, c: Static) -> None:
        self._me, self._c, self._cursor = me, c, Cursor(me.shared.exchanged, writes=True)

    def offer(self, ds: Values, step: Step) -> None:
        self._stage = self._cursor.take()
        tiles.write(self._c.exchanged, self._stage.data, self._me.warp, ds)
        hw.store(self._stage.note, step, only_if=hw.thread() == 128)

    def announce(self) -> None:
        hw.publish()
        hw.arrive(self._stage.full)


def help_with_dq(shared: Shared, target: Target, c: Static) -> None:
    """A group of its own takes a `Chain`'s products. The others have no registers for what earlier tiles have left."""
    owned, pool, warp = Cursor(shared.own), Cursor(shared.exchanged), hw.uniform(hw.thread() >> 5 & 3)
    strips = [_Strip(shared, n, 0, 4 * n + warp, target, c) for n in range(-(-c.d // 64))]
    with each_stage(owned) as (own, _), repeat() as again:
        pooled = pool.take()
        step = Step(*map(hw.uniform, hw.load(pooled.note, Int32, 4)))
        for strip in strips:
            resumes, ends = (strip.takes(step, COUNTS | flag) for flag in (RESUMES, FINAL))
            for row in range(0, strip.rows, c.config.helper_rows):
                rows, kept = min(strip.rows - row, c.config.helper_rows), strip.kept(step) + 16 * hw.lane()
                earlier = either(resumes, functools.partial(tiles.unspill, kept, rows, 64 * row), tiles.zeros(rows))
                share = tiles.finish(strip.start(own, pooled, earlier, row))
                if strip is strips[-1] and row + rows == strip.rows:
                    hw.arrive(pooled.empty)
                    with when(step.has(CLOSES)):
                        hw.arrive(own.empty if c.direct else own.ready)
                with when(strip.takes(step, COUNTS, without=FINAL)):
                    tiles.spill(kept, share, 64 * row)
                with when(ends):
                    strip.stage(share, row)
            with when(ends & resumes):
                for first in range(0, 64 * strip.rows, 32 * 128):
                    offset = first + 128 * hw.lane()
                    hw.discard(strip.kept(step) + offset, offset < 64 * strip.rows)
            with when(ends):
                hw.publish()
                strip.send(step)
        again(step.flags & CLOSES == 0)
    hw.wait_until_copied_out()
