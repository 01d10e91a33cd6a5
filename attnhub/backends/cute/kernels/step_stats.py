"""A step's stats, in a block of `key_gradients` that no kernel has run ahead of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import cute

from attnhub.backends.cute.arguments import Planes, Residuals, Work
from attnhub.backends.cute.kernels import Value, Values, tiles
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_stage
from attnhub.backends.cute.kernels.flow import array, count, divide, each, either, repeat, select, when
from attnhub.backends.cute.kernels.pipeline import Cursor, Shared
from attnhub.backends.cute.kernels.rows import scope_of, valid
from attnhub.backends.cute.kernels.stats import LoadedStats, Stats
from attnhub.backends.cute.kernels.steps import CLOSES, DIRTY, RESUMES, Step
from attnhub.backends.cute.kernels.transfers import stats_address
from attnhub.backends.cute.static import Static


class StepStats(NamedTuple):
    given: Residuals
    planes: Planes
    work: Work
    c: Static

    def share(self, step: Step, rows: Values, address: Value, dout: Value) -> None:
        """Four threads take each of these rows of the step."""
        c = self.c
        in_plane = each(lambda row: step.token * c.fold + row, rows)
        stats = LoadedStats(
            self.given,
            self.planes,
            step.slot,
            step.head,
            in_plane,
            c,
            lambda n, column: tiles.chunk_at(c.walked[1], dout, rows[n], column >> 3),
        )
        used = self._used(step, each(lambda row: divide(row, c.fold)[0], in_plane))
        found = stats.levels(used), stats.minus_deltas()
        self._hand_over(found, rows, address)
        stats.store(*found)

    def recall(self, step: Step, rows: Values, address: Value) -> None:
        """For a step that the chain has met before."""
        in_plane = each(lambda row: step.token * self.c.fold + row, rows)
        stats = Stats(self.given.stats, self.planes, step.slot, step.head, in_plane, self.c)
        self._hand_over(stats.stored(), rows, address)

    def help(self, shared: Shared) -> None:
        """A group of its own, which keeps ahead of the consumers."""
        c, walked = self.c, [Cursor(ring) for ring in shared.walked]
        at_once = c.config.step if c.config.helpers[1] >= 32 + 8 * -(-c.d_v // 32) else 32
        with each_stage(Cursor(shared.own)), repeat() as again:
            stage, dout = (cursor.take() for cursor in walked)
            step, first = Step.read_uniform(stage.note), hw.thread() >> 2 & 31
            address = stats_address(shared, stage, c)
            with when(step.has(RESUMES)):
                self.recall(step, array(first + n for n in range(0, c.config.step, 32)), address)
            with count(select(step.has(RESUMES), c.config.step, 0), c.config.step, at_once) as row:
                self.share(step, array(row + first + n for n in range(0, at_once, 32)), address, dout.data)
            cute.arch.sync_warp()
            hw.arrive(stage.ready)
            again(step.flags & CLOSES == 0)

    def _hand_over(self, found: Sequence[Values], rows: Values, address: Value) -> None:
        for which, values in enumerate(found):
            for row, x in zip(rows, values, strict=True):
                hw.store(address + 4 * row, [x], 4 * which * self.c.config.step, hw.lane() & 3 == 0)

    def _used(self, step: Step, tokens: Values) -> Values:
        """Finding a packed token's sequence takes long, and most steps have no unused storage."""

        def search() -> Values:
            return each(lambda token: scope_of(self.work.data, graphs, "q", step.slot, token)(valid("q")), tokens)

        graphs, stored = self.c.graphs, each(lambda token: token < self.planes.tokens, tokens)
        return either(step.has(DIRTY), search, stored) if graphs.has_unused else stored
