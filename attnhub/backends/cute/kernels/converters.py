"""The two warps that put fp8 tiles into the form that the tensor cores need, in shared memory.

Under a 16-bit q, one widens k and the other v. Under an fp8 q both transpose v, as WGMMA does that only for 16 bits.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import cutlass
from cutlass import Int32

from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, count, least, repeat
from attnhub.backends.cute.kernels.pipeline import CONVERTERS, Cursor, Shared
from attnhub.backends.cute.kernels.steps import DONE, Step
from attnhub.backends.cute.static import Static


def convert(shared: Shared, warp: Value, c: Static) -> None:
    if c.widens:
        cutlass.if_generate(warp == 0, *(functools.partial(_widen, shared, which, c) for which in (0, 1)))
    else:
        _transpose(shared, warp, c)


@contextlib.contextmanager
def _each_tile(shared: Shared, which: int) -> Iterator[tuple[Value, Value]]:
    loaded, converted = Cursor(shared.walked[which]), Cursor(shared.multiplied[which], writes=True)
    with repeat() as again:
        source, target = loaded.take(), converted.take()
        step = Step(*hw.load(source.note, Int32, 4))
        hw.store(target.note, step, only_if=hw.elected())
        yield source.data, target.data
        hw.publish()
        hw.arrive(target.full)
        hw.arrive(source.empty)
        again(step.flags & DONE == 0)


def _widen(shared: Shared, which: int, c: Static) -> None:
    """A lane takes a row, with as many loads in flight as its registers allow."""
    narrow, wide, at_once = c.walked[which], c.multiplied[which], (c.config.producer - 24) // 4
    with _each_tile(shared, which) as (source, target), count(0, narrow.rows, 32) as first:
        row, chunks = least(first + hw.lane(), narrow.rows - 1), range(narrow.width // 8)
        for batch in (chunks[n : n + at_once] for n in chunks[::at_once]):
            loaded = [hw.load(tiles.chunk_at(narrow, source, row, n), Int32, 4) for n in batch]
            for n, words in zip(batch, loaded, strict=True):
                for half in (0, 1):
                    pairs = [x for word in words[2 * half : 2 * half + 2] for x in hw.widen_fp8(word, c.dtype)]
                    hw.store(tiles.chunk_at(wide, target, row, 2 * n + half), pairs)


def _transpose(shared: Shared, warp: Value, c: Static) -> None:
    """The warps take 16 columns each in turn.

    Of each 16 keys, a row of the result holds them in the order in which `tiles.packed` leaves their weights: 0, 1, 8,
    9, 2, 3, 10, 11 and so on. Of each 16 rows, the first 8 are v's even columns and the rest its odd ones.
    """
    tile = c.walked[1]
    with _each_tile(shared, 1) as (source, target), count(warp, c.d_v // 16, CONVERTERS) as chunk:
        eights = [x for row in range(0, tile.rows, 32) for x in tiles.read_transposed(tile, source, row, chunk)]
        words = (hw.pick_bytes(a, b, places) for places in (0x6420, 0x7531) for a, b in array(eights, -1, 2))
        tiles.write(c.multiplied[1], target, chunk, array(words, 2, -1))


def in_order(row: Values) -> Values:
    """A thread's entries of a row of fp8's p @ v. Of each 16 columns it then has the four from `4 * (lane % 4)` on."""
    return row.reshape(-1, 2, 2).transpose(0, 2, 1).ravel()
