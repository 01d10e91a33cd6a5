"""Which part of the other side's tokens an item walks, of those that its tile sees."""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Boolean, Int32, Int64

from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.kernels import Value, pages
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, count, divide, least, most, repeat, select, when
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.jobs import Job
from attnhub.backends.cute.kernels.steps import COUNTS, FINAL, LOST, NUMBER, RESUMES, Item
from attnhub.backends.cute.static import Static
from attnhub.plugin import expr


class Cut:
    """By the item's split."""

    wanted: Value = True  # even if it has no steps

    def __init__(self, item: Item, work: Work, c: Static) -> None:
        self._work, self._c = work, c
        self._first = item.split * work.order.share
        self._stop = least(self._first + work.order.share, work.other_tokens)

    def narrow(self, start: Value, stop: Value) -> tuple[Value, Value]:
        if self._c.config.whole:  # Every row of dq must be written, seen or not.
            return least(self._first, self._stop), self._stop
        stop = least(stop, self._stop)
        return self._aligned(most(start, self._first), stop), stop

    def flags(self, token: Value, fold: Value) -> Value:
        """Of a step, whose heads are the `fold`th of its group."""
        return COUNTS

    def closing_flags(self) -> Value:
        return 0

    def onward(self, token: Value, fold: Value) -> Value:
        """The first of the item's steps from that one on."""
        return token

    def _aligned(self, start: Value, stop: Value) -> Value:
        return select(start < stop, start - divide(start, self._work.order.alignment)[1], stop)


class Comb(Cut):
    """See `Static.interleaves`."""

    def __init__(self, item: Item, work: Work, c: Static) -> None:
        self._split, self._work, self._c, self._first, self._stop = item.split, work, c, Int32(0), work.other_tokens

    def onward(self, token: Value, fold: Value) -> Value:
        size, splits = self._c.walked[0].tokens, self._work.order.splits
        return token + size * (splits - 1 - divide(divide(token, size)[0] + fold + self._split, splits)[1])


class JobCut(Cut):
    def __init__(self, job: Job, work: Work, c: Static) -> None:
        self._job, self._work, self._c = job, work, c

    def narrow(self, start: Value, stop: Value) -> tuple[Value, Value]:
        start, whole = self._aligned(start, stop), self._job.splits * self._c.config.step
        share = divide(stop - start + whole - 1, whole)[0] * self._c.config.step
        start = least(start + self._job.split * share, stop)
        return start, least(start + share, stop)

    def closing_flags(self) -> Value:
        table, lost = self._work.table, self._job.overtaken != 0
        return select(lost if table is None else lost | pages.any_lost(self._job, self._work, table, self._c), LOST, 0)


class Slide(Cut):
    """A split owns its tokens on both sides, and its tile of keys moves over them with the window.

    Each tile has all that its few queries see. The first and the last tiles also serve other splits' queries.
    """

    def each_tile(self, item: Item, plan: Callable[[Item], None]) -> None:
        slide, lead = self._c.config.slide, self._work.order.lead
        self._begin = most(self._first - divide(self._c.config.rows - lead - 1, slide)[0] * slide, 0)
        with count(self._begin, self._stop + lead, slide) as self._query:
            plan(item._replace(token=self._query - lead))

    def narrow(self, start: Value, stop: Value) -> tuple[Value, Value]:
        return self._query, self._query + self._c.config.slide

    def flags(self, token: Value, fold: Value) -> Value:
        return select(self.has(token), COUNTS, 0) | select(self._query > self._begin, RESUMES, 0)

    def has(self, token: Value) -> Value:
        return (token >= self._first) & (token < self._stop)


class Chain(Cut):
    """One block takes every key tile that a split's queries may see, last to first, and so can finish their dq.

    Steps lie on a grid. Those from `_begun` on have been met, and those from `_done` on are finished. Under Packed,
    whose sides must share their offsets, the split owns its tokens' keys too. Their tiles also walk other splits'
    queries, for dk and dv alone, and other tiles serve dq alone.
    """

    def each_tile(self, item: Item, plan: Callable[[Item], None]) -> None:
        work, packed, size = self._work, self._c.graphs.packed, self._c.own[0].tokens
        stop = work.own_tokens
        if packed:
            stop = most(self._stop, self._sequence(self._stop - 1)(expr.kv_start + expr.kv_len))
        key = Var(divide(stop - 1, size)[0] * size)
        self._begun, self._done = Var(self._stop), Var(self._stop)
        with when(self._first < self._stop if packed else True), repeat() as again:
            self._ending = least(most(self._first_finished(key.get()), self._first), self._done.get())
            self._owns = (key.get() >= self._first) & (key.get() < self._stop) if packed else Boolean(True)
            plan(item._replace(token=key.get(), split=select(self._owns, 0, 1) if packed else item.split))
            self._begun.set(least(self._begun.get(), most(self._start, self._first)))
            self._done.set(self._ending)
            more = (key.get() > self._first) | (self._ending > self._first) if packed else key.get() > 0
            key.set(key.get() - size)
            again(more)

    def narrow(self, start: Value, stop: Value) -> tuple[Value, Value]:
        done, beyond = self._done.get(), self._owns & self._c.graphs.packed
        start, stop = select(beyond, start, most(start, self._first)), select(beyond, stop, least(stop, done))
        sees, ends = start < stop, self._ending < done
        self._start = start = least(select(sees, self._aligned(start, stop), done), self._ending)
        stop = most(select(sees, stop, start), select(ends, done, select(sees, self._begun.get(), start)))
        self.wanted = self._owns | (start < stop)
        return start, stop

    def flags(self, token: Value, fold: Value) -> Value:
        number = divide(fold * self._work.order.share + token - self._first, self._c.walked[0].tokens)[0]
        kept = COUNTS | select(token >= self._begun.get(), RESUMES, 0) | select(token >= self._ending, FINAL, 0)
        return select((token >= self._first) & (token < self._done.get()), kept | number << NUMBER, 0)

    def _first_finished(self, key: Value) -> Value:
        """The first step whose queries see no key before this one."""
        step, end = self._c.walked[0].tokens, self._work.other_tokens
        if self._c.graphs.packed:
            end = self._sequence(most(key - 1, 0))(expr.q_start + expr.q_len)
        return select(key > 0, divide(end + step - 1, step)[0] * step, 0)

    def _sequence(self, token: Value) -> Scope:
        (b,) = hw.load(self._work.rows + Int64(token) * 16, Int32)
        return Scope(self._work.data, self._c.graphs, b=b)
