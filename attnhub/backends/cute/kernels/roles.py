"""Divides a block's warps, and has what the consumers of every kernel share.

The first warpgroup keeps few registers. In it, one warp plans steps, one loads their tiles and one stores results, or
else two convert fp8 tiles. Then come the consumers, which own 64 rows each and do the arithmetic, and any helpers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import cutlass
from cutlass import cute

from attnhub.backends.cute.arguments import Maps, Strips, Tokens, Work
from attnhub.backends.cute.blocks import GROUP
from attnhub.backends.cute.kernels import Value, Values, strips, tiles, transfers
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.converters import convert, in_order
from attnhub.backends.cute.kernels.flow import each, select, times, when
from attnhub.backends.cute.kernels.jobs import Delivery
from attnhub.backends.cute.kernels.pipeline import CONSUMERS, CONVERTERS, Cursor, Shared, Stage, Turns
from attnhub.backends.cute.kernels.planner import plan
from attnhub.backends.cute.kernels.rows import Rows, rows_of
from attnhub.backends.cute.kernels.steps import Item
from attnhub.backends.cute.kernels.tiles import Operand
from attnhub.backends.cute.static import Static
from attnhub.plugin import ITEM_SIZES


class Owned(NamedTuple):
    """A thread's two rows of an item."""

    item: Item
    tokens: Values
    heads: Values
    rows: Rows

    def in_result(self, target: Tokens, work: Work) -> list[tuple[Value, Value]]:
        """Each row's address, and whether it goes there. The results of each split have slots of their own."""
        if work.roster is None:
            slot = self.item.split * work.order.slots + self.item.slot
            return self._rows(target, slot, 0, work.own_tokens, work.strips)
        job = Delivery.of(self.item.split)
        return self._rows(target, self.item.slot, 0, select(job.part < 0, self.item.token + job.tokens, 0))

    def in_part(self, target: Tokens) -> list[tuple[Value, Value]]:
        """Likewise, for a job whose walk is split."""
        job = Delivery.of(self.item.split)
        return self._rows(target, job.part, self.item.token, select(job.part < 0, 0, self.item.token + job.tokens))

    def _rows(
        self, target: Tokens, slot: Value, origin: Value, stop: Value, grid: Strips | None = None
    ) -> list[tuple[Value, Value]]:
        def row(token: Value, head: Value) -> tuple[Value, Value]:
            b, place, exists = strips.stored(grid, slot, token - origin)
            return target.at(b, place, head), (token < stop) & exists

        return list(each(row, self.tokens, self.heads).ravel())


class Consumer:
    def __init__(self, shared: Shared, warp: Value, maps: Maps, work: Work, c: Static) -> None:
        self.shared, self.group = shared, warp >> 2
        self.warp = warp & 3 if c.config.paired or c.config.crew else warp  # owns 16 rows
        self._maps, self._work, self._c = maps, work, c
        self.own, self.first, self.second = map(Cursor, (shared.own, *shared.multiplied))
        self.turns = Turns(self.group, c)

    def owned(self, item: Item, rows: Rows | None = None) -> Owned:
        c = self._c.by_queries or self._c
        fold, lanes = c.own[0].fold, tiles.own_rows(self.warp)
        tokens = each(lambda lane: item.token + (lane >> fold.bit_length() - 1), lanes)
        heads = item.head if fold == 1 else each(lambda lane: item.head + (lane & fold - 1), lanes)
        return Owned(item, tokens, heads, rows or rows_of(self._work, c.graphs, item.slot, tokens))

    def operands(self, stage: Stage) -> list[Operand]:
        """The group's rows of the owned tiles."""
        placed = zip(self._c.own, transfers.own_addresses(stage, self._c), strict=True)
        return [tiles.over_columns(tile, address, 64 * (self.warp >> 2)) for tile, address in placed]

    def bias(self, stage: Stage) -> Values | None:
        """The thread's entries of a step, in pairs."""
        c, read = self._c, tiles.read_columns if (self._c.by_queries or self._c).graphs.own_keys else tiles.read
        return None if c.graphs.bias is None else read(c.bias, transfers.bias_address(stage, c), self.warp)

    def meet(self) -> None:
        hw.sync(CONSUMERS, GROUP * self._c.config.groups)

    def deliver(self, stage: Stage, item: Item, results: Mapping[int, tuple[Values, Values]]) -> None:
        """Each result's values and their factor, which is applied last so that the products need no registers.

        They go through the item's own stage, in which a warp overwrites only the rows that it alone has read.
        """
        c, addresses = self._c, transfers.own_addresses(stage, self._c)
        for n, (values, factor) in results.items():
            if c.direct:
                self._store(self._maps.results[n], item, values, factor)
            else:
                tiles.write(c.results[n], addresses[n], self.warp, tiles.packed(times(values, factor), c.dtype))
        if not c.direct:
            hw.publish()
            hw.arrive(stage.ready)
        elif not c.forward:  # which frees the stage sooner
            hw.arrive(stage.empty)

    def _store(self, target: Tokens, item: Item, values: Values, factor: Values) -> None:
        own, roster = self.owned(item, Rows(0, 0, 0, 0)), self._work.roster
        ways = [(str(self._c.direct), own.in_result(target, self._work))]
        for dtype, rows in ways + ([] if roster is None else [("float32", own.in_part(roster.out))]):
            size = ITEM_SIZES[dtype]
            for row, (start, kept) in enumerate(rows):
                with when(kept):
                    scaled, together = times(values, factor)[row], 4 if self._c.fp8 else 2
                    first = start + (hw.lane() & 3) * together * size
                    for n, adjacent in enumerate((in_order(scaled) if self._c.fp8 else scaled).reshape(-1, together)):
                        hw.store_as(first + 4 * together * size * n, adjacent, dtype)


def divide_roles(
    consume: Callable[[Consumer], None],
    maps: Maps,
    work: Work,
    c: Static,
    helpers: Sequence[Callable[[Shared], None]] = (),
) -> None:
    warp = hw.uniform(hw.thread() >> 5)
    with when(hw.thread() == 32):
        for descriptor in (*maps.own, *maps.walked):
            hw.prefetch_descriptor(descriptor)
    shared = Shared(c)
    hw.follow_last_kernel()

    def producers() -> None:
        _keep_registers(c.config.producer, c)
        with when(warp == 0):
            plan(shared.planned, lambda item: transfers.prefetch(item, maps, work, c), work, c)
        with when(warp == 1):
            transfers.load(shared, maps, work, c)
        if not c.direct:
            with when(warp == 2):
                transfers.store(shared, maps, work, c)
        if any(c.converted):
            with when(warp >= 4 - CONVERTERS):
                convert(shared, 3 - warp, c)

    def consumers() -> None:
        _keep_registers(c.config.consumer_registers, c)
        consume(Consumer(shared, warp - 4, maps, work, c))

    def helper(n: int) -> None:
        _keep_registers(c.config.helpers[n], c)
        helpers[n](shared)

    def one_of(roles: Sequence[Callable[[], None]], stop: int) -> None:
        if len(roles) == 1:
            roles[0]()
        else:
            cutlass.if_generate(warp < stop, roles[0], lambda: one_of(roles[1:], stop + 4))

    others: list[Callable[[], None]] = [functools.partial(helper, n) for n in range(len(c.config.helpers))]
    cutlass.if_generate(warp < 4, producers, lambda: one_of([consumers, *others], 4 + 4 * c.config.groups))


def _keep_registers(count: int, c: Static) -> None:
    more = count >= c.config.registers_at_launch
    (cute.arch.setmaxregister_increase if more else cute.arch.setmaxregister_decrease)(count)
