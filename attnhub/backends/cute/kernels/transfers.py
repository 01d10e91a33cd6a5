"""The warps that move tiles by TMA: the loader brings what the planner names, and the storer sends results off."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from cutlass import Int32, cute

from attnhub.backends.cute.arguments import Maps, Strips, Tokens, Work
from attnhub.backends.cute.blocks import STRIP
from attnhub.backends.cute.kernels import Value, Values, strips
from attnhub.backends.cute.kernels import hardware as hw
from attnhub.backends.cute.kernels.flow import Var, array, count, divide, least, repeat, select, when
from attnhub.backends.cute.kernels.pages import locate
from attnhub.backends.cute.kernels.pipeline import Cursor, Shared, Stage
from attnhub.backends.cute.kernels.rows import scope_of, valid
from attnhub.backends.cute.kernels.steps import DIRTY, DONE, OPENS, OWN_DIRTY, Item, Step, nowhere
from attnhub.backends.cute.static import Static, Tile


def own_addresses(stage: Stage, c: Static) -> list[Value]:
    return [stage.data + offset for offset in accumulate(c.own_sizes[:-1], initial=0)]


def stats_address(shared: Shared, stage: Stage, c: Static) -> Value:
    """They arrive with the first walked tile: all the levels, then all the deltas."""
    return shared.stats + stage.n * c.stats_room


def bias_address(stage: Stage, c: Static) -> Value:
    return stage.data + c.walked[0].size


def load(shared: Shared, maps: Maps, work: Work, c: Static) -> None:
    """In the forward pass v comes one step late, as it is used, and the step that says DONE is loaded as any other."""
    planned, landed = Cursor(shared.planned), Cursor(shared.landed)
    own, first, second = (Cursor(ring, writes=True) for ring in (shared.own, *shared.walked))
    late = Var(array(map(Int32, Step(0, nowhere(work), 0, 0))))
    late_runs = None if work.table is None else Var(array([Int32(-1), Int32(0)]))

    def fill(
        stage: Stage, at: Item | Step, parts: Sequence[tuple[Tile, Value, Value]], dirty: Value, runs: Values = None
    ) -> None:
        """Unused storage may hold NaN, which a weight of 0 would not hide. So a dirty tile is cleaned first."""
        leads = stage.ring is shared.walked[0]
        with_stats, with_bias = c.stats_bytes * (leads and not c.finds_stats), c.bias.size * leads
        barrier = stage.full if dirty is None else select(dirty, Stage(shared.landed, 0).full, stage.full)
        if stage.ring.note_size:
            hw.store(stage.note, at, only_if=hw.elected())
        if leads and c.config.crew:
            _fetch_lse(stats_address(shared, stage, c), at, maps.stats, work, c)
            hw.hold_for_words(barrier)
        hw.arrive(barrier, sum(tile.size for tile, _, _ in parts) + with_stats + with_bias)
        for n in range(1 if runs is None else c.config.step // c.run):
            source = at
            if runs is not None:
                page, place = (cute.arch.shuffle_sync(x, n) for x in runs)
                source = at._replace(slot=page, token=place)
            with when(hw.elected()):
                for tile, address, descriptor in parts:
                    for panel, corner in _panels(tile, address + n * c.run * tile.row_bytes, source, work.strips, c):
                        hw.copy_in(panel, descriptor, corner, barrier)
        if with_stats:
            with when(hw.elected()):
                *rows, slot = at.token * c.fold, at.slot
                if work.strips is not None:
                    x, y, slot = strips.corner(work.strips, at.slot, at.token, c.config.strip)
                    rows = [Int32(0), x >> STRIP.bit_length() - 1, y]
                corner = [*rows, 2 * divide(at.head, c.fold)[0], slot]
                hw.copy_in(stats_address(shared, stage, c), maps.stats, corner, barrier)
        if with_bias:
            queries, keys = (at, item) if c.graphs.own_keys else (item, at)
            with when(hw.elected()):
                for panel, corner in _panels(c.bias, bias_address(stage, c), queries, None, c, keys.token):
                    hw.copy_in(panel, maps.bias, corner, barrier)
        if dirty is not None:
            with when(dirty):
                landed.take()
                _clean(parts, at, c.graphs.own if isinstance(at, Item) else c.graphs.other, work, c)
                hw.arrive(stage.full)

    def dirty(step: Step, flag: int, matters: bool) -> Value:
        return step.has(flag) if matters and c.graphs.has_unused else None

    with repeat() as again:
        note = planned.take()
        step, item = Step(*hw.load(note.note, Int32, 4)), Item(*hw.load(note.note, Int32, 4, 16))
        runs = None if work.table is None else locate(step.slot, step.token, work, work.table, c)
        with when(step.has(OPENS)):
            stage = own.take()
            parts = list(zip(c.own, own_addresses(stage, c), maps.own, strict=True))
            fill(stage, item, parts, dirty(step, OWN_DIRTY, not c.forward))
        with when(c.forward or step.flags & DONE == 0):
            stage = first.take()
            fill(stage, step, [(c.walked[0], stage.data, maps.walked[0])], dirty(step, DIRTY, not c.forward), runs)
            stage, at = second.take(), Step(*late.get()) if c.forward else step
            parts, noted = [(c.walked[1], stage.data, maps.walked[1])], at._replace(flags=step.flags)  # to say DONE
            fill(stage, noted, parts, dirty(at, DIRTY, True), late_runs and late_runs.get())
        late.set(array(step))
        if late_runs is not None:
            late_runs.set(runs)
        hw.arrive(note.empty)
        again(step.flags & DONE == 0)


def store(shared: Shared, maps: Maps, work: Work, c: Static) -> None:
    """A chain's tile whose results belong to another has a split of 1."""
    cursor = Cursor(shared.own)
    with repeat() as again:
        phase, stage = cursor.phase.get(), cursor.take()
        item = Item(*hw.load(stage.note, Int32, 4))
        with when(item.split >= 0):
            hw.wait(stage.ready, phase)
            with when(item.split == 0), when(hw.elected()):
                for tile, address, descriptor in zip(c.results, own_addresses(stage, c), maps.results, strict=False):
                    copy_out(tile, address, descriptor, item, work.strips, c)
                hw.commit_copies()
                hw.wait_until_copied_out()
            hw.arrive(stage.empty)
        again(item.split >= 0)


