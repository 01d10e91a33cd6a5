"""What a pair of groups that own the same keys pass each other through shared memory."""

from __future__ import annotations

from cutlass import cute

from attnhub.backends.cute.kernels import Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.pipeline import Cursor
from attnhub.backends.cute.kernels.roles import Consumer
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
        found = tiles.unspill(stage.data + self._offset, 8 * self._eights)
        cute.arch.sync_warp()
        hw.arrive(stage.empty)
        return found
