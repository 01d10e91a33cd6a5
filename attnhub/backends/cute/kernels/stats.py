"""Each query row's stats for the backward pass: its lse, as a level, and minus its delta, dlse - dout . out."""

from __future__ import annotations

import math
import operator

from cutlass import Float32, Int32, Int64, cute

from attnhub.backends.cute.arguments import Data, Planes, Residuals
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, count, divide, each, least, select
from attnhub.backends.cute.kernels.graph import LOG2_E
from attnhub.backends.cute.kernels.planner import Item
from attnhub.backends.cute.kernels.rows import scope_of, valid
from attnhub.backends.cute.kernels.softmax import level_of, over_quad
from attnhub.backends.cute.static import Static


def stats_of(
    given: Residuals, planes: Planes, slot: Value, head: Value, rows: Values, used: Values, c: Static
) -> tuple[Values, Values]:
    """Stores them too. Four threads share each of `rows`, which count from the first token of `head`'s fold.

    A row with no key and no sink gets weights of 0, whatever its dout and dlse hold.
    """
    at = _places(planes, slot, head, rows, c)
    lse = each(lambda address: hw.load(address, Float32)[0], each(given.lse.at, *at))
    delta = over_quad(operator.add, _products(each(given.out.at, *at), each(given.dout.at, *at), c))
    if given.dlse is not None:
        delta = each(lambda x, address: x - hw.load(address, Float32)[0], delta, each(given.dlse.at, *at))
    weighted = each(lambda x, counts: (x != -math.inf) & counts, lse, used)
    level = each(select, weighted, each(level_of, lse, LOG2_E, c.natural), math.inf)
    minus_delta = each(select, weighted, each(operator.neg, delta), 0.0)
    plane, second = plane_of(planes, slot, head, c), hw.lane() & 1
    for row, x, y in zip(rows.ravel(), level.ravel(), minus_delta.ravel(), strict=True):
        address = given.stats + ((2 * plane + second) * planes.rows + row) * 4
        hw.store(address, [select(second == 0, x, y)], only_if=(row < planes.rows) & (hw.lane() & 2 == 0))
    return level, minus_delta


def prefetch(given: Residuals, planes: Planes, item: Item, c: Static) -> None:
    """One warp brings what `stats_of` will read for an item as far as L2, but for dout, which TMA loads."""
    with count(hw.lane(), c.config.rows, 32) as row:
        at = _places(planes, item.slot, item.head, item.token * c.fold + row, c)
        for offset in range(0, 2 * c.d_v, 128):
            hw.prefetch(given.out.at(*at) + offset)
        for per_row in filter(None, (given.lse, given.dlse)):
            hw.prefetch(per_row.at(*at))


def _places(planes: Planes, slot: Value, head: Value, rows: Values, c: Static) -> tuple[Value, Values, Values]:
    tokens = each(lambda row: least(divide(row, c.fold)[0], planes.tokens - 1), rows)
    return slot, tokens, each(lambda row: head + (row & c.fold - 1), rows)


def plane_of(planes: Planes, slot: Value, head: Value, c: Static) -> Value:
    return Int64(slot) * planes.folds + divide(head, c.fold)[0]


def prepare(given: Residuals, planes: Planes, dq: Value, data: Data, c: Static) -> None:
    """For the pass that has no kernel of its own for dq: the stats, and zeros for `dq`. A warp takes 8 rows."""
    hw.follow_last_kernel()
    warps = cute.arch.block_dim()[0] >> 5
    plane, block = divide(cute.arch.block_idx()[0], divide(planes.rows + 8 * warps - 1, 8 * warps)[0])
    slot, heads = divide(plane, planes.folds)
    first = 8 * (block * warps + (hw.thread() >> 5))
    row = first + (hw.lane() >> 2)
    used = scope_of(data, c.graphs, "q", slot, divide(row, c.fold)[0])(valid("q"))
    stats_of(given, planes, slot, heads * c.fold, array([row]), used, c)
    for columns in range(-(-c.d // 16)):
        address = dq_address(dq, planes, Int64(plane), first, columns, c) + 16 * hw.lane()
        hw.store(address, [Int32(0)] * 4, only_if=first < planes.rows)


def dq_address(dq: Value, planes: Planes, plane: Value, row: Value, columns: Value, c: Static) -> Value:
    """The float32 dq is in strips of 16 columns, and those in blocks of 8 rows, as a warp holds them transposed."""
    return dq + ((plane * -(-c.d // 16) + columns) * planes.rows + row) * 64


def _products(out: Values, dout: Values, c: Static) -> Values:
    """A thread's share. It reads 16 bytes of every 64, and all of its loads start before the first is used."""
    loaded = []
    for start in range(0, c.d_v, 32):
        column = start + 8 * (hw.lane() & 3)
        inside, offset = (True, 2 * column) if start + 32 <= c.d_v else (column < c.d_v, 2 * least(column, c.d_v - 8))
        loaded.append((inside, *([hw.load(x + offset, Int32, 4) for x in side.ravel()] for side in (out, dout))))
    sums = [Float32(0.0)] * out.size
    for inside, outs, douts in loaded:
        for n, before in enumerate(sums):
            for pairs in zip(outs[n], douts[n], strict=True):
                for x, y in zip(*(hw.unpack(pair, c.dtype) for pair in pairs), strict=True):
                    sums[n] = hw.fma(x, y, sums[n])
            sums[n] = select(inside, sums[n], before)
    return array(sums, *out.shape)
