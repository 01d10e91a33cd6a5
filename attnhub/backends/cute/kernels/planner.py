"""The warp that takes items of work, longest first, and breaks each into steps for the loader."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Int32, cute

from attnhub.backends.cute.arguments import Roster, Work
from attnhub.backends.cute.kernels import Value, Values, extremes, jobs
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.cuts import Chain, Comb, Cut, JobCut, Slide
from attnhub.backends.cute.kernels.extremes import over_warp
from attnhub.backends.cute.kernels.flow import Var, array, count, divide, each, fold, least, most, repeat, select, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.listing import list_steps
from attnhub.backends.cute.kernels.pipeline import Cursor, Ring
from attnhub.backends.cute.kernels.rows import PADDING, Rows, rows_of
from attnhub.backends.cute.kernels.steps import (
    CLOSES,
    DIRTY,
    DONE,
    IDLE,
    OPENS,
    OWN_DIRTY,
    PARTIAL,
    REST,
    Item,
    Step,
    nowhere,
)
from attnhub.backends.cute.static import Static
from attnhub.plugin import expr

_FAR = 2**31 - 1


class TileRange(NamedTuple):
    """In the other side's tokens: all that some owned row sees, and within that, what every one does."""

    start: Value
    full_start: Value
    full_stop: Value
    stop: Value


def plan(ring: Ring, prefetch: Callable[[Item], None], work: Work, c: Static) -> None:
    cursor, order = Cursor(ring, writes=True), work.order

    def send(item: Item, step: Sequence[Value]) -> None:
        stage = cursor.take()
        hw.store(stage.note, [*map(Int32, step)], only_if=hw.elected())
        hw.store(stage.note, [*map(Int32, item)], 16, only_if=hw.elected())
        hw.arrive(stage.full)

    ticket, roster = Var(cute.arch.block_idx()[0]), work.roster
    items = order.tiles * order.planes if roster is None else jobs.number_of_jobs(work, roster) * order.heads
    with when(roster is None or ticket.get() < items), repeat() as again:
        item, cut = _item(ticket.get(), work, c) if roster is None else _job(ticket.get(), work, roster, c)

        def plan_tile(tile: Item) -> None:
            prefetch(tile)
            _plan_item(tile, cut, lambda step: send(tile, step), work, c)

        if isinstance(cut, Chain | Slide):
            cut.each_tile(item, plan_tile)
        else:
            plan_tile(item)
        with when(order.dealt == 0):
            ticket.set(hw.uniform(hw.take_ticket(work.tickets, hw.lane() == 0)))
        ticket.set(ticket.get() + cute.arch.grid_dim()[0])
        again(ticket.get() < items)
    send(Item(0, work.own_tokens, 0, -1), Step(0, nowhere(work), 0, OPENS | DONE))


def _item(ticket: Value, work: Work, c: Static) -> tuple[Item, Cut]:
    """Under a causal mask the longest walks are those of the last queries, the first keys and the last split."""
    order, own = work.order, c.own[0]
    batch, within = divide(order.tiles * order.planes - 1 - ticket, order.together * order.tiles)  # from the end
    tile, member = divide(within, least(order.together, order.planes - batch * order.together))
    rest, head = divide(batch * order.together + member, order.heads)
    split, slot = divide(rest, order.slots)
    item = Item(slot, (order.tiles - 1 - tile if c.graphs.own_keys else tile) * own.tokens, head * own.fold, split)
    kind = Chain if c.config.chained else Slide if c.config.slide else Comb if c.interleaves else Cut
    return item, kind(item, work, c)


def _job(ticket: Value, work: Work, roster: Roster, c: Static) -> tuple[Item, Cut]:
    number, head = divide(ticket, work.order.heads)
    job, delivery = jobs.take(number, work, roster, c)
    return Item(job.slot, job.token, head * c.fold, delivery.word), JobCut(job, work, c)


