"""Tiles on the tensor cores: a warpgroup's matmuls (WGMMA), and the moves between registers and shared memory.

Of a result's 64 rows a warp holds 16, and a thread two: `lane // 4` and 8 below. Of every 8 columns it holds the two
from `2 * (lane % 4)` on. Rounded and packed in pairs, the same layout serves as a left operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cutlass import Boolean, Float32, Int32

from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, each, when
from attnhub.backends.cute.kernels.mlir_private import ptx
from attnhub.backends.cute.static import Tile
from attnhub.plugin import FP8


class Operand(NamedTuple):
    """In shared memory. `offsets` has one for each 16 of the axis that is summed over."""

    address: Value
    tile: Tile
    offsets: Sequence[int]
    transposed: bool


def over_columns(tile: Tile, address: Value, first_row: Value = 0) -> Operand:
    """For a product that sums over the tile's columns."""
    starts = (divmod(column, tile.panel) for column in range(0, tile.width, 16))
    offsets = [panel * tile.panel_bytes + 2 * column for panel, column in starts]
    return Operand(address + first_row * tile.row_bytes, tile, offsets, False)


def over_rows(tile: Tile, address: Value, first_panel: Value = 0) -> Operand:
    return Operand(
        address + first_panel * tile.panel_bytes, tile, range(0, tile.panel_bytes, 16 * tile.row_bytes), True
    )


