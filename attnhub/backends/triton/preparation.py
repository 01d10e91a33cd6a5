"""The launches that work out each tile's run ahead of a kernel, and the tables that they fill."""

from __future__ import annotations

from attnhub.backends.triton.kernels import prepare
from attnhub.backends.triton.kernels.prepare import Findings, Room, Sizes
from attnhub.backends.triton.kernels.rows import Data, Rows
from attnhub.backends.triton.kernels.walk import RUN_FIELDS, Extent, Tables
from attnhub.backends.triton.operands import Operands
from attnhub.backends.triton.static import Walk
from attnhub.frameworks.triton import Buffer, Launch
from attnhub.plugin import key_ranges, tile_intervals

LIST_SIZE = 128  # A bound on each tile's list keeps memory linear in tokens.
_ALL_LISTS = 2**29  # Entries are counted in 32 bits.


def preparation(x: Operands, data: Data, walk: Walk, own: Extent, other: Extent) -> tuple[list[Launch], Tables]:
    if not walk.prepared:
        return [], Tables(None, None, None, None, None)
    p, hooks = x.problem, walk.hooks
    sizes = Sizes(p.b, p.hk if hooks.per_head else 1, own, other)
    count = (x.slots if hooks.per_slot else 1) * sizes.heads
    room = _room(x, walk, own, other, count) if walk.listed else Room(None, None, None)
    tables = Tables(
        runs=Buffer((count, own.tiles, RUN_FIELDS.value), "int32"),
        steps=Buffer((count * own.tiles * room.each + (room.pool or 0),), "int32") if walk.listed else None,
        rows=Buffer((len(Rows._fields), own.tokens), "int32") if walk.packed else None,
        other_valid=Buffer((other.tokens,), "int32") if walk.gaps else None,
        fallen=Buffer((1,), "int32") if walk.packed and not hooks.own_keys else None,
    )
    launches, findings = [], Findings(None, None)
    if walk.listed and walk.sorting == "scan":
        findings = Findings(None, Buffer((count, own.tiles, other.tiles), "int8"))
        launches.append(Launch(prepare.scan, count * own.tiles * other.tiles, (data, sizes, findings.classes), walk))
    elif hooks.planes and not (walk.sorting == "tokens" and hooks.own_keys):
        wide = any(array.dtype == "int64" for array in x.arrays)  # Without one, JAX may have no 64-bit types.
        findings = Findings(Buffer((count, hooks.planes, other.tiles), "int64" if wide else "int32"), None)
    if findings.extremes or walk.gaps:
        args = (data, sizes, tables.other_valid, findings.extremes)
        launches.append(Launch(prepare.survey, count * other.tiles, args, walk, warps=1))
    # One warp needs no barriers. More pay where a block searches, or has every query's list to read.
    warps = 8 if room.pool else 2 if walk.packed else 1
    blocks = count * own.tiles + (tables.fallen is not None)
    launches.append(Launch(prepare.prepare, blocks, (data, sizes, findings, room, tables), walk, warps))
    return launches, tables


def _room(x: Operands, walk: Walk, own: Extent, other: Extent, count: int) -> Room:
    p, each = x.problem, LIST_SIZE
    if walk.sorting == "tokens":
        rest = key_ranges(p.mask).rest
        assert p.most_keys is not None and rest is not None
        queries, keys = (walk.other, walk.own) if walk.hooks.own_keys else (walk.own, walk.other)
        each = queries.tokens * (p.most_keys // keys.tile + 2 * len(tile_intervals(rest).query_terms)) + 1
        if walk.hooks.own_keys:  # The lists of keys are as long in all as those of queries, but far less even.
            pool = count * (min(each, own.tiles) * other.tiles + own.tiles)
            return Room(1, min(pool, _ALL_LISTS), Buffer((1,), "int32", zeroed=True))
    return Room(max(min(each, other.tiles + 1, _ALL_LISTS // (count * own.tiles)), 1), None, None)
