"""A step's stats, in a block of `key_gradients` that no kernel has run ahead of."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import cute

from attnhub.backends.cute.arguments import Planes, Residuals, Work
from attnhub.backends.cute.kernels import Value, Values
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.backward import each_stage
from attnhub.backends.cute.kernels.flow import array, count, divide, each, either, repeat
from attnhub.backends.cute.kernels.pipeline import Cursor, Shared
from attnhub.backends.cute.kernels.rows import scope_of, valid
from attnhub.backends.cute.kernels.stats import LoadedStats
from attnhub.backends.cute.kernels.steps import CLOSES, DIRTY, Step
from attnhub.backends.cute.kernels.transfers import stats_address
from attnhub.backends.cute.static import Static


class StepStats(NamedTuple):
    given: Residuals
    planes: Planes
    work: Work
    c: Static

    def share(self, step: Step, rows: Values, address: Value) -> None:
        """Four threads take each of these rows of the step."""
        c, size = self.c, self.c.config.step
        in_plane = each(lambda row: step.token * c.fold + row, rows)
        stats = LoadedStats(self.given, self.planes, step.slot, step.head, in_plane, c)
        used = self._used(step, each(lambda row: divide(row, c.fold)[0], in_plane))
        for which, values in enumerate((stats.levels(used), stats.minus_deltas())):
            for row, x in zip(rows, values, strict=True):
                hw.store(address + 4 * row, [x], 4 * which * size, (hw.lane() & 3 == 0) & (row < size))

    def help(self, shared: Shared) -> None:
        """A group of its own, which keeps ahead of the consumers."""
        c, walked = self.c, Cursor(shared.walked[0])
        at_once = 32 * max((c.config.helpers[1] - 24) // (8 * -(-c.d_v // 32)), 1)
        with each_stage(Cursor(shared.own)), repeat() as again:
            stage = walked.take()
            step, first = Step.read_uniform(stage.note), hw.thread() >> 2 & 31
            with count(0, c.config.step, at_once) as row:
                self.share(step, array(row + first + n for n in range(0, at_once, 32)), stats_address(shared, stage, c))
            cute.arch.sync_warp()
            hw.arrive(stage.ready)
            again(step.flags & CLOSES == 0)

    def _used(self, step: Step, tokens: Values) -> Values:
        """Finding a packed token's sequence takes long, and most steps have no unused storage."""

        def search() -> Values:
            return each(lambda token: scope_of(self.work.data, graphs, "q", step.slot, token)(valid("q")), tokens)

        graphs, stored = self.c.graphs, each(lambda token: token < self.planes.tokens, tokens)
        return either(step.has(DIRTY), search, stored) if graphs.has_unused else stored
