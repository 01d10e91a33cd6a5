"""Each query row's stats for the backward pass: its lse, as a level, and minus its delta, dlse - dout . out."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable

from cutlass import Float32, Int32, Int64, cute

from attnhub.backends.cute.arguments import Data, Planes, Residuals
from attnhub.backends.cute.kernels import Value, Values, strips
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, divide, each, fold, least, select
from attnhub.backends.cute.kernels.graph import LOG2_E
from attnhub.backends.cute.kernels.rows import scope_of, valid
from attnhub.backends.cute.kernels.softmax import level_of, over_quad
from attnhub.backends.cute.static import Static

Row = list[list[Value]]  # a thread's share of one: 16 bytes of every 64, or past the row's end its last 16 again


class Stats:
    """Four threads share each of `rows`, which count from the first token of `head`'s fold.

    A row with no key and no sink gets weights of 0, whatever its dout and dlse hold.
    """

    def __init__(self, target: Value | None, planes: Planes, slot: Value, head: Value, rows: Values, c: Static) -> None:
        self._rows, self._planes, self._c = rows, planes, c
        self._target = None if target is None else target + 8 * plane_of(planes, slot, head, c) * planes.rows

    def levels_from(self, lse: Values, used: Values) -> Values:
        self._weighted = each(lambda x, counts: (x != -math.inf) & counts, lse, used)
        return each(select, self._weighted, each(level_of, lse, LOG2_E, self._c.natural), math.inf)

    def minus_deltas_from(self, dlse: Values, shares: Values) -> Values:
        return each(select, self._weighted, each(operator.sub, dlse, over_quad(operator.add, shares)), 0.0)

    def store(self, levels: Values, minus_deltas: Values) -> None:
        """Each of the four threads takes one of the values."""
        if self._target is None:
            return
        for first in range(0, self._rows.size, 2):
            rows, *kinds = (x.ravel()[first : first + 2] for x in (self._rows, levels, minus_deltas))
            row, level, minus_delta = (select(hw.lane() & 2 == 0, x[0], x[-1]) for x in (rows, *kinds))
            which = hw.lane() & 1
            hw.store(self._at(which, row), [select(which == 0, level, minus_delta)], only_if=row < self._planes.rows)

    def stored(self) -> list[Values]:
        """What the same warp has stored, once it has met since."""
        rows = each(lambda row: least(row, self._planes.rows - 1), self._rows)
        inside = each(lambda row: row < self._planes.rows, self._rows)
        found = (each(lambda row, n=n: hw.load(self._at(n, row), Float32)[0], rows) for n in (0, 1))
        return [each(select, inside, x, beyond) for x, beyond in zip(found, (math.inf, 0.0), strict=True)]

    def _at(self, which: Value, row: Value) -> Value:
        return self._target + (Int64(which) * self._planes.rows + row) * 4


class LoadedStats(Stats):
    """From the residuals in memory. Making it starts the loads."""

    def __init__(
        self,
        given: Residuals,
        planes: Planes,
        slot: Value,
        head: Value,
        rows: Values,
        c: Static,
        dout: Callable[[int, Value], Value] | None = None,
    ) -> None:
        """`dout` gives the address of the nth row's column, if it is nearer than in global memory."""
        super().__init__(given.stats, planes, slot, head, rows, c)
        tokens = each(lambda row: least(divide(row, c.fold)[0], planes.tokens - 1), rows)
        places = each(lambda token: strips.stored(planes.strips, slot, token), tokens)
        *at, self._exists = (each(operator.itemgetter(n), places) for n in range(3))
        at.append(each(lambda row: head + (row & c.fold - 1), rows))
        self._lse, self._dlse = (
            Float32(0.0) if x is None else each(lambda address: hw.load(address, Float32)[0], each(x.at, *at))
            for x in (given.lse, given.dlse)
        )
        self._out = [_load_row(functools.partial(_along, x), c) for x in each(given.out.at, *at).ravel()]
        if dout is None:
            self._dout: Iterable[Row] = [
                _load_row(functools.partial(_along, x), c) for x in each(given.dout.at, *at).ravel()
            ]
        else:
            self._dout = (_load_row(functools.partial(dout, n), c) for n in range(rows.size))

    def levels(self, used: Values) -> Values:
        return self.levels_from(self._lse, each(operator.and_, used, self._exists))

    def minus_deltas(self) -> Values:
        shares = (_dot(*pair, self._c) for pair in zip(self._out, self._dout, strict=True))
        return self.minus_deltas_from(self._dlse, array(shares, *self._rows.shape))


def plane_of(planes: Planes, slot: Value, head: Value, c: Static) -> Value:
    return Int64(slot) * planes.folds + divide(head, c.fold)[0]


def block_of(planes: Planes, threads: Value) -> tuple[Value, Value, Value]:
    """For a kernel with so many threads for each plane: the slot, the fold of heads, and the block's number there.

    Folds go fastest, as a token's heads tend to lie side by side.
    """
    size = cute.arch.block_dim()[0]
    rest, heads = divide(cute.arch.block_idx()[0], planes.folds)
    slot, block = divide(rest, divide(threads + size - 1, size)[0])
    return slot, heads, block


def prepare(given: Residuals, planes: Planes, dq: Value | None, data: Data, c: Static) -> None:
    """For a pass that has no kernel of its own for dq: the stats, and zeros for `dq`. A warp takes 8 rows."""
    hw.follow_last_kernel()
    warps, (slot, heads, block) = cute.arch.block_dim()[0] >> 5, block_of(planes, 4 * planes.rows)
    first = 8 * (block * warps + (hw.thread() >> 5))
    row = first + (hw.lane() >> 2)
    stats = LoadedStats(given, planes, slot, heads * c.fold, array([row]), c)
    used = scope_of(data, c.graphs, "q", slot, divide(row, c.fold)[0])(valid("q"))
    stats.store(stats.levels(used), stats.minus_deltas())
    for columns in range(0 if dq is None else -(-c.d // 16)):
        address = dq_address(dq, planes, plane_of(planes, slot, heads * c.fold, c), first, columns, c) + 16 * hw.lane()
        hw.store(address, [Int32(0)] * 4, only_if=first < planes.rows)


def dq_address(dq: Value, planes: Planes, plane: Value, row: Value, columns: Value, c: Static) -> Value:
    """The float32 dq is in strips of 16 columns, and those in blocks of 8 rows, as a warp holds them transposed."""
    return dq + ((plane * -(-c.d // 16) + columns) * planes.rows + row) * 64


def _along(address: Value, column: Value) -> Value:
    return address + 2 * Int64(column)


def _load_row(address_of: Callable[[Value], Value], c: Static) -> Row:
    columns = (8 * (hw.lane() & 3) + first for first in range(0, c.d_v, 32))
    return [
        hw.load(address_of(x if 32 * n + 32 <= c.d_v else least(x, c.d_v - 8)), Int32, 4) for n, x in enumerate(columns)
    ]


def _dot(first: Row, second: Row, c: Static) -> Value:
    parts = []
    for n, pieces in enumerate(zip(first, second, strict=True)):
        part = Float32(0.0)
        for x, y in zip(*([x for pair in piece for x in hw.unpack(pair, c.dtype)] for piece in pieces), strict=True):
            part = hw.fma(x, y, part)
        parts.append(part if 32 * n + 32 <= c.d_v else select(32 * n + 8 * (hw.lane() & 3) < c.d_v, part, 0.0))
    return fold(operator.add, parts)
