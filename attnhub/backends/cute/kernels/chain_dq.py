"""A `Chain`'s dq. A group of its own takes the products: the others have no registers for what earlier tiles left."""

from __future__ import annotations

from cutlass import Int64, cute

from attnhub.backends.cute.arguments import Scratch
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_stage, send_dq, stage_dq
from attnhub.backends.cute.kernels.flow import either, repeat, when
from attnhub.backends.cute.kernels.pipeline import Cursor, Shared
from attnhub.backends.cute.kernels.roles import Consumer
from attnhub.backends.cute.kernels.steps import CLOSES, COUNTS, FINAL, NUMBER, RESUMES, Step
from attnhub.backends.cute.static import Static


class Helped:
    """The groups hand their ds to `help_with_dq`."""

    def __init__(self, me: Consumer, c: Static) -> None:
        self._me, self._c, self._cursor = me, c, Cursor(me.shared.exchanged, writes=True)

    def offer(self, ds: Values) -> None:
        self._stage = self._cursor.take()
        tiles.write(self._c.exchanged, self._stage.data, self._me.warp, ds)

    def announce(self) -> None:
        hw.publish()
        hw.arrive(self._stage.full)

    def close(self) -> None:
        """The helper reads all of k, and dk is about to take its place."""
        self._cursor.wait_until_read()


def help_with_dq(shared: Shared, dq: Value, scale: Value, scratch: Scratch | None, c: Static) -> None:
    """A thread reads back from the scratch only what it has written, so that needs no fence."""
    assert scratch is not None
    walked, pool, warp = Cursor(shared.walked[0]), Cursor(shared.exchanged), hw.uniform(hw.thread() >> 5 & 3)
    staged, size = shared.dq + warp * c.dq_bytes, 64 * c.d
    with each_stage(Cursor(shared.own)) as (own, _), repeat() as again:
        noted = walked.take()
        step = Step.read_uniform(noted.note)
        hw.arrive(noted.empty)
        number = Int64(cute.arch.block_idx()[0]) * scratch.steps + (step.flags >> NUMBER)
        kept = scratch.address + (4 * number + Int64(warp)) * size
        earlier = either(step.has(RESUMES), lambda: tiles.unspill(kept + 16 * hw.lane(), c.d), tiles.zeros(c.d))

        pooled = pool.take()
        ds, k = tiles.over_rows(c.exchanged, pooled.data), tiles.over_rows(c.own[0], own.data)
        summed = tiles.finish(tiles.matmul(ds, k, earlier, c.dtype))
        hw.arrive(pooled.empty)
        if c.direct:
            with when(step.has(CLOSES)):
                hw.arrive(own.empty)

        with when(step.flags & (COUNTS | FINAL) == COUNTS):
            tiles.spill(kept + 16 * hw.lane(), summed)
        with when(step.has(FINAL)):
            hw.wait_until_copied_out()
            cute.arch.sync_warp()
            stage_dq(staged, summed, scale, c)
            send_dq(staged, dq, step, warp, c)
            for offset in (first + 128 * hw.lane() for first in range(0, size, 32 * 128)):
                hw.discard(kept + offset, step.has(RESUMES) & (offset < size))
        again(step.flags & CLOSES == 0)
    hw.wait_until_copied_out()
