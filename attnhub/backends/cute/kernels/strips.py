"""Where a strip's tokens lie on the grid. See `../strips.py`."""

from __future__ import annotations

from cutlass import Int32

from attnhub.backends.cute.arguments import Strips
from attnhub.backends.cute.blocks import STRIP
from attnhub.backends.cute.kernels import Value
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import divide, least, most, select
from attnhub.backends.cute.static import Static


def corner(strips: Strips, slot: Value, token: Value, across: int) -> tuple[Value, Value, Value]:
    """x, y and b of a tile that has so many tokens in each row of the grid."""
    b, strip = divide(slot, strips.count)
    return strip * STRIP - (across - STRIP) // 2, divide(token, Int32(across))[0], b


def stored(strips: Strips | None, slot: Value, token: Value) -> tuple[Value, Value, Value]:
    """An owned token's slot and token in memory, and whether it is on the grid. If not, they are a neighbour's."""
    if strips is None:
        return slot, token, True
    left, y, b = corner(strips, slot, token, STRIP)
    x = left + (token & STRIP - 1)
    return b, y * strips.width + least(x, strips.width - 1), x < strips.width


def near(strips: Strips, slot: Value, token: Value, c: Static) -> tuple[Value, Value]:
    """The range that an owned token sees, in any one row of the other side's."""
    left, middle = corner(strips, slot, 0, c.config.strip)[0], (token & STRIP - 1) + (c.config.strip - STRIP) // 2
    start = most(middle - strips.radius, -left)
    return start, most(least(middle + strips.radius + 1, strips.width - left), start)


def stats_place(column: int, c: Static) -> tuple[Value, int]:
    """Where a step's stats have the eight from that column on, as a thread's part and a constant."""
    if not c.config.strip:
        return 0, column
    spare, (row, x) = c.stats_across - c.config.strip, divmod(column, c.config.strip)
    wrapped = 0 if x + 8 <= c.config.strip else select(x + 2 * (hw.lane() & 3) >= c.config.strip, spare, 0)
    return wrapped, column + row * spare + spare // 2
