"""The gradient of a bias with an entry for each (i, j). `query_gradients` adds it up, in no fixed order."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Float32, Int32, Int64, cute

from attnhub.backends.cute.arguments import BiasSums
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import divide, select, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.static import Static
from attnhub.plugin import ITEM_SIZES


def adder(sums: BiasSums, at: Scope, first_row: Value, c: Static) -> Callable[[Values, Value], None]:
    """For a warp's 16 rows. It takes a step's gradients and first key."""
    assert c.graphs.learned is not None
    leading = zip(c.graphs.learned.args, sums.strides, strict=False)
    plane, row = sum((Int64(at(index)) * stride for index, stride in leading), Int64(0)), first_row >> 4
    start = sums.address + (plane * sums.down + row) * sums.across * 512 + 16 * hw.lane()
    across = select(row < sums.down, sums.across, 0)

    def add(gradients: Values, key: Value) -> None:
        tiles.add_to(start + Int64(key) * 64, gradients, across - (key >> 3))

    return add


def clear(sums: Value, quads: Value, _: None) -> None:
    hw.follow_last_kernel()
    index = Int64(cute.arch.block_idx()[0]) * cute.arch.block_dim()[0] + hw.thread()
    hw.store(sums + 16 * index, [Int32(0)] * 4, only_if=index < quads)


def round_sums(sums: BiasSums, dbias: Value, sq: Value, sk: Value, dtype: str) -> None:
    """A block takes 16 rows, and each of its warps 8 columns."""
    hw.follow_last_kernel()
    warps = cute.arch.block_dim()[0] >> 5
    strip, part = divide(cute.arch.block_idx()[0], divide(sums.across + warps - 1, warps)[0])
    (plane, down), across = divide(strip, sums.down), part * warps + (hw.thread() >> 5)
    with when(across < sums.across):
        found = hw.load(sums.address + (Int64(strip) * sums.across + across) * 512 + 16 * hw.lane(), Float32, 4)
        for n, x in enumerate(found):
            i, j = 16 * down + (hw.lane() >> 2) + n // 2 * 8, 8 * across + 2 * (hw.lane() & 3) + n % 2
            with when((i < sq) & (j < sk)):
                hw.store_as(dbias + ((Int64(plane) * sq + i) * sk + j) * ITEM_SIZES[dtype], [x], dtype)
