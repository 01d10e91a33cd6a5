"""Works out each tile's run once for all heads, where that takes a search or reads the mask's arrays.

`survey` gives a block one tile of the walked side; `prepare`, which follows it, one tile of the owned side.
"""

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.tiles import unfold
from attnhub.backends.triton.kernels.walk import RUN_FIELDS, Data, Extent, Tables, TileRange, range_of, solve_rows

_FAR = tl.constexpr(2**31 - 1)
_FARTHER = tl.constexpr(2**63 - 1)
# Each round of the search waits for memory once, so it is 16-way: three rounds cover 4096 sequences.
_WAYS = tl.constexpr(16)
_TILES_AT_ONCE = tl.constexpr(256)


@triton.jit
def survey(data: Data, sequences: Block, other: Extent, valid_out: Block, extremes: Block, walk: tl.constexpr) -> None:
    """Writes which tokens are valid, and the extremes of each of the mask's terms: `[slots, terms, 2, tiles]`."""
    slot, tile = tl.program_id(0) // other.tiles, tl.program_id(0) % other.tiles
    token, member = unfold(tile * walk.other.tile, walk.other)
    b = _sequence_of(data, sequences, token, walk.hooks.other_start) if walk.packed else slot
    valid = walk.hooks.other_valid(data, b, token)
    if walk.gaps:
        tl.store(valid_out + token, valid.to(tl.int32), (token < other.tokens) & (member == 0))
    if walk.hooks.terms > 0:
        found = _extremes(walk.hooks.other_terms(data, b, token), valid)
        for n in tl.static_range(len(found)):
            tl.store(
                extremes + (slot.to(tl.int64) * len(found) + n) * other.tiles + tile,
                found[n].to(extremes.dtype.element_ty),
            )


@triton.jit
def prepare(
    data: Data, sequences: Block, own: Extent, other: Extent, extremes: Block, tables: Tables, walk: tl.constexpr
) -> None:
    slot, tile = tl.program_id(0) // own.tiles, tl.program_id(0) % own.tiles
    token, member = unfold(tile * walk.own.tile, walk.own)
    b = _sequence_of(data, sequences, token, walk.hooks.own_start) if walk.packed else slot
    rows = solve_rows(data, b, token, walk)
    if walk.packed:
        for n in tl.static_range(len(rows)):
            tl.store(tables.rows + own.tokens.to(tl.int64) * n + token, rows[n], (token < own.tokens) & (member == 0))

    # A row that sees nothing is zeroed at the end whatever it gathered, so it has no say here.
    alive = rows.start < rows.stop
    stop = tl.max(tl.where(alive, rows.stop, 0))
    start = tl.minimum(tl.min(tl.where(alive, rows.start, _FAR)), stop)
    full_stop = tl.minimum(tl.min(tl.where(alive, rows.stop, _FAR)), stop)
    run = range_of(start, tl.max(tl.where(alive, rows.start, 0)), full_stop, stop, walk.other)
    if walk.listed:
        own_extremes = _extremes(walk.hooks.own_terms(data, b, token), alive)
        run = _list_steps(data, run, own_extremes, other, extremes, slot, tables, walk)
    for n in tl.static_range(RUN_FIELDS):
        tl.store(tables.runs + tl.program_id(0).to(tl.int64) * RUN_FIELDS + n, run[n])


@triton.jit
def _sequence_of(data: Data, sequences: Block, token: Block, start_of: tl.constexpr) -> Block:
    """The last sequence that starts at or before each token, else the first."""
    spacing = 1
    while spacing * _WAYS < sequences:
        spacing *= _WAYS
    b = tl.zeros_like(token)
    while spacing > 0:
        ahead = b[:, None] + spacing * tl.arange(0, _WAYS)[None, :]
        reached = (ahead < sequences) & (start_of(data, ahead) <= token[:, None])
        b = tl.max(tl.where(reached, ahead, b[:, None]), 1)
        spacing //= _WAYS
    return b


@triton.jit
def _extremes(terms: Block, counted: Block) -> Block:
    found = ()
    for n in tl.static_range(len(terms)):
        term = terms[n].to(tl.int64)
        found += (tl.min(tl.where(counted, term, _FARTHER)), tl.max(tl.where(counted, term, -_FARTHER - 1)))
    return found


@triton.jit
def _list_steps(
    data: Data,
    run: TileRange,
    own_extremes: Block,
    other: Extent,
    extremes: Block,
    slot: Block,
    tables: Tables,
    walk: tl.constexpr,
) -> TileRange:
    """Lists the run's tiles that may hold a visible entry.

    If they outnumber the list, its last entry starts a tail that takes in every tile up to the last of them, and
    `full_stop` is drawn back to the first tile of that tail which needs the mask.
    """
    steps = tables.steps + tl.program_id(0).to(tl.int64) * tables.list_size
    stop_tile = tl.cdiv(run.stop, walk.other.tile)
    count, tail, last, masked_from = 0, 0, 0, stop_tile
    for chunk in range(run.start // walk.other.tile, stop_tile, _TILES_AT_ONCE):
        tile = chunk + tl.arange(0, _TILES_AT_ONCE)
        inside = tile < stop_tile
        other_extremes = ()
        for n in tl.static_range(2 * walk.hooks.terms):
            plane = extremes + (slot.to(tl.int64) * (2 * walk.hooks.terms) + n) * other.tiles
            other_extremes += (tl.load(plane + tile, inside, other=0),)
        some, every = walk.hooks.classify(data, own_extremes, other_extremes)
        some &= inside
        partial = (every == 0) | (tile * walk.other.tile < run.full_start)
        position = count + tl.cumsum(some.to(tl.int32)) - 1
        tl.store(steps + position, 2 * tile + partial.to(tl.int32), some & (position < tables.list_size))
        in_tail = position >= tables.list_size - 1
        count += tl.sum(some.to(tl.int32))
        tail = tl.maximum(tail, tl.max(tl.where(some & (position == tables.list_size - 1), tile, 0)))
        last = tl.maximum(last, tl.max(tl.where(some, tile, 0)))
        masked_from = tl.minimum(masked_from, tl.min(tl.where(in_tail & partial, tile, stop_tile)))
    count = tl.where(count < tables.list_size, count, tables.list_size + last - tail)
    return TileRange(
        run.start, run.full_start, tl.minimum(run.full_stop, masked_from * walk.other.tile), run.stop, count
    )
