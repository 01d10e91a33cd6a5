"""A picture of a mask: text in a terminal, and an image in a notebook."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

_TEXT_CELLS, _IMAGE_CELLS = 32, 256  # at most, on each axis
_SHADES = ".:+*#"  # none, up to a third, up to two thirds, more, all
_HIDDEN, _KEPT = np.array([238, 238, 238]), np.array([23, 63, 138])


class Picture:
    """Queries run down and keys across. Where a cell holds several pairs, its shade is the share that is kept.

    `shares(rows, columns)` gives those shares, for cells of so many queries and keys.
    """

    def __init__(self, sq: int, sk: int, shares: Callable[[int, int], Any]) -> None:
        self._sizes, self.shares = (sq, sk), shares

    def __repr__(self) -> str:
        rows, columns = self._cell(_TEXT_CELLS)
        shares = self.shares(rows, columns)
        levels = np.where(shares == 1, 4, np.ceil(shares * 3)).astype(int)
        lines = [" ".join(_SHADES[level] for level in row) for row in levels]
        if (rows, columns) != (1, 1):
            lines.append(
                f"Each cell is {rows} x {columns} pairs, from {_SHADES[0]} (none) to {_SHADES[-1]} (all kept)."
            )
        return "\n".join(lines)

    def _repr_png_(self) -> bytes:
        shares = self.shares(*self._cell(_IMAGE_CELLS))
        ink = np.where(shares > 0, 0.25 + 0.75 * shares, 0)[..., None]  # so that a thin band still shows
        zoom = min(_IMAGE_CELLS // max(shares.shape), 16)
        return _png((_HIDDEN + ink * (_KEPT - _HIDDEN)).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1))

    def _cell(self, cells: int) -> list[int]:
        return [-(-size // cells) for size in self._sizes]


def _png(pixels: Any) -> bytes:
    height, width, _ = pixels.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),  # 8 bits each of red, green and blue
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
