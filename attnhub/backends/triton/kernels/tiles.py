"""Loads, stores and matmuls of tiles. A tile is a tuple of `[rows, part]` blocks, one for each part of a `Width`."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block, Tile


class Tokens(NamedTuple):
    """An array indexed by slot, token and head, whatever order it is stored in."""

    base: Block
    slot_stride: Block
    token_stride: Block
    head_stride: Block


class Addresses(NamedTuple):
    """Each row of a tile starts at `near + far`: see `lanes`."""

    near: Block
    far: Block


@triton.jit
def unfold(first: Block, side: tl.constexpr) -> tuple[Block, Block]:
    """The token, and the head within its group, of each row of the tile that starts at row `first`."""
    lane = tl.arange(0, side.tile)
    if side.tile % side.fold == 0:
        # Tiles start on whole tokens, so all but one term is the same for every tile.
        return first // side.fold + lane // side.fold, lane % side.fold
    else:
        return (first + lane) // side.fold, (first + lane) % side.fold


@triton.jit
def lanes(side: tl.constexpr) -> tuple[Block, Block]:
    """A tile's row numbers as a sum: the part that comes from the thread, and that which comes from the register.

    The second folds to constants. Kept apart, they cost one address and one bound for a thread, not for each row.
    """
    lane = tl.arange(0, side.tile)
    return lane % side.sweep, lane // side.sweep * side.sweep


@triton.jit
def _offsets(array: Tokens, row: Block, side: tl.constexpr) -> Block:
    return row // side.fold * array.token_stride + row % side.fold * array.head_stride


@triton.jit
def locate(array: Tokens, slot: Block, head: Block, first: Block, side: tl.constexpr) -> Addresses:
    """The tile that starts at row `first`. `head` is a key head."""
    origin = array.base + slot * array.slot_stride + head * side.fold * array.head_stride
    if side.tile % side.fold == 0:
        near, far = lanes(side)
        origin += first // side.fold * array.token_stride
        return Addresses(origin + _offsets(array, near, side), _offsets(array, far, side))
    else:
        row = first + tl.arange(0, side.tile)
        return Addresses(origin + _offsets(array, row, side), tl.zeros_like(row))


@triton.jit
def addresses(array: Tokens, slot: Block, head: Block, first: Block, side: tl.constexpr) -> Block:
    """Likewise for an array with one value a row."""
    rows = locate(array, slot, head, first, side)
    return rows.near + rows.far


@triton.jit
def _part(rows: Addresses, keep: Block, width: tl.constexpr, n: tl.constexpr) -> tuple[Block, Block]:
    column = width.starts[n] + tl.arange(0, width.parts[n])
    pointers = rows.near[:, None] + column[None, :] + rows.far[:, None]
    if width.starts[n] + width.parts[n] > width.size:
        return pointers, keep[:, None] & (column < width.size)[None, :]
    else:
        return pointers, keep[:, None]


@triton.jit
def load(rows: Addresses, keep: Block, width: tl.constexpr) -> Tile:
    """Rows that are not kept read as zeros."""
    tile = ()
    for n in tl.static_range(len(width.parts)):
        pointers, mask = _part(rows, keep, width, n)
        tile += (tl.load(pointers, mask, other=0.0),)
    return tile


@triton.jit
def store(rows: Addresses, keep: Block, tile: Tile, width: tl.constexpr) -> None:
    for n in tl.static_range(len(width.parts)):
        pointers, mask = _part(rows, keep, width, n)
        tl.store(pointers, tile[n].to(pointers.dtype.element_ty), mask)


@triton.jit
def zeros(rows: tl.constexpr, width: tl.constexpr) -> Tile:
    tile = ()
    for n in tl.static_range(len(width.parts)):
        tile += (tl.zeros((rows, width.parts[n]), tl.float32),)
    return tile


@triton.jit
def cast(tile: Tile, dtype: tl.constexpr) -> Tile:
    return [part.to(tl.float32).to(dtype) for part in tile]


@triton.jit
def rescale(tile: Tile, factor: Block) -> Tile:
    return [part * factor[:, None] for part in tile]


@triton.jit
def settle(tile: Tile, factor: Block, scrub: tl.constexpr) -> Tile:
    """Each row times its factor. With `scrub`, a factor of 0 gives 0 even where the row holds NaN."""
    tile = rescale(tile, factor)
    if scrub:
        tile = [tl.where(factor[:, None] == 0, 0.0, part) for part in tile]
    return tile


@triton.jit
def row_products(a: Tile, b: Tile) -> Block:
    """Each row of a times the same row of b."""
    total = 0.0
    for n in tl.static_range(len(a)):
        total += tl.sum(a[n].to(tl.float32) * b[n].to(tl.float32), 1)
    return total


@triton.jit
def pair_products(a: Tile, b: Tile, precision: tl.constexpr) -> Block:
    """a @ b.T"""
    total = tl.dot(a[0], tl.trans(b[0]), input_precision=precision)
    for n in tl.static_range(1, len(a)):
        total = tl.dot(a[n], tl.trans(b[n]), total, input_precision=precision)
    return total


@triton.jit
def accumulate(total: Tile, weights: Block, tile: Tile, precision: tl.constexpr) -> Tile:
    """total + weights @ tile"""
    weights = weights.to(tile[0].dtype)
    updated = ()
    for n in tl.static_range(len(tile)):
        updated += (tl.dot(weights, tile[n], total[n], input_precision=precision),)
    return updated
