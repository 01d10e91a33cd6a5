"""Works out each tile's run once for all heads, where that takes a search or more of the mask than its ranges.

`survey` gives a block one tile of the walked side, and `scan` one pair of tiles. `prepare` follows either, and gives a
block one tile of the owned side. There is a table for each slot and each key head only if the mask reads b and h.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block, Tile
from attnhub.backends.triton.kernels.rows import Data, Index, Rows, index_of, solve
from attnhub.backends.triton.kernels.scores import Pairs, hide
from attnhub.backends.triton.kernels.walk import RUN_FIELDS, Extent, Tables, TileRange, range_of

_FAR = tl.constexpr(2**31 - 1)
# Each round of the search waits for memory once, so it is 16-way: three rounds cover 4096 sequences.
_WAYS = tl.constexpr(16)
_OFFSETS_AT_ONCE = tl.constexpr(1024)


class Sizes(NamedTuple):
    sequences: Block
    heads: Block  # that have tables
    own: Extent
    other: Extent


class Findings(NamedTuple):
    """What is known of the walked tiles. Each is None where the call has no need of it."""

    extremes: Block  # [tables, terms, 2, other tiles], from `survey`; floats are stored by their bits
    classes: Block  # [tables, own tiles, other tiles], from `scan`: 1 if some entry is visible, 3 if every one is


class Room(NamedTuple):
    """Each tile has `each` entries of the lists to itself. It may claim more from a pool, which follows those."""

    each: Block
    pool: Block
    claimed: Block  # a zeroed counter


@triton.jit
def _place(tiles: Block, sizes: Sizes, block: Block) -> tuple[Block, Block, Block]:
    return block // tiles // sizes.heads, block // tiles % sizes.heads, block % tiles


@triton.jit
def survey(data: Data, sizes: Sizes, valid_out: Block, extremes: Block, walk: tl.constexpr) -> None:
    """Writes which tokens are valid, and the extremes of each of the mask's terms."""
    slot, head, tile = _place(sizes.other.tiles, sizes, tl.program_id(0))
    index = index_of(head, tile * walk.other.tile, walk.other)
    token = index.base + index.lane
    b = last_reached(data, sizes.sequences, token, walk.hooks.other_start, _WAYS) if walk.packed else slot
    valid = walk.hooks.other_valid(data, b, index)
    if walk.gaps:
        tl.store(valid_out + token, valid.to(tl.int32), token < sizes.other.tokens)
    if extremes is not None:
        found = _extremes(walk.hooks.other_terms(data, b, index), valid)
        if walk.hooks.on_grid:
            found += (tl.min(valid.to(tl.int32)), tl.max(valid.to(tl.int32)))
        planes = extremes + (tl.program_id(0) // sizes.other.tiles).to(tl.int64) * len(found) * sizes.other.tiles
        for n in tl.static_range(len(found)):
            bits = found[n].to(tl.int32, bitcast=True) if found[n].dtype.is_floating() else found[n]
            tl.store(planes + n * sizes.other.tiles + tile, bits.to(extremes.dtype.element_ty))


@triton.jit
def scan(data: Data, sizes: Sizes, classes: Block, walk: tl.constexpr) -> None:
    """Looks at every entry, for a mask that reads an array of as many."""
    slot, head, tile = _place(sizes.own.tiles, sizes, tl.program_id(0) // sizes.other.tiles)
    first = tl.program_id(0) % sizes.other.tiles * walk.other.tile
    own = index_of(head, tile * walk.own.tile, walk.own)
    rows = solve(data, slot, own, walk.hooks)
    pairs = Pairs(data, rows, own, index_of(head, first, walk.other), first)
    seen = hide(tl.zeros((walk.own.tile, walk.other.tile), tl.float32), pairs, walk) == 0
    every = tl.min((seen | (rows.start >= rows.stop)[:, None]).to(tl.int32))
    tl.store(classes + tl.program_id(0), (tl.max(seen.to(tl.int32)) * (1 + 2 * every)).to(tl.int8))


@triton.jit
def prepare(data: Data, sizes: Sizes, findings: Findings, room: Room, tables: Tables, walk: tl.constexpr) -> None:
    """Where `tables.fallen` is wanted, one more block fills it in."""
    if tables.fallen is None:
        _prepare_tile(data, sizes, findings, room, tables, walk)
    elif tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(tables.fallen, _any_fall(data, sizes.sequences, walk.hooks))
    else:
        _prepare_tile(data, sizes, findings, room, tables, walk)


@triton.jit
def _any_fall(data: Data, sequences: Block, hooks: tl.constexpr) -> Block:
    fell = tl.zeros((_OFFSETS_AT_ONCE,), tl.int1)
    for chunk in range(1, sequences, _OFFSETS_AT_ONCE):
        b = tl.minimum(chunk + tl.arange(0, _OFFSETS_AT_ONCE), sequences - 1)
        fell |= hooks.own_start(data, b) < hooks.own_start(data, b - 1)
        fell |= hooks.other_start(data, b) < hooks.other_start(data, b - 1)
    return tl.max(fell.to(tl.int32))


@triton.jit
def _prepare_tile(data: Data, sizes: Sizes, findings: Findings, room: Room, tables: Tables, walk: tl.constexpr) -> None:
    slot, head, tile = _place(sizes.own.tiles, sizes, tl.program_id(0))
    index = index_of(head, tile * walk.own.tile, walk.own)
    token = index.base + index.lane
    b = last_reached(data, sizes.sequences, token, walk.hooks.own_start, _WAYS) if walk.packed else slot
    rows = solve(data, b, index, walk.hooks)
    if walk.packed:
        for n in tl.static_range(len(rows)):
            tl.store(tables.rows + sizes.own.tokens.to(tl.int64) * n + token, rows[n], token < sizes.own.tokens)

    run = run_of(rows, walk)
    if walk.listed:
        if walk.sorting == "tokens" and not walk.hooks.own_keys:
            own = _each_token(data, slot, head, tile + tl.zeros((1,), tl.int32), walk.own, walk.hooks.own_terms)
        else:
            own = _extremes(walk.hooks.own_terms(data, b, index), rows.start < rows.stop)
        list_start, list_size = tl.program_id(0) * room.each, room.each
        if room.claimed is not None:
            needed = _list_steps(data, sizes, findings, own, run, tables.steps, list_start, 0, walk).list_size + 1
            offset = tl.atomic_add(room.claimed, needed.to(tl.uint32), sem="relaxed").to(tl.int32)
            granted = (offset >= 0) & (offset <= room.pool - needed)
            list_start = tl.where(granted, tl.num_programs(0) * room.each + offset, list_start)
            list_size = tl.where(granted, needed, list_size)
        run = _list_steps(data, sizes, findings, own, run, tables.steps, list_start, list_size, walk)
    for n in tl.static_range(RUN_FIELDS):
        tl.store(tables.runs + tl.program_id(0).to(tl.int64) * RUN_FIELDS + n, run[n])


@triton.jit
def run_of(rows: Rows, walk: tl.constexpr) -> TileRange:
    """A row that sees nothing is zeroed at the end whatever it gathered, so it has no say here."""
    alive = rows.start < rows.stop
    stop = tl.max(tl.where(alive, rows.stop, 0))
    start = tl.minimum(tl.min(tl.where(alive, rows.start, _FAR)), stop)
    full_stop = tl.minimum(tl.min(tl.where(alive, rows.stop, _FAR)), stop)
    return range_of(start, tl.max(tl.where(alive, rows.start, 0)), full_stop, stop, walk)


@triton.jit
def last_reached(source: Tile, sequences: Block, at: Block, start_of: tl.constexpr, ways: tl.constexpr) -> Block:
    """The last sequence b whose `start_of(source, b)` is at or before each of `at`, else the first."""
    spacing = 1
    while spacing <= (sequences - 1) // ways:
        spacing *= ways
    b = tl.zeros_like(at)
    while spacing > 0:
        ahead = b[:, None] + spacing * tl.minimum(tl.arange(0, ways), sequences // spacing + 1)[None, :]
        reached = (ahead < sequences) & (start_of(source, ahead) <= at[:, None])
        b = tl.max(tl.where(reached, ahead, b[:, None]), 1)
        spacing //= ways
    return b


@triton.jit
def _extremes(terms: Tile, counted: Block) -> Tile:
    """(low, high, low, high, ...)"""
    found = ()
    for n in tl.static_range(len(terms)):
        if terms[n].dtype.is_floating():
            found += (tl.min(tl.where(counted, terms[n], float("inf"))),)
            found += (tl.max(tl.where(counted, terms[n], float("-inf"))),)
        else:
            most = tl.full((), (1 << terms[n].dtype.primitive_bitwidth - 1) - 1, terms[n].dtype)
            found += (tl.min(tl.where(counted, terms[n], most)), tl.max(tl.where(counted, terms[n], -most - 1)))
    return found


@triton.jit
def _each_token(data: Data, slot: Block, head: Block, tile: Block, side: tl.constexpr, terms_of: tl.constexpr) -> Tile:
    """The terms of some tiles of queries, `[tiles, tokens]`, as extremes. They are the same for a whole group."""
    token = (tile * side.tile // side.fold)[:, None] + tl.arange(0, side.tokens)[None, :]
    terms, found = terms_of(data, slot, Index(0, token, head * side.fold)), ()
    for n in tl.static_range(len(terms)):
        found += (terms[n], terms[n])
    return found


@triton.jit
def _sort(
    data: Data, sizes: Sizes, findings: Findings, own: Tile, tile: Block, inside: Block, walk: tl.constexpr
) -> tuple[Block, Block]:
    """Whether some entry, and whether every one, of each of these walked tiles may be visible."""
    if walk.sorting == "scan":
        found = tl.load(findings.classes + tl.program_id(0).to(tl.int64) * sizes.other.tiles + tile, inside, other=0)
        return found > 0, found > 1
    else:
        if walk.sorting == "tokens" and walk.hooks.own_keys:
            slot, head, _ = _place(sizes.own.tiles, sizes, tl.program_id(0))
            other = _each_token(data, slot, head, tile, walk.other, walk.hooks.other_terms)
        else:
            other = ()
            table = (tl.program_id(0) // sizes.own.tiles).to(tl.int64)
            for n in tl.static_range(walk.hooks.planes):
                plane = findings.extremes + (table * walk.hooks.planes + n) * sizes.other.tiles
                other += (tl.load(plane + tile, inside, other=0)[:, None],)
        some, every = walk.hooks.classify(data, own, other)
        some, every = some & inside[:, None], every & inside[:, None]
        return tl.max(some.to(tl.int32), 1) > 0, tl.min(every.to(tl.int32), 1) > 0


@triton.jit
def _list_steps(
    data: Data,
    sizes: Sizes,
    findings: Findings,
    own: Tile,
    run: TileRange,
    steps: Block,
    list_start: Block,
    list_size: Block,
    walk: tl.constexpr,
) -> TileRange:
    """Lists the run's tiles that may hold a visible entry. Given no room, it says in `list_size` how many they are.

    If they outnumber the list, its last entry starts a tail that takes in every `pitch`th tile up to the last of
    them, and `full_stop` is drawn back to the first tile of that tail which needs the mask.
    """
    stop_tile = tl.cdiv(run.stop, walk.other.tile)
    count, tail, last, masked_from, pitch = 0, 0, 0, stop_tile, walk.hooks.pitch(data)
    for chunk in range(run.start // walk.other.tile, stop_tile, walk.tiles_at_once):
        tile = chunk + tl.arange(0, walk.tiles_at_once)
        in_line = (tile - tl.program_id(0) % sizes.own.tiles) % pitch == 0
        some, every = _sort(data, sizes, findings, own, tile, in_line & (tile < stop_tile), walk)
        partial = (every == 0) | (tile * walk.other.tile < run.full_start)
        position = count + tl.cumsum(some.to(tl.int32)) - 1
        tl.store(steps + list_start + position, 2 * tile + partial.to(tl.int32), some & (position < list_size))
        count += tl.sum(some.to(tl.int32))
        tail = tl.maximum(tail, tl.max(tl.where(some & (position == list_size - 1), tile, 0)))
        last = tl.maximum(last, tl.max(tl.where(some, tile, 0)))
        in_tail = in_line & (position >= list_size - 1)
        masked_from = tl.minimum(masked_from, tl.min(tl.where(in_tail & partial, tile, stop_tile)))
    full_stop = tl.minimum(run.full_stop, masked_from * walk.other.tile)
    walked = tl.where(count < list_size, count, list_size + (last - tail) // pitch)
    return TileRange(
        run.start, run.full_start, full_stop, run.stop, walked, list_start, tl.where(list_size > 0, list_size, count)
    )