def zeros(columns: int) -> Values:
    return array([Float32(0.0)] * (columns // 2), 2, -1)


def matmul(a: Operand | Values, b: Operand, onto: Values | int, dtype: str, adds: Value = True) -> Values:
    """Starts a @ b, `onto` a sum or else for so many columns. Nothing may read the result before `finish`."""
    fresh = isinstance(onto, int)
    size = onto // 2 if isinstance(onto, int) else onto.size
    inputs = [Boolean(not fresh and adds), _descriptor(b), *([_descriptor(a)] if isinstance(a, Operand) else _flat(a))]
    depth, kind = (32, "e4m3") if dtype == FP8 else (16, hw.HALVES[dtype])
    lines = ["wgmma.fence.sync.aligned;"]
    for n, offset in enumerate(b.offsets):
        lines.append(_advanced("b", size + 1, b, offset))
        if isinstance(a, Operand):
            lines.append(_advanced("a", size + 2, a, a.offsets[n]))
        left = "a" if isinstance(a, Operand) else hw.names(size + 2 + 4 * n, 4)
        flips = "".join(f", {x.transposed:d}" for x in (a, b) if isinstance(x, Operand) and dtype != FP8)
        lines.append(
            f"wgmma.mma_async.sync.aligned.m64n{2 * size}k{depth}.f32.{kind}.{kind} {hw.names(0, size)}, {left}, b, "
            f"{1 if n else f'${size}'}, 1, 1{flips};"
        )
    code = "\n".join(["{ .reg .b32 low; .reg .b64 a, b;", *lines, "wgmma.commit_group.sync.aligned; }"])
    return _shaped(ptx(code, *inputs, gives=[Float32] * size) if fresh else ptx(code, *inputs, changes=_flat(onto)))


def finish(result: Values, still_running: int = 0) -> Values:
    """Waits for a matmul, given how many were started after it."""
    return _shaped(ptx(f"wgmma.wait_group.sync.aligned {still_running};", changes=_flat(result)))


def settle(x: Values, never_negative: Value) -> None:
    """Has x computed before the next wait for a matmul.

    ptxas 13.4 moves the wait ahead of the arithmetic that should hide it, unless a branch between needs the results.
    """
    with when(never_negative < 0):
        spill(never_negative, x)


def unseen_one(never_negative: Value) -> Value:
    """A factor of 1 that ptxas cannot see, so that a product with it is a value of its own."""
    return (never_negative >> 31) + 1


def spill(address: Value, x: Values) -> None:
    """To memory, four registers at a time, where each lane's address is 16 bytes after the last's."""
    for n, four in enumerate(array(_flat(x), -1, 4)):
        hw.store(address, four, 512 * n)


def add_to(address: Value, x: Values, eights: Value) -> None:
    """Likewise, atomically, and only so many eights of its columns."""
    for n, four in enumerate(array(_flat(x), -1, 4)):
        ptx(
            f"red.relaxed.gpu.global.add.v4.f32 [$0 + {512 * n}], {hw.names(1, 4)};", address, *four, only_if=eights > n
        )


def unspill(address: Value, columns: int) -> Values:
    return _shaped([x for n in range(columns // 8) for x in hw.load(address, Float32, 4, 512 * n)])


def packed(x: Values, dtype: str) -> Values:
    """Padded to a multiple of 16 columns. In fp8, of each 16 a thread's four then count as adjacent."""
    if dtype == FP8:
        return each(hw.pack_fp8, *(x[:, n::4] for n in range(4)))
    pairs = each(lambda low, high: hw.pack(low, high, dtype), x[:, ::2], x[:, 1::2])
    return np.concatenate([pairs, pairs[:, : pairs.shape[1] % 2]], axis=1)


def own_rows(warp: Value) -> Values:
    """A thread's two, given its warp among the consumers."""
    first = 16 * warp + (hw.lane() >> 2)
    return array([first, first + 8], 2, 1)


def write(tile: Tile, address: Value, warp: Value, pairs: Values) -> None:
    """A warp's 16 rows."""
    for n, at in enumerate(_matrix_rows(tile, address, warp)):
        ptx(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {hw.names(1, 4)};", at, *_flat(pairs)[4 * n : 4 * n + 4])


def read(tile: Tile, address: Value, warp: Value) -> Values:
    """A warp's 16 rows, in pairs."""
    code = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {hw.names(0, 4)}, [$4];"
    return array((x for at in _matrix_rows(tile, address, warp) for x in ptx(code, at, gives=[Int32] * 4)), -1, 2).T


def read_columns(tile: Tile, address: Value, warp: Value) -> Values:
    """Likewise, with the warp's 16 columns as its rows."""
    starts = range(0, tile.rows, 32)
    pairs = (x for n in (0, 1) for row in starts for x in read_transposed(tile, address, row, 2 * warp + n))
    return array(pairs, 2, -1)[:, : tile.rows // 8]


def read_transposed(tile: Tile, address: Value, first_row: int, chunk: Value) -> list[Value]:
    """Of 32 rows and the `chunk`th 8 columns: for each 8 rows, column `lane // 4` of the two from `2 * (lane % 4)`."""
    at = chunk_at(tile, address, first_row + hw.lane(), chunk)
    return ptx(f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {hw.names(0, 4)}, [$4];", at, gives=[Int32] * 4)


def write_columns(tile: Tile, address: Value, warp: Value, pairs: Values) -> None:
    """A warp's 16 rows, as that many of the tile's columns."""
    at = chunk_at(tile, address, (hw.lane() & 7) + (hw.lane() >> 4 << 3), 2 * warp + (hw.lane() >> 3 & 1))
    for n, four in enumerate(array(_flat(pairs), -1, 4)):
        code = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0 + {16 * tile.row_bytes * n}], {hw.names(1, 4)};"
        ptx(code, at, *four)


def chunk_at(tile: Tile, address: Value, row: Value, chunk: Value) -> Value:
    """The address of a row's `chunk`th 16 bytes."""
    start, per_panel = row * tile.row_bytes, tile.panel // 8
    turned = ((start >> 7 ^ chunk) & per_panel - 1) << 4
    return address + start + turned + (chunk >> per_panel.bit_length() - 1) * tile.panel_bytes


def _matrix_rows(tile: Tile, address: Value, warp: Value) -> list[Value]:
    """For each 16 columns, the 16 bytes that this lane names. The swizzle turns them by the address's bits from 7."""
    row = (16 * warp + (hw.lane() & 15)) * tile.row_bytes
    turned = ((hw.lane() >> 4) ^ ((row >> 7) & (tile.panel // 8 - 1))) << 4
    within = [address + row + (turned ^ 2 * column) for column in range(0, tile.panel, 16)]
    starts = (divmod(column, tile.panel) for column in range(0, tile.width, 16))
    return [within[column // 16] + panel * tile.panel_bytes for panel, column in starts]


def _descriptor(x: Operand) -> Value:
    """Its low word: the address, and the distance between panels."""
    return (x.address >> 4) + ((x.tile.panel_bytes >> 4 if x.transposed else 1) << 16)


def _advanced(name: str, operand: int, x: Operand, offset: int) -> str:
    high = 8 * x.tile.row_bytes >> 4 | {64: 1, 32: 2, 16: 3}[x.tile.panel] << 30  # 8 rows on, and the swizzle
    return f"add.s32 low, ${operand}, {offset >> 4}; mov.b64 {name}, {{low, {high}}};"


def _flat(x: Values) -> list[Value]:
    """In the order of the hardware's registers."""
    together = 2 if isinstance(x[0, 0], Float32) else 1
    return list(x.reshape(2, -1, together).transpose(1, 0, 2).ravel())


def _shaped(registers: list[Value]) -> Values:
    return array(registers, -1, 2, 2).transpose(1, 0, 2).reshape(2, -1)
