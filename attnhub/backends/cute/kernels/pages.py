"""Finds keys in a page pool. From a page outside it, TMA brings zeros and touches no memory."""

from __future__ import annotations

import operator

from cutlass import Int32, cute

from attnhub.backends.cute.arguments import PageTable, Work
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, count, divide, each, fold, least, most, select
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.jobs import Job
from attnhub.backends.cute.static import Static

_AT_ONCE = 4  # entries that a lane has in flight


def _pages(b: Value, entries: Values, work: Work, table: PageTable, c: Static) -> Values:
    """-1 for one outside the pool."""
    assert c.graphs.page is not None
    pages = Scope(work.data, c.graphs, b=b, entry=entries)(c.graphs.page)
    return each(lambda page: select((page >= 0) & (page < table.pages), Int32(page), -1), pages)


def locate(b: Value, first_key: Value, work: Work, table: PageTable, c: Static) -> Values:
    """The page of a step's nth run of keys and its place there, in lane n.

    Past a sequence's end the table may name any page. Those keys are masked, and their values cleaned.
    """
    key = first_key + least(hw.lane() * c.run, c.config.step - c.run)
    entry, place = divide(key, table.page_size)
    page, wanted = _pages(b, least(entry, table.entries - 1), work, table, c), entry < table.entries
    if c.graphs.rest is not None:  # A listed step may start pages behind a window.
        wanted &= key + c.run > Scope(work.data, c.graphs, b=b)(c.graphs.in_use[0])
    return array([select(wanted, page, -1), place])


def any_lost(job: Job, work: Work, table: PageTable, c: Static) -> Value:
    """Whether a page that the sequence has in use lies outside the pool. Each split looks at its share of them."""
    start, stop = map(Scope(work.data, c.graphs, b=job.slot), c.graphs.in_use)
    first = divide(start, table.page_size)[0]
    used = select(start < stop, divide(most(stop - 1, 0), table.page_size)[0] + 1 - first, 0)
    share, lost = divide(used + job.splits - 1, job.splits)[0], Var(Int32(0))
    end = first + least((job.split + 1) * share, used)
    with count(first + job.split * share, end, 32 * _AT_ONCE) as chunk:
        entries = array(least(chunk + hw.lane() + 32 * n, end - 1) for n in range(_AT_ONCE))
        lost.set(lost.get() | fold(operator.or_, _pages(job.slot, entries, work, table, c)))
    return cute.arch.vote_any_sync(lost.get() < 0)
