"""Cuts the forward pass into `Jobs`, finds a ticket's, and merges their parts."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from attnhub.backends.cute.arguments import Roster, Tokens, Work
from attnhub.backends.cute.kernels import Value
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.extremes import scan
from attnhub.backends.cute.kernels.flow import Var, array, count, divide, each, fold, least, most, repeat, select, when
from attnhub.backends.cute.kernels.graph import LOG2_E, Scope
from attnhub.backends.cute.static import SURVEYED, Static
from attnhub.plugin import ITEM_SIZES, expr

_AT_ONCE = 12  # parts that a warp has in flight


class Share(NamedTuple):
    """A sequence's. It owns the tokens up to the next one's first, and its `live` tiles are those that hold queries."""

    first_job: Value
    first_part: Value
    first_token: Value
    stop_token: Value
    live: Value
    splits: Value
    overtaken: Value  # 1 if it starts before an earlier sequence does


class Job(NamedTuple):
    slot: Value  # the sequence
    token: Value
    tokens: Value
    split: Value
    splits: Value
    overtaken: Value


class Delivery(NamedTuple):
    """What a consumer needs of a job. It travels in one word, as its item's `split`."""

    tokens: Value
    later: Value  # 1 for every split but the first
    part: Value  # -1 if the walk is whole

    @property
    def word(self) -> Value:
        return self.tokens | self.later << 8 | self.part + 1 << 9

    @staticmethod
    def of(word: Value) -> Delivery:
        return Delivery(word & 255, word >> 8 & 1, (word >> 9) - 1)


def _ceil(n: Value, by: Value) -> Value:
    return divide(n + by - 1, by)[0]


@contextlib.contextmanager
def _sequences(work: Work, c: Static) -> Iterator[tuple[Value, Share, Value, Value]]:
    """A loop that gives each thread a sequence: b, its tokens and live tiles, then its tiles and its steps."""
    sequences, tile, reached = work.data.sequences, c.own[0].tokens, Var(Int32(0))
    with count(0, sequences, SURVEYED) as chunk:
        b, first, stop, overtaken = chunk + hw.thread(), Int32(0), work.own_tokens, False
        at = Scope(work.data, c.graphs, b=least(b, sequences - 1))
        q_stop, start, kv_stop = (Int32(at(x)) for x in (expr.q_start + expr.q_len, *c.graphs.in_use))
        if c.packed_jobs:  # Each token has one owner, even if the offsets fall.
            following = Scope(work.data, c.graphs, b=least(b + 1, sequences - 1))(expr.q_start)
            first, furthest = scan(most(select(b == 0, 0, at(expr.q_start)), reached.get()), most)
            reached.set(furthest)
            stop = select(b + 1 < sequences, most(following, first), stop)
            overtaken = at(expr.q_start) < first
        tiles = select(b < sequences, _ceil(stop - first, tile), 0)
        live = least(_ceil(most(q_stop - first, 0), tile), tiles)
        yield (
            b,
            Share(0, 0, first, stop, live, 0, select(overtaken, 1, 0)),
            tiles,
            _ceil(most(kv_stop - start, 0), c.config.step),
        )


