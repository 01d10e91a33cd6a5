"""Lays out one kernel's work: its items, their order, and the tables that `survey` fills for it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from attnhub.backends.common.jobs import Jobs, jobs_of
from attnhub.backends.common.storage import slots_of
from attnhub.backends.cute.arguments import Maps, Order, PageTable, Roster, Scratch, Tokens, Work
from attnhub.backends.cute.blocks import Config
from attnhub.backends.cute.operands import Large, Operands
from attnhub.backends.cute.schedule import lead_of, schedule, static_for
from attnhub.backends.cute.static import ROW_BLOCK, SURVEYED, Static
from attnhub.backends.cute.strips import in_strips, strips_of
from attnhub.frameworks.cute import Buffer, Kernel, Launch, Wide
from attnhub.plugin import Problem

SMALL = 256  # threads in a block of the kernels that only stream through memory


class Walker:
    def __init__(self, x: Operands, makes: tuple[str, ...], config: Config) -> None:
        self.problem = p = in_strips(x.problem, makes, config)
        found = schedule(p, static_for(p, makes, config))
        self._x, splits = x, 1 if config.jobs else found.splits
        self.static = c = static_for(p, makes, config, split=splits > 1)
        graphs, order = c.graphs, _order(p, c, splits, found.together)
        own, other = (p.sk, p.sq) if graphs.own_keys else (p.sq, p.sk)

        reads, groups = graphs.extremes_read, ceil(other, SURVEYED)
        tables = ((p.b if config.jobs else order.slots) if "b" in reads else 1) * (
            p.hq // c.fold if "h" in reads else 1
        )
        listed = graphs.other_terms and c.lists
        extremes = Buffer((tables, len(graphs.other_terms), 33 * groups, 4), "int32") if listed else None
        rows = Buffer((own, 4), "int32") if graphs.packed else None
        roster, table, items = None, None, order.tiles * order.planes
        if config.jobs:
            jobs = jobs_of(p, config.rows, c.fold, config.step, config.jobs * config.resident * p.device.cores)
            roster, items = _roster(p, c, jobs), jobs.most * order.heads
        if p.pages and p.slots.page_table is not None:
            table = PageTable(p.arrays[p.slots.page_table].shape[1], p.pages.size, p.pages.total)
        tickets = Buffer((1 - order.dealt,), "int32")
        data, strips = x.data, None
        if config.strip:
            data, strips = x.data._replace(numbers=p.numbers, sequences=p.b), strips_of(x.problem)
        self.work = Work(data, own, other, p.group, order, tickets, rows, extremes, roster, table, strips)
        self._blocks = min(items, p.device.cores * config.resident)
        self.extremes_blocks = tables * groups if extremes else 0
        self.survey_blocks = max(self.extremes_blocks, ceil(own, SURVEYED) if rows else 1 - order.dealt)

    def maps(self, own: Sequence[Large], walked: Sequence[Large], results: Sequence[Large]) -> Maps:
        c = self.static
        own_maps, walked_maps, result_maps = (
            tuple(large.map(tile, self.work.strips, run) for large, tile in zip(arrays, tiles, strict=True))
            for arrays, tiles, run in ((own, c.own, 0), (walked, c.walked, c.run), (results, c.results, 0))
        )
        bias = None if c.graphs.bias is None else self._x.bias(c.graphs.bias.value, c.bias)
        return Maps(own_maps, walked_maps, None, bias, tuple(x.tokens for x in results) if c.direct else result_maps)

    def scratch(self) -> Scratch | None:
        p, c, step = self.problem, self.static, self.static.config.step
        if not c.config.chained:
            return None
        steps = self.work.order.share * p.group // step if p.sk > c.config.rows else 0
        return Scratch(Buffer((self._blocks, steps, step * c.d), "float32"), steps)

    def launch(self, function: str, *args: Any) -> Launch:
        c, args = self.static, (*args, self._x.factors, self.work)
        return launch(
            f"{function}:{function}", c, self._blocks, args, c.config.threads, c.shared_bytes, c.config.resident
        )


def _order(p: Problem, c: Static, splits: int, together: int) -> Order:
    config, graphs, step, slots = c.config, c.graphs, c.walked[0].tokens, slots_of(p)
    own, other, heads = (p.sk, p.sq, p.hk) if graphs.own_keys else (p.sq, p.sk, p.hq // c.fold)
    tiles, planes = 1 if config.chained or config.slide else ceil(own, c.own[0].tokens), splits * slots * heads
    unit = math.lcm(step, config.rows) if config.chained and graphs.packed else config.slide or step
    if splits > 1 or config.chained or (config.jobs and graphs.rest is not None):
        alignment = step  # so that no step spans two splits
    elif config.strip:
        alignment = config.strip
    elif graphs.own_keys:
        alignment = ceil(ROW_BLOCK, c.fold)
    else:  # TMA starts a row of the bias on a multiple of 16 bytes.
        alignment = max(c.run, c.key_block, 1 if graphs.bias is None and not c.sums_bias else 8)
    rotates = p.window is not None and p.window[0] is not None and not config.finishes_dq and p.keys_per_query < 512
    waves = 4 if p.mask is None and not graphs.has_unused else 1  # Over so few, tickets would not pay for their launch.
    dealt = not config.jobs and bool(tiles * planes <= waves * p.device.cores * config.resident)
    share, lead = ceil(other, unit * splits) * unit, lead_of(p) if config.slide else None
    return Order(
        tiles, heads, slots, splits, planes, min(together, planes), share, alignment, int(rotates), int(dealt), lead
    )


def _roster(p: Problem, c: Static, jobs: Jobs) -> Roster:
    def rows(width: int) -> Tokens:
        tokens = min(c.own[0].tokens, p.sq)
        strides = (Wide(4 * width * n) for n in (tokens * p.hq, p.hq, 1))
        return Tokens(Buffer((jobs.parts, tokens, p.hq, width), "float32"), *strides)

    shares, notes = (Buffer((count, 8), "int32") for count in (p.b + 1, jobs.parts))
    return Roster(shares, jobs.wanted, jobs.shortest, notes, rows(p.d_v), rows(1))


def survey(walkers: Sequence[Walker]) -> Launch:
    args = tuple(x.work for x in walkers), tuple(x.extremes_blocks for x in walkers)
    static = tuple(x.static for x in walkers)
    return launch("survey:survey", static, max(x.survey_blocks for x in walkers), args, SURVEYED, 512)


def launch(
    function: str,
    static: Hashable,
    blocks: int,
    args: tuple[Any, ...],
    threads: int = SMALL,
    shared: int = 0,
    resident: int = 1,
) -> Launch:
    return Launch(Kernel(f"{__package__}.kernels.{function}", static, threads, shared, resident), blocks, args)


def ceil(n: int, by: int) -> int:
    return (n + by - 1) // by
