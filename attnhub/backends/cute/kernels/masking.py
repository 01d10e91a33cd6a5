"""Which of a thread's entries of one step are visible, a bit an entry, and the tokens of its columns."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

from cutlass import Int32, cute

from attnhub.backends.cute.arguments import Work
from attnhub.backends.cute.kernels import Value, Values, strips
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import array, each, either, fold, least, most, select
from attnhub.backends.cute.kernels.graph import Scope
from attnhub.backends.cute.kernels.roles import Owned
from attnhub.backends.cute.kernels.steps import FLAT, PARTIAL, REST, Step
from attnhub.backends.cute.static import Static
from attnhub.plugin import Expr


class Mask:
    """Make it while the step's matmul runs."""

    def __init__(self, rows: Scope, own: Owned, step: Step, c: Static, near: Value = None) -> None:
        self._c, self._rows, self._step, self.needed = c, rows, step, step.has(PARTIAL | REST | FLAT)
        everything = array([Int32(-1)] * (2 * -(-c.config.step // 128)), 2, -1)
        self._words = either(step.has(PARTIAL), lambda: _within(*own.rows[1:3], step.token, c), everything)
        if near is not None:
            self._words = each(operator.and_, self._words, near)
        if (rest := c.graphs.rest) is not None:
            evaluate = self._by_warp if c.key_block > 1 and c.graphs.own_keys else self._by_thread
            self._words = either(step.has(REST), lambda: evaluate(rest), self._words)
            if c.flattens:
                self._words = either(step.has(FLAT), lambda: self._by_row(rest), self._words)

    def hidden(self, s: Values) -> Values:
        if self._c.always_masked:
            return self._filled(s, -math.inf)
        return either(self.needed, lambda: self._filled(s, -math.inf), s)

    def zeroed(self, p: Values) -> Values:
        """This passes unseen between the exponentials. Hiding the scores first takes over half as long as they do."""
        return self._filled(p, 0.0)

    def sample(self, s: Values) -> Values:
        """A few of the scores, with -inf for those that the mask hides."""
        places = range(0, s.shape[1], 4 if s.shape[1] < 32 else 8)
        seen = each(lambda n, *words: words[n // 32] >> n % 32 & 1 != 0, array(places), *self._words.T[:, :, None])
        return each(select, seen, s[:, places], -math.inf)

    def may_see(self) -> Values:
        """For each row, within the thread."""
        return array((fold(operator.or_, row) != 0 for row in self._words), 2, 1)

    def _by_thread(self, rest: Expr) -> Values:
        c, block = self._c, self._c.key_block
        if block == 1:
            at = self._rows.given(**columns(self._step, c))
        else:  # A block's first key stands for the others.
            first = functools.cache(lambda n: self._step.token + n * block)
            at = self._rows.given(kv=array(map(first, fixed(c)[0] // block), 1, -1))
        seen = each(lambda x, _: x, at(rest), fixed(c).repeat(2, 0))
        return array(map(hw.clear_unless, self._words.ravel(), _by_word(seen)), 2, -1)

    def _by_warp(self, rest: Expr) -> Values:
        """Its rows lie in one block of keys, so the eight threads that have the same columns share them out."""
        c, entry = self._c, hw.lane() >> 2
        first, word = 4 * (entry & 6) + (entry & 1) + 2 * (hw.lane() & 3), Int32(0)
        for column in range(0, c.config.step, 32):
            seen = self._at_column(first + column)(rest)
            word |= select(seen[0, 0], Int32(1 << column // 4) << entry, 0)
        for distance in (4, 8, 16):
            word |= cute.arch.shuffle_sync_bfly(word, distance)
        return each(operator.and_, self._words, word)

    def _by_row(self, rest: Expr) -> Values:
        return each(select, self._at_column(0)(rest), self._words, 0)

    def _at_column(self, column: Value) -> Scope:
        fold, graphs = self._c.walked[0].fold, self._c.graphs
        head = {"h": self._step.head + (column & fold - 1)} if graphs.own_keys else {}
        return self._rows.given(**{graphs.other: self._step.token + (column >> fold.bit_length() - 1)}, **head)

    def _filled(self, x: Values, fill: float) -> Values:
        parts = map(hw.hide_unless, self._words.ravel(), _by_word(x), itertools.repeat(fill))
        return array(itertools.chain.from_iterable(parts), 2, -1)


def near_columns(own: Owned, work: Work, c: Static) -> Value:
    """The bits of a strip's mask, which are the same for every step and for both of a thread's rows."""
    if work.strips is None:
        return None
    start, stop = strips.near(work.strips, own.item.slot, own.tokens[0, 0], c)
    rows = range(0, c.config.step, c.config.strip)
    return fold(operator.or_, array(_within(start, stop, -row, c)[0] for row in rows))


def fixed(c: Static) -> Values:
    """The part of each of a thread's columns that comes from the register."""
    return array((eight + n for eight in range(0, c.config.step, 8) for n in range(2)), 1, -1)


def columns(step: Step, c: Static) -> dict[str, Callable[[], Values]]:
    """A column is a sum of a thread's part and a register's, whose bits differ. So its token and head are too."""
    fold, pair = c.walked[0].fold, 2 * (hw.lane() & 3)

    def spread(first: Value, part: Callable[[Value], Value]) -> Values:
        own = first + part(pair)
        return array(map(functools.cache(lambda offset: own + offset), map(part, fixed(c)[0])), 1, -1)

    tokens = {c.graphs.other: lambda: spread(step.token, lambda column: column >> fold.bit_length() - 1)}
    return tokens | ({"h": lambda: spread(step.head, lambda column: column & fold - 1)} if c.graphs.own_keys else {})


def _by_word(x: Values) -> list[Values]:
    return [row[first : first + 32] for row in x for first in range(0, len(row), 32)]


def _within(start: Values, stop: Values, first_token: Value, c: Static) -> Values:
    tile = c.walked[0]

    def columns_before(token: Value) -> Value:
        """Of this thread's."""
        column = most(least(most(token - first_token, 0), tile.tokens) * tile.fold - 2 * (hw.lane() & 3), 0)
        return 2 * (column >> 3) + least(column & 7, 2)

    def word(start: Value, stop: Value, first: int) -> Value:
        low, high = (most(x - first, 0) if first else x for x in (start, stop))
        return hw.bits(low, high - low)

    starts, stops = (each(columns_before, x) for x in (start, stop))
    return each(word, starts, stops, array(range(0, tile.rows // 4, 32)))