def distribute(work: Work, roster: Roster, c: Static) -> None:
    """One block fills in the shares."""
    total = Var(Int64(0))
    with _sequences(work, c) as (_, share, _, steps):
        total.set(total.get() + scan(Int64(share.live) * Int64(steps), operator.add)[1])
    longest = most(Int32(least((total.get() + roster.wanted - 1) // Int64(roster.wanted), 2**30)), roster.shortest)

    sums = Var(Int64(0))  # of jobs in the low word, and of parts in the high one
    with _sequences(work, c) as (b, share, tiles, steps):
        splits = most(_ceil(steps, longest), 1)
        own = Int64(tiles + share.live * (splits - 1)) + (Int64(select(splits > 1, share.live * splits, 0)) << 32)
        through, every = scan(own, operator.add)
        first = sums.get() + through - own
        share = share._replace(first_job=Int32(first), first_part=Int32(first >> 32), splits=splits)
        _write(roster.shares, b, share, b < work.data.sequences)
        sums.set(sums.get() + every)
    hw.store(roster.shares + Int64(work.data.sequences) * 32, [sums.get()], only_if=hw.thread() == 0)


def _write(table: Value, row: Value, fields: tuple[Value, ...], only_if: Value) -> None:
    words = [*map(Int32, (*fields, 0, 0, 0))]
    for n in (0, 4):
        hw.store(table + Int64(row) * 32, words[n : n + 4], 4 * n, only_if)


def _read(table: Value, row: Value, fields: int) -> list[Value]:
    return [x for n in range(0, fields, 4) for x in hw.load(table + Int64(row) * 32, Int32, 4, 4 * n)][:fields]


def number_of_jobs(work: Work, roster: Roster) -> Value:
    return hw.uniform(_read(roster.shares, work.data.sequences, 1)[0])


def take(number: Value, work: Work, roster: Roster, c: Static) -> tuple[Job, Delivery]:
    """For a warp. A sequence's last live tiles go first, as under a causal mask their walks are the longest.

    Where walks are split, jobs come from both ends in turn: decoding waits for memory while a prompt waits for matmuls.
    """
    total, parts = map(hw.uniform, _read(roster.shares, work.data.sequences, 2))
    number = select(parts == 0, number, select(number & 1 == 0, number >> 1, total - 1 - (number >> 1)))
    found, spacing = Var(Int32(0)), Var(work.data.sequences)
    with repeat() as again:
        step = (spacing.get() + 31) >> 5
        (first,) = _read(roster.shares, least(found.get() + step * hw.lane(), work.data.sequences), 1)
        found.set(found.get() + step * (hw.first_bit(Int32(cute.arch.vote_ballot_sync(first > number))) - 1))
        spacing.set(step)
        again(step > 1)
    share = Share(*map(hw.uniform, _read(roster.shares, found.get(), len(Share._fields))))
    number, size = number - share.first_job, c.own[0].tokens
    live = number < share.live * share.splits
    splits = select(live, share.splits, 1)
    from_last, split = divide(number, splits)
    token = share.first_token + size * select(
        live, share.live - 1 - from_last, number - share.live * (share.splits - 1)
    )
    job = Job(found.get(), token, least(share.stop_token - token, size), split, splits, share.overtaken)
    part = share.first_part + number
    _write(roster.notes, part, job, (splits > 1) & (hw.lane() == 0))
    return job, Delivery(job.tokens, least(split, 1), select(splits > 1, part, -1))


def merge(roster: Roster, sequences: Value, heads: Value, out: Tokens, lse: Tokens | None, c: Static) -> None:
    """A block for each part and fold of heads. The warps of all a tile's take its rows in turn."""
    hw.follow_last_kernel()
    (part, folds), warps = divide(cute.arch.block_idx()[0], heads), cute.arch.block_dim()[0] >> 5
    job, dtype = Job(*_read(roster.notes, part, len(Job._fields))), str(c.direct)
    columns = array((least(4 * hw.lane() + n, c.d_v - 4) for n in range(0, c.d_v, 128)), -1, 1)
    with (
        when(part < _read(roster.shares, sequences, 2)[1]),
        count(job.split * warps + (hw.thread() >> 5), job.tokens * c.fold, job.splits * warps) as row,
    ):
        token, head = divide(row, c.fold)
        head += folds * c.fold
        level, total, sums = (
            Var(Float32(-math.inf)),
            Var(Float32(0.0)),
            Var(array([Float32(0.0)] * 4 * columns.size, -1, 4)),
        )
        with count(0, job.splits, _AT_ONCE) as first:
            slots = [part - job.split + least(first + n, job.splits - 1) for n in range(_AT_ONCE)]
            logs = [hw.load(roster.lse.at(slot, token, head), Float32)[0] for slot in slots]
            starts = (roster.out.at(slot, token, head) + 4 * column for slot in slots for column in columns.ravel())
            values = array((x for start in starts for x in hw.load(start, Float32, 4)), _AT_ONCE, -1, 4)
            logs = [select(first + n < job.splits, x, -math.inf) for n, x in enumerate(logs)]
            highest = fold(cute.arch.fmax, array([level.get(), *logs]))
            shift = select(highest == -math.inf, 0.0, highest)
            rescale, *weights = (hw.exp2((x - shift) * LOG2_E) for x in (level.get(), *logs))
            running = each(operator.mul, sums.get(), rescale)
            for weight, value in zip(weights, values, strict=True):
                running = each(hw.fma, value, weight, running)
            level.set(highest)
            total.set(total.get() * rescale + fold(operator.add, array(weights)))
            sums.set(running)
        normal = select(total.get() == 0.0, 0.0, hw.approximate("rcp", total.get()))
        target, size = out.at(job.slot, job.token + token, head), ITEM_SIZES[dtype]
        for column, four in zip(columns.ravel(), each(operator.mul, sums.get(), normal), strict=True):
            hw.store_as(target + column * size, four, dtype)
        if lse is not None:
            row_lse = level.get() + hw.approximate("lg2", total.get()) * (1 / LOG2_E)
            hw.store(lse.at(job.slot, job.token + token, head), [row_lse], only_if=hw.lane() == 0)
