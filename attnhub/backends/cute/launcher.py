"""Maps a problem and a configuration to launches. It knows no framework."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from attnhub.backends.common.jobs import Jobs, jobs_of
from attnhub.backends.cute.arguments import Maps, Order, PageTable, Planes, Residuals, Roster, Tokens, Work
from attnhub.backends.cute.dilation import by_remainder
from attnhub.backends.cute.operands import Large, Operands
from attnhub.backends.cute.schedule import BackwardConfig, schedule, static_for
from attnhub.backends.cute.static import ROW_BLOCK, SURVEYED, Config, Static
from attnhub.frameworks.cute import Box, Buffer, Kernel, Launch, Program, TensorMap, Wide
from attnhub.plugin import Problem

_SMALL = 256  # threads in a block of the kernels that only stream through memory


def forward_program(p: Problem, config: Config) -> Program:
    x = Operands(p := by_remainder(p))
    out, lse = x.contiguous(p.out.shape, p.out_dtype), x.per_row() if "lse" in p.features else None
    walker = _Walker(x, ("out",), config)
    c, roster = walker.static, walker.work.roster
    q, target = (large.for_each(p.b) if c.packed_jobs else large for large in (x.q, out))
    launches = [_survey([walker]), walker.launch("forward", walker.maps([q], [x.k, x.v], [target]), lse)]
    if roster is not None:
        heads = walker.work.order.heads
        launches.append(
            _launch("jobs:merge", c, roster.notes.shape[0] * heads, (roster, p.b, heads, target.tokens, lse))
        )
    return Program(x.inputs, launches, [out.buffer, lse and lse.address])


def backward_program(p: Problem, config: BackwardConfig) -> Program:
    x = Operands(p := by_remainder(p))
    assert p.dout is not None
    out, lse, dout, dlse = x.contiguous(p.out.shape, p.dtype), x.per_row(), x.given(p.dout), x.per_row()
    dq, dk, dv = (x.contiguous(info.shape, p.dtype) for info in (p.q, p.k, p.v))
    *others, keys = walkers = [_Walker(x, *kernel) for kernel in config.kernels]
    c, whole = keys.static, config.dkv.whole
    overhang = c.config.step * (c.shares_dq and not whole)  # A step adds all of its rows to dq, if only zeros.
    planes = Planes(p.hq // c.fold, _ceil(p.sq * c.fold, ROW_BLOCK) * ROW_BLOCK + overhang, p.sq)
    count = x.slots * planes.folds
    stats = None if whole and p.slots.sinks is None else Buffer((x.slots, planes.folds, 2, planes.rows), "float32")
    given = Residuals(out.tokens, dout.tokens, lse, dlse if "lse_gradient" in p.features else None, stats)

    parts = [x.contiguous(total.buffer.shape, p.dtype, keys.splits) if c.direct else total for total in (dk, dv)]
    maps = keys.maps([x.k, x.v], [x.q, dout], parts)
    if stats is not None and not whole:
        strides = tuple(Wide(4 * planes.rows * n) for n in (1, 2, 2 * planes.folds))
        box = Box("float32", (c.config.step, 2, 1, 1), 0)
        maps = maps._replace(stats=TensorMap(stats, stats.shape[::-1], strides, box))

    launches = [_survey(walkers)]
    if whole:
        launches.append(keys.launch("key_gradients", maps, given, dq.map(c.dq_strip), planes))
    elif c.shares_dq:
        sums = Buffer((count, _ceil(p.d, 16), planes.rows, 16), "float32")
        threads = planes.rows // ROW_BLOCK * 4 * _ceil(p.d, 16)
        launches += [
            _launch("stats:prepare", c, count * _ceil(4 * planes.rows, _SMALL), (given, planes, sums, x.data)),
            keys.launch("key_gradients", maps, None, sums, planes),
            _launch("sums:round_dq", c, count * _ceil(threads, _SMALL), (sums, planes, dq.tokens, p.scale)),
        ]
    else:
        (queries,) = others
        launches += [
            queries.launch("query_gradients", queries.maps([x.q, dout], [x.k, x.v], [dq]), given, planes),
            keys.launch("key_gradients", maps, None, None, planes),
        ]
    if c.direct:
        launches += [_add_splits(part.buffer, total.buffer) for part, total in zip(parts, (dk, dv), strict=True)]

    dsinks = None
    if p.slots.sinks is not None:
        dsinks = Buffer((p.hq,), p.arrays[p.slots.sinks].dtype)
        launches.append(_launch("sums:sink_gradients", c, p.hq, (stats, planes, x.slots, dsinks, x.data), 1024, 128))
    inputs = [*x.inputs, out.buffer, lse.address, dout.buffer, dlse.address]
    return Program(inputs, launches, [dq.buffer, dk.buffer, dv.buffer, dsinks])


def _add_splits(parts: Buffer, total: Buffer) -> Launch:
    quads = math.prod(total.shape) // 4
    return _launch("sums:add_splits", total.dtype, _ceil(quads, _SMALL), (parts, total, parts.shape[0], Wide(quads)))


class _Walker:
    """Lays out one kernel's work: its items, their order, and the tables that `survey` fills for it."""

    def __init__(self, x: Operands, makes: tuple[str, ...], config: Config) -> None:
        p = x.problem
        found = schedule(p, static_for(p, makes, config))
        self._x, self.splits = x, 1 if config.jobs else found.splits
        self.static = c = static_for(p, makes, config, split=self.splits > 1)
        graphs, step = c.graphs, c.walked[0].tokens
        own, other, heads = (p.sk, p.sq, p.hk) if graphs.own_keys else (p.sq, p.sk, p.hq // c.fold)
        on_grid = self.splits > 1 or (config.jobs and graphs.rest is not None)  # so that no step spans two splits
        alignment = step if on_grid else _ceil(ROW_BLOCK, c.fold) if graphs.own_keys else c.run or 1
        tiles, planes = _ceil(own, c.own[0].tokens), self.splits * x.slots * heads
        share = _ceil(other, step * self.splits) * step
        order = Order(tiles, heads, x.slots, planes, min(found.together, planes), share, alignment)

        reads, groups = graphs.extremes_read, _ceil(other, SURVEYED)
        tables = ((p.b if config.jobs else x.slots) if "b" in reads else 1) * (p.hq // c.fold if "h" in reads else 1)
        extremes = (
            Buffer((tables, len(graphs.other_terms), 33 * groups, 4), "int32")
            if graphs.other_terms and not config.whole
            else None
        )
        rows = Buffer((own, 4), "int32") if graphs.packed else None
        roster, table, self._items = None, None, tiles * planes
        if config.jobs:
            jobs = jobs_of(p, config.rows, c.fold, step, config.jobs * config.resident * p.device.cores)
            roster, self._items = _roster(p, c, jobs), jobs.most * heads
        if p.pages and p.slots.page_table is not None:
            table = PageTable(p.arrays[p.slots.page_table].shape[1], p.pages.size, p.pages.total)
        self.work = Work(x.data, own, other, p.group, order, Buffer((1,), "int32"), rows, extremes, roster, table)
        self.extremes_blocks = tables * groups if extremes else 0
        self.survey_blocks = max(self.extremes_blocks, _ceil(own, SURVEYED) if rows else 1)

    def maps(self, own: Sequence[Large], walked: Sequence[Large], results: Sequence[Large]) -> Maps:
        c = self.static
        own_maps, result_maps = (tuple(map(Large.map, *pair)) for pair in ((own, c.own), (results, c.results)))
        walked_maps = tuple(large.map(tile, c.run) for large, tile in zip(walked, c.walked, strict=True))
        return Maps(own_maps, walked_maps, None, tuple(x.tokens for x in results) if c.direct else result_maps)

    def launch(self, function: str, *args: Any) -> Launch:
        x, c = self._x, self.static
        blocks = min(self._items, x.problem.device.cores * c.config.resident)
        return _launch(
            f"{function}:{function}",
            c,
            blocks,
            (*args, x.factors, self.work),
            c.config.threads,
            c.shared_bytes,
            c.config.resident,
        )


def _roster(p: Problem, c: Static, jobs: Jobs) -> Roster:
    def rows(width: int) -> Tokens:
        tokens = min(c.own[0].tokens, p.sq)
        strides = (Wide(4 * width * n) for n in (tokens * p.hq, p.hq, 1))
        return Tokens(Buffer((jobs.parts, tokens, p.hq, width), "float32"), *strides)

    shares, notes = (Buffer((count, 8), "int32") for count in (p.b + 1, jobs.parts))
    return Roster(shares, jobs.wanted, jobs.shortest, notes, rows(p.d_v), rows(1))


def _survey(walkers: Sequence[_Walker]) -> Launch:
    args = tuple(x.work for x in walkers), tuple(x.extremes_blocks for x in walkers)
    static = tuple(x.static for x in walkers)
    return _launch("survey:survey", static, max(x.survey_blocks for x in walkers), args, SURVEYED, 512)


def _launch(
    function: str,
    static: Hashable,
    blocks: int,
    args: tuple[Any, ...],
    threads: int = _SMALL,
    shared: int = 0,
    resident: int = 1,
) -> Launch:
    return Launch(Kernel(f"{__package__}.kernels.{function}", static, threads, shared, resident), blocks, args)


def _ceil(n: int, by: int) -> int:
    return (n + by - 1) // by
