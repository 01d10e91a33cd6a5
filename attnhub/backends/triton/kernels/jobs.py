"""Cuts the forward pass into `Jobs`, each of which takes a block for every key head, and merges their parts."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnhub.backends.triton.kernels import Block
from attnhub.backends.triton.kernels.order import Divisor, Place, divide
from attnhub.backends.triton.kernels.prepare import last_reached, run_of
from attnhub.backends.triton.kernels.rows import Data, index_of, solve, spoil, spot_of
from attnhub.backends.triton.kernels.sums import merge_row
from attnhub.backends.triton.kernels.tiles import Offset, Tokens
from attnhub.backends.triton.kernels.walk import Owned, TileRange, share_of

_AT_ONCE = tl.constexpr(256)  # sequences
MERGERS = tl.constexpr(4)  # blocks for each part and key head


class Share(NamedTuple):
    """A sequence's. It owns the tokens up to the next one's first, and its `live` tiles are those that hold queries."""

    first_job: Block
    first_part: Block
    first_token: Block
    stop_token: Block
    live: Block
    splits: Block


class Job(NamedTuple):
    slot: Block
    first: Block  # of its tile's rows
    rows: Block
    split: Block
    splits: Block


SHARE_FIELDS, JOB_FIELDS = tl.constexpr(len(Share._fields)), tl.constexpr(len(Job._fields))


class Roster(NamedTuple):
    shares: Block  # [SHARE_FIELDS, sequences + 1]. The last column has the numbers of jobs and of parts.
    sequences: Block
    heads: Divisor


class Parts(NamedTuple):
    """A part is a slot, and a row of its tile a token."""

    out: Tokens
    lse: Tokens
    jobs: Block  # [parts, JOB_FIELDS]


@triton.jit
def _greater(a: Block, b: Block) -> Block:
    return tl.maximum(a, b)


@triton.jit
def _extent(data: Data, sequences: Block, b: Block, owned: Block, walk: tl.constexpr) -> tuple[Share, Block, Block]:
    """The sequences' tokens and live tiles, then their tiles and their steps. Earlier ones own `owned` tokens."""
    zero, tokens = tl.zeros_like(b), data.tokens[0].to(tl.int32)
    first, stop = zero, zero + tokens
    q_stop, start, kv_stop = walk.hooks.in_use(data, b)
    if walk.packed_queries:  # Each token has one owner, even if the offsets fall.
        first = tl.associative_scan(tl.where(b == 0, 0, walk.hooks.own_start(data, b)), 0, _greater)
        first = tl.maximum(first, owned)
        stop = tl.where(b + 1 < sequences, tl.maximum(walk.hooks.own_start(data, b + 1), first), tokens)
    tiles = tl.where(b < sequences, tl.cdiv((stop - first) * walk.own.fold, walk.own.tile), 0)
    live = tl.minimum(tl.cdiv(tl.maximum(q_stop - first, 0) * walk.own.fold, walk.own.tile), tiles)
    return Share(zero, zero, first, stop, live, zero), tiles, tl.cdiv(tl.maximum(kv_stop - start, 0), walk.other.tile)


@triton.jit
def distribute(data: Data, roster: Roster, wanted: Block, shortest: Block, walk: tl.constexpr) -> None:
    """One block fills in the shares."""
    sequences, total, owned = roster.sequences, tl.full((), 0, tl.int64), 0
    for chunk in range(0, sequences, _AT_ONCE):
        share, tiles, steps = _extent(data, sequences, chunk + tl.arange(0, _AT_ONCE), owned, walk)
        total += tl.sum(share.live.to(tl.int64) * steps)
        owned = tl.max(share.first_token)
    longest = tl.minimum(tl.maximum(tl.cdiv(total, wanted), shortest), 1 << 30).to(tl.int32)

    jobs, parts, owned = 0, 0, 0
    for chunk in range(0, sequences, _AT_ONCE):
        b = chunk + tl.arange(0, _AT_ONCE)
        share, tiles, steps = _extent(data, sequences, b, owned, walk)
        splits = tl.maximum(tl.cdiv(steps, longest), 1)
        its_jobs, its_parts = tiles + share.live * (splits - 1), tl.where(splits > 1, share.live * splits, 0)
        first_job, first_part = jobs + tl.cumsum(its_jobs) - its_jobs, parts + tl.cumsum(its_parts) - its_parts
        share = Share(first_job, first_part, share.first_token, share.stop_token, share.live, splits)
        for n in tl.static_range(SHARE_FIELDS):
            tl.store(_field(roster, n, b), share[n], b < sequences)
        jobs, parts, owned = jobs + tl.sum(its_jobs), parts + tl.sum(its_parts), tl.max(share.first_token)
    tl.store(_field(roster, 0, sequences), jobs)
    tl.store(_field(roster, 1, sequences), parts)


