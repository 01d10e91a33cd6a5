"""Loads, stores and matmuls of tiles. A tile is a tuple of `[rows, part]` blocks, one for each part of a `Width`."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block, Tile
from attnhub.plugin import FP8_LARGEST

_LARGEST = tl.constexpr(FP8_LARGEST)


class Tokens(NamedTuple):
    """An array indexed by slot, token and head, whatever order it is stored in."""

    base: Block
    slot_stride: Block
    token_stride: Block
    head_stride: Block


class Strided(NamedTuple):
    """Tokens whose entries need not lie side by side."""

    base: Block
    slot_stride: Block
    token_stride: Block
    head_stride: Block
    column_stride: Block


class Offset(NamedTuple):
    slot: Block
    token: Block
    head: Block


class Spot(NamedTuple):
    """Where a tile's rows are: at `origin + near + far`, if they are to be kept.

    `near` is the part that comes from the thread, and `far` that which comes from the register, and folds to constants.
    Kept apart, they cost a thread one address, and not one for each of its rows.
    """

    origin: Offset
    near: Offset
    far: Offset
    keep: Block


@triton.jit
def moved(spot: Spot, slots: Block) -> Spot:
    return Spot(Offset(spot.origin.slot + slots, spot.origin.token, spot.origin.head), spot.near, spot.far, spot.keep)


@triton.jit
def _step(array: Tokens, by: Offset) -> Block:
    return by.slot * array.slot_stride + by.token * array.token_stride + by.head * array.head_stride


@triton.jit
def addresses(array: Tokens, spot: Spot) -> Block:
    """Of each row's first entry."""
    return array.base + _step(array, spot.origin) + _step(array, spot.near) + _step(array, spot.far)


@triton.jit
def _part(array: Tokens, spot: Spot, width: tl.constexpr, n: tl.constexpr) -> tuple[Block, Block]:
    column = width.starts[n] + tl.arange(0, width.parts[n])
    near = array.base + _step(array, spot.origin) + _step(array, spot.near)
    along = column * array[4] if len(array) > 4 else column
    pointers = near[:, None] + along[None, :] + _step(array, spot.far)[:, None]
    if width.starts[n] + width.parts[n] > width.size:
        return pointers, spot.keep[:, None] & (column < width.size)[None, :]
    else:
        return pointers, spot.keep[:, None]


@triton.jit
def load(array: Tokens, spot: Spot, width: tl.constexpr) -> Tile:
    """Rows that are not kept read as zeros."""
    tile = ()
    for n in tl.static_range(len(width.parts)):
        pointers, mask = _part(array, spot, width, n)
        tile += (tl.load(pointers, mask, other=0.0),)
    return tile


@triton.jit
def store(array: Tokens, spot: Spot, tile: Tile, width: tl.constexpr) -> None:
    for n in tl.static_range(len(width.parts)):
        pointers, mask = _part(array, spot, width, n)
        values = tile[n]
        if pointers.dtype.element_ty.is_fp8():
            values = tl.minimum(tl.maximum(values, -_LARGEST, tl.PropagateNan.ALL), _LARGEST, tl.PropagateNan.ALL)
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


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
def widen(tile: Tile, dtype: tl.constexpr, pinned: tl.constexpr) -> Tile:
    """From fp8. Triton's own way to bfloat16 takes an instruction that runs at an eighth of the full rate.

    Unless it is `pinned`, Triton moves the widening past the change of layout, which transposes byte by byte.
    """
    if tile[0].dtype != dtype:
        tile = [part.to(tl.float16) for part in tile]
        if dtype == tl.bfloat16:
            tile = cast(tile, dtype)
        if pinned:
            tile = [tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2) for x in tile]
    return tile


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