def copy_out(tile: Tile, address: Value, descriptor: Value, at: Item | Step, grid: Strips | None, c: Static) -> None:
    for panel, corner in _panels(tile, address, at, grid, c):
        hw.copy_out(panel, descriptor, corner)


def prefetch(item: Item, maps: Maps, work: Work, c: Static) -> None:
    """With one stage for the owned tiles the consumers wait while they load, so they come as far as L2 beforehand."""
    with when(c.config.own_stages == 1 and hw.elected()):
        for tile, descriptor in zip(c.own, maps.own, strict=True):
            for _, corner in _panels(tile, 0, item, work.strips, c):
                hw.prefetch_tile(descriptor, corner)


def _fetch_lse(address: Value, at: Item | Step, sources: Sequence[Tokens | None], work: Work, c: Static) -> None:
    """And dlse, in the place of a step's stats."""
    for row in (hw.lane() + first for first in range(0, c.config.step, 32)):
        token, head = divide(row, c.fold)
        place = at.slot, least(at.token + token, work.other_tokens - 1), at.head + head
        for n, source in enumerate(filter(None, sources)):
            hw.copy_word_in(address + 4 * (n * c.config.step + row), source.at(*place))


def _panels(
    tile: Tile, address: Value, at: Item | Step, grid: Strips | None, c: Static, column: Value = 0
) -> list[tuple[Value, list[Value]]]:
    place = c.corner(at.token, at.slot) if grid is None else strips.corner(grid, *at[:2], tile.across)
    return [
        (address + n * tile.panel_bytes, [Int32(column + n * tile.panel), at.head, *place]) for n in range(tile.panels)
    ]


def _clean(parts: Sequence[tuple[Tile, Value, Value]], at: Item | Step, side: str, work: Work, c: Static) -> None:
    """Zeroes the rows that lie outside every sequence."""
    shape = parts[0][0]
    with count(hw.lane(), shape.rows, 32) as row:
        token = at.token + divide(row, shape.fold)[0]
        unused = scope_of(work.data, c.graphs, side, at.slot, token)(~valid(side))
        with when(unused), count(0, shape.row_bytes, 16) as chunk:
            within = row * shape.row_bytes + ((chunk + 16 * row) & shape.row_bytes - 1)  # spread over the banks
            for tile, address, _ in parts:
                for panel, _ in _panels(tile, address, at, None, c):
                    hw.store(panel + within, [Int32(0)] * 4)
    hw.publish()