@triton.jit
def _field(roster: Roster, n: tl.constexpr, b: Block) -> Block:
    return roster.shares + n * (roster.sequences + 1) + b


@triton.jit
def _first_job(roster: Roster, b: Block) -> Block:
    return tl.load(_field(roster, 0, tl.minimum(b, roster.sequences)))


@triton.jit
def find(roster: Roster) -> Block:
    """The sequence of this block's job, or the number of sequences if there are fewer jobs."""
    number = divide(tl.program_id(0), roster.heads)[0] + tl.zeros((1,), tl.int32)
    return tl.max(last_reached(roster, roster.sequences + 1, number, _first_job, _AT_ONCE))


@triton.jit
def take(data: Data, roster: Roster, b: Block, walk: tl.constexpr) -> tuple[Owned, Job, Block]:
    """This block's job, and its part. The last live tiles go first, as under a causal mask their walks are longest."""
    number, head = divide(tl.program_id(0), roster.heads)
    share = Share(*_fields(_field(roster, 0, b), roster.sequences + 1, SHARE_FIELDS))
    number -= share.first_job
    live = number < share.live * share.splits
    splits = tl.where(live, share.splits, 1)
    tile = tl.where(live, share.live - 1 - number // splits, number - share.live * (share.splits - 1))
    first = share.first_token * walk.own.fold + tile * walk.own.tile
    count = tl.minimum(share.stop_token * walk.own.fold - first, walk.own.tile)
    job = Job(b * (0 if walk.packed_queries else 1), first, count, number % splits, splits)

    index, stored = index_of(head, first, walk.own), tl.arange(0, walk.own.tile) < count
    spot = spot_of(data, job.slot, head, first, stored, walk.own, walk.hooks.own_tokens)
    rows = solve(data, b, index, walk.hooks)
    if walk.packed_queries:  # An earlier sequence has taken some of this one's tokens.
        rows = spoil(rows, walk.hooks.own_start(data, b) < share.first_token)
    run = run_of(rows, walk)
    if walk.hooks.has_rest:  # Every step is masked.
        run = TileRange(run.start, run.full_start, run.start, run.stop, run.steps, run.list_start, run.list_size)
    first_step, stop_step = share_of(run.steps, job.split, splits)
    own = Owned(Place(b, head, tile, job.split), index, spot, rows, run, first_step, stop_step)
    return own, job, share.first_part + number


@triton.jit
def _fields(first: Block, stride: Block, count: tl.constexpr) -> Block:
    found = ()
    for n in tl.static_range(count):
        found += (tl.load(first + n * stride),)
    return found


@triton.jit
def note(parts: Parts, part: Block, job: Job) -> None:
    for n in tl.static_range(JOB_FIELDS):
        tl.store(parts.jobs + part * JOB_FIELDS + n, job[n])


@triton.jit
def merge(roster: Roster, parts: Parts, out: Tokens, lse: Tokens, c: tl.constexpr) -> None:
    """The blocks of all a tile's parts take its rows in turn."""
    part, head = divide(tl.program_id(0) // MERGERS, roster.heads)
    job = Job(*_fields(parts.jobs + part * JOB_FIELDS, 1, JOB_FIELDS))
    if part < tl.load(_field(roster, 1, roster.sequences)):
        fold: tl.constexpr = c.walk.own.fold
        for row in range(job.split * MERGERS + tl.program_id(0) % MERGERS, job.rows, job.splits * MERGERS):
            target = Offset(job.slot, (job.first + row) // fold, head * fold + (job.first + row) % fold)
            source = Offset(part - job.split, row, head)
            merge_row(parts.out, parts.lse, source, 1, job.splits, out, lse, target, c.d_v)
