"""The group that sums dk and dv for a crew. It holds them transposed, so that a tile may have any number of keys."""

from __future__ import annotations

import numpy as np
from cutlass import Float32

from attnhub.backends.common.factors import Factors
from attnhub.backends.cute.arguments import Maps, Tokens, Work
from attnhub.backends.cute.kernels import Value, Values, tiles, transfers
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_stage
from attnhub.backends.cute.kernels.cuts import Slide
from attnhub.backends.cute.kernels.flow import Var, repeat, times, when
from attnhub.backends.cute.kernels.pipeline import Cursor, Shared, Stage
from attnhub.backends.cute.kernels.steps import CLOSES, OPENS, RESUMES, Item, Step
from attnhub.backends.cute.static import Static
from attnhub.plugin import ITEM_SIZES


def sum_for_keys(shared: Shared, maps: Maps, factors: Factors, work: Work, c: Static) -> None:
    owned, pool, *walked = map(Cursor, (shared.own, shared.exchanged, *shared.walked))
    totals = [[Var(tiles.zeros(c.config.rows)) for _ in range(0, tile.width, 64)] for tile in c.walked]

    def add(n: int, stage: Stage, adds: Value) -> None:
        pooled, tile = pool.take(), c.walked[n]
        left = (tiles.over_rows(tile, stage.data, x // tile.panel) for x in range(0, tile.width, 64))
        right = tiles.over_rows(c.exchanged, pooled.data)
        running = [tiles.matmul(x, right, total.get(), c.dtype, adds) for x, total in zip(left, totals[n], strict=True)]
        for total, summed in zip(totals[n], running, strict=True):
            total.set(tiles.finish(summed))
        hw.arrive(pooled.empty)

    def deliver(own: Stage, item: Item) -> None:
        addresses = transfers.own_addresses(own, c)
        for n, factor in enumerate((factors.scale, factors.kept)):
            for block, total in enumerate(totals[n]):
                strip, values = 4 * block + (hw.thread() >> 5 & 3), total.get()
                done = times(values[:, : (c.config.slide or c.config.rows) // 4], factor)
                with when(16 * strip < c.results[n].width):
                    if c.direct:
                        _store(maps.results[n], item, 16 * strip, done, c.results[n].width, work, c)
                    else:
                        tiles.write_columns(c.results[n], addresses[n], strip, tiles.packed(done, c.dtype))
                if c.config.slide:  # Without the factor, ptxas would keep two sets of sums.
                    kept = times(values[:, done.shape[1] :], Float32(tiles.unseen_one(item.head)))
                    total.set(np.concatenate([kept, tiles.zeros(c.config.slide)], axis=1))
        if not c.direct:
            hw.publish()
            hw.arrive(own.ready)

    with each_stage(owned) as (own, item):
        if c.direct:
            hw.arrive(own.empty)
        with repeat() as again:
            q, dout = (cursor.take() for cursor in walked)
            flags = Step.read(q.note).flags
            for n, stage in ((1, dout), (0, q)):
                add(n, stage, flags & (OPENS | RESUMES) != OPENS)
            hw.arrive(q.empty)
            hw.arrive(dout.empty)
            again(flags & CLOSES == 0)
        deliver(own, item)


def _store(target: Tokens, item: Item, column: Value, values: Values, width: int, work: Work, c: Static) -> None:
    """A warp's 16 columns, from that one on."""
    size, first = ITEM_SIZES[str(c.direct)], item.token + 2 * (hw.lane() & 3)
    slot = item.slot if c.config.slide else item.split * work.order.slots + item.slot
    start = target.at(slot, first, item.head) + size * (column + (hw.lane() >> 2))
    for n, pair in enumerate(values.T):
        ahead = n // 2 * 8 + n % 2
        with when(Slide(item, work, c).has(first + ahead) if c.config.slide else first + ahead < work.own_tokens):
            for half, x in enumerate(pair):
                with when(width % 16 == 0 or column + 8 * half < width):
                    hw.store_as(start + target.token * ahead + 8 * size * half, [x], str(c.direct))
