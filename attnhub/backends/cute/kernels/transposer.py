"""The warps that transpose an fp8 v in shared memory, since WGMMA transposes only 16-bit operands.

Of each 16 keys, a row of the result holds them in the order in which `tiles.packed` leaves their weights: 0, 1, 8, 9,
2, 3, 10, 11 and so on. Of each 16 rows, the first 8 are v's even columns and the rest its odd ones.
"""

from __future__ import annotations

from cutlass import Int32

from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, count, repeat
from attnhub.backends.cute.kernels.pipeline import TRANSPOSERS, Cursor, Shared
from attnhub.backends.cute.kernels.steps import DONE, Step
from attnhub.backends.cute.static import Static


def transpose(shared: Shared, warp: Value, c: Static) -> None:
    """The warps take 16 columns each in turn."""
    loaded, transposed, tile = Cursor(shared.walked[1]), Cursor(shared.second, writes=True), c.walked[1]
    with repeat() as again:
        source, target = loaded.take(), transposed.take()
        step = Step(*hw.load(source.note, Int32, 4))
        with count(warp, c.d_v // 16, TRANSPOSERS) as chunk:
            eights = [
                x for row in range(0, tile.rows, 32) for x in tiles.read_transposed(tile, source.data, row, chunk)
            ]
            words = (hw.pick_bytes(a, b, places) for places in (0x6420, 0x7531) for a, b in array(eights, -1, 2))
            tiles.write(c.transposed, target.data, chunk, array(words, 2, -1))
        hw.publish()
        hw.arrive(target.full)
        hw.arrive(source.empty)
        again(step.flags & DONE == 0)


def in_order(row: Values) -> Values:
    """A thread's entries of a row of p @ v. Of each 16 columns it then has the four from `4 * (lane % 4)` on."""
    return row.reshape(-1, 2, 2).transpose(0, 2, 1).ravel()