def _plan_item(item: Item, cut: Cut, send: Callable[[Values], None], work: Work, c: Static) -> None:
    """A step is sent once the next is known, so that the last can say so. An item that sees nothing has one, masked."""
    graphs, own, size = c.graphs, c.own[0], c.walked[0].tokens
    heads = own.fold if any("h" in term.reads for term in graphs.own_terms) else 1
    lanes = array(least(hw.lane() + n, own.tokens * heads - 1) for n in range(0, own.tokens * heads, 32))
    tokens = each(lambda lane: item.token + (lane >> heads.bit_length() - 1), lanes)
    rows = rows_of(work, graphs, item.slot, tokens)
    run, opening = _range(cut, rows, tokens, work, c), Int32(OPENS)
    if graphs.has_unused:
        unused = each(lambda state, token: (state == PADDING) & (token < work.own_tokens), rows.state, tokens)
        opening |= select(cute.arch.vote_any_sync(fold(lambda a, b: a | b, unused)), OWN_DIRTY, 0)
    dirty = _dirtiness(item, work, c)
    hulls = [_hull(rows.start[n : n + 2], rows.stop[n : n + 2]) for n in range(0, lanes.size, 2) if c.idles]
    pending, steps = Var(array([item.slot, nowhere(work), Int32(0), opening | PARTIAL])), Var(Int32(0))

    def push(token: Value, head: Value, flags: Value) -> None:
        with when(steps.get() > 0):
            send(pending.get())
        partial = (token < run.full_start) | (token + size > run.full_stop)
        flags |= select(partial, PARTIAL | dirty(token), 0) | select(steps.get() == 0, opening, 0)
        for group, (start, stop) in enumerate(hulls):
            flags |= select((token + size <= start) | (token >= stop), IDLE << group, 0)
        if c.shares_dq:
            flags |= cut.flags(token, divide(head - first_head, c.fold)[0])
        pending.set(array([item.slot, token, head, flags]))
        steps.set(steps.get() + 1)

    if c.lists:
        head = each(lambda lane: item.head + (lane & heads - 1), lanes)
        at = Scope(work.data, graphs, b=rows.b, h=head, **{graphs.own: tokens})
        bounds = extremes.of_terms(at, graphs.own_terms, each(lambda start, stop: start < stop, rows.start, rows.stop))
    first_head = item.head * work.group if graphs.own_keys else divide(item.head, work.group)[0]
    with count(first_head, first_head + (work.group if graphs.own_keys else 1), c.walked[0].fold) as head:
        if c.lists:
            start = Step(item.slot, run.start, head if graphs.own_keys else item.head, 0)
            list_steps(start, run.stop, bounds, cut, lambda token, flags: push(token, head, flags), work, c)
        else:
            # Backwards. Queries then meet their nearest keys first, which a score function tends to favour, and blocks
            # of keys that start one after another keep close enough to share queries in L2. See `Order.rotates` too.
            total = divide(most(run.stop - run.start - 1, 0), size)[0] + 1
            turn = divide(divide(run.start, size)[0], total)[1] * work.order.rotates if graphs.own_keys else 0
            with count(0, select(run.start < run.stop, total, 0)) as n:
                place = total - 1 - n - turn
                place = select(place < 0, place + total, place)
                push(run.start + place * size, head, Int32(0 if graphs.rest is None else REST))
    with when(cut.wanted):
        send([*pending.get()[:3], pending.get()[3] | CLOSES | cut.closing_flags()])


def _range(cut: Cut, rows: Rows, tokens: Values, work: Work, c: Static) -> TileRange:
    """Queries past the end of storage need no mask, since nothing comes of them."""
    real = c.graphs.own_keys or each(lambda token: token < work.own_tokens, tokens)
    start, stop = cut.narrow(*_hull(rows.start, rows.stop))
    return TileRange(start, _over(rows.start, real, most), _over(rows.stop, real, least), stop)


def _hull(starts: Values, stops: Values) -> tuple[Value, Value]:
    alive = each(operator.lt, starts, stops)
    return _over(starts, alive, least), _over(stops, alive, most)


def _over(values: Values, counted: Values, pick: Callable[[Value, Value], Value]) -> Value:
    return over_warp(fold(pick, each(select, counted, values, _FAR if pick is least else 0)), pick)


def _dirtiness(item: Item, work: Work, c: Static) -> Callable[[Value], Value]:
    """DIRTY or 0, for a partial step."""
    graphs = c.graphs
    if not graphs.has_unused or (graphs.packed and graphs.lengths):
        return lambda token: Int32(DIRTY if graphs.has_unused else 0)
    start, length = expr.var(f"{graphs.other}_start"), expr.var(f"{graphs.other}_len")
    first, last = (Int32(0), work.data.sequences - 1) if graphs.packed else (item.slot, item.slot)
    begin, end = Scope(work.data, graphs, b=first)(start), Scope(work.data, graphs, b=last)(start + length)
    size = c.walked[0].tokens
    return lambda token: select((token < begin) | (least(token + size, work.other_tokens) > end), DIRTY, 0)
