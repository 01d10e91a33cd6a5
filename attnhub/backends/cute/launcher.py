"""Maps a problem and a configuration to launches. It knows no framework."""

from __future__ import annotations

import math

from attnhub.backends.cute.arguments import BiasSums, Planes, Residuals
from attnhub.backends.cute.blocks import STRIP, BackwardConfig, Config
from attnhub.backends.cute.dilation import by_remainder
from attnhub.backends.cute.operands import Operands
from attnhub.backends.cute.static import ROW_BLOCK, Static
from attnhub.backends.cute.walker import SMALL, Walker, ceil, launch, survey
from attnhub.frameworks.cute import Box, Buffer, Launch, Program, TensorMap, Wide
from attnhub.plugin import ArrayInfo, Problem


def forward_program(p: Problem, config: Config) -> Program:
    x = Operands(p := by_remainder(p))
    out, lse = x.contiguous(p.out.shape, p.out_dtype), x.per_row() if "lse" in p.features else None
    walker = Walker(x, ("out",), config)
    c, roster = walker.static, walker.work.roster
    q, target = (large.for_each(p.b) if c.packed_jobs else large for large in (x.q, out))
    launches = [survey([walker]), walker.launch("forward", walker.maps([q], [x.k, x.v], [target]), lse)]
    if roster is not None:
        heads = walker.work.order.heads
        launches.append(
            launch("jobs:merge", c, roster.notes.shape[0] * heads, (roster, p.b, heads, target.tokens, lse))
        )
    return Program(x.inputs, launches, [out.buffer, lse and lse.address])


def backward_program(p: Problem, config: BackwardConfig) -> Program:
    x = Operands(p := by_remainder(p))
    assert p.dout is not None
    out, lse, dout, dlse = x.contiguous(p.out.shape, p.dtype), x.per_row(), x.given(p.dout), x.per_row()
    dq, dk, dv = (x.contiguous(info.shape, p.dtype) for info in (p.q, p.k, p.v))
    *others, keys = walkers = [Walker(x, *kernel) for kernel in config.kernels]
    c, order = keys.static, keys.work.order
    slots, tokens = order.slots, walkers[0].problem.sq
    planes = Planes(p.hq // c.fold, ceil(tokens * c.fold, ROW_BLOCK) * ROW_BLOCK, tokens, keys.work.strips)
    count, stored = slots * planes.folds, not c.config.whole or p.slots.sinks is not None
    stats = Buffer((slots, planes.folds, 2, planes.rows), "float32") if stored else None
    given = Residuals(out.tokens, dout.tokens, lse, dlse if "lse_gradient" in p.features else None, stats)

    in_parts = c.direct == "float32"
    parts = [x.contiguous(total.buffer.shape, p.dtype, order.splits) if in_parts else total for total in (dk, dv)]
    maps = keys.maps([x.k, x.v], [x.q, dout], parts)
    if c.config.crew:
        maps = maps._replace(stats=(given.lse, given.dlse))
    elif stats is not None and not c.finds_stats:
        maps = maps._replace(stats=_stats_map(stats, planes, c))

    sums = Buffer((count, ceil(p.d, 16), planes.rows, 16), "float32") if c.adds_dq else None
    target = dq.map(c.dq_strip) if c.config.finishes_dq else sums
    bias, dbias, clearing, rounding = _bias_gradient(p) if p.differentiated else (None, [], [], [])
    launches = [survey(walkers), *clearing]
    for one in others:
        launches.append(one.launch("query_gradients", one.maps([x.q, dout], [x.k, x.v], [dq]), given, planes, bias))
    if c.shares_dq and not c.finds_stats:
        blocks = count * ceil(4 * planes.rows, SMALL)
        launches.append(launch("stats:prepare", c, blocks, (given, planes, sums, x.data)))
    if c.config.crew:
        launches.append(keys.launch("whole_rows", maps, stats, target, planes))
    else:
        residuals = given if c.finds_stats else None
        launches.append(keys.launch("key_gradients", maps, residuals, target, keys.scratch(), planes))
    if sums is not None:
        blocks = count * ceil(planes.rows // ROW_BLOCK * 4 * ceil(p.d, 16), SMALL)
        launches.append(launch("sums:round_dq", c, blocks, (sums, planes, dq.tokens, p.scale)))
    if in_parts:
        launches += [_add_splits(part.buffer, total.buffer) for part, total in zip(parts, (dk, dv), strict=True)]

    dsinks = None
    if p.slots.sinks is not None:
        dsinks = Buffer((p.hq,), p.arrays[p.slots.sinks].dtype)
        launches.append(launch("sums:sink_gradients", c, p.hq, (stats, planes, slots, dsinks, x.data), 1024, 128))
    inputs = [*x.inputs, out.buffer, lse.address, dout.buffer, dlse.address]
    return Program(inputs, launches + rounding, [dq.buffer, dk.buffer, dv.buffer, dsinks, *dbias])


def _bias_gradient(p: Problem) -> tuple[BiasSums, list[Buffer], list[Launch], list[Launch]]:
    """Its sums, itself, and the launches before and after."""
    info, down, across = p.arrays[p.differentiated[0]], ceil(p.sq, 16), ceil(p.sk, 8)
    leading, dbias = ArrayInfo.contiguous(info.shape[:-2], "float32").canonical(), Buffer(info.shape, info.dtype)
    strips = math.prod(leading.shape) * down
    sums = BiasSums(Buffer((strips, across, 128), "float32"), tuple(map(Wide, leading.strides)), down, across)
    quads = strips * across * 32
    clearing = launch("bias_gradients:clear", None, ceil(quads, SMALL), (sums.address, Wide(quads)))
    rounding = launch(
        "bias_gradients:round_sums", info.dtype, strips * ceil(32 * across, SMALL), (sums, dbias, p.sq, p.sk)
    )
    return sums, [dbias], [clearing], [rounding]


def _stats_map(stats: Buffer, planes: Planes, c: Static) -> TensorMap:
    """A step over a strip takes in several strips' stats."""
    slots, kinds, strips = stats.shape[0], 2 * planes.folds, planes.strips
    axes = [(planes.rows, 1, c.config.step), (kinds, planes.rows, 2), (slots, kinds * planes.rows, 1)]
    if strips is not None:
        across = (strips.count, kinds * planes.rows, c.stats_across // STRIP)
        axes[:1] = (STRIP, 1, STRIP), across, (planes.rows // STRIP, STRIP, c.config.step // c.config.strip)
        axes[-1] = slots // strips.count, strips.count * kinds * planes.rows, 1
    shape, strides, box = zip(*axes, strict=True)
    return TensorMap(stats, shape, tuple(Wide(4 * x) for x in strides[1:]), Box("float32", box, 0))


def _add_splits(parts: Buffer, total: Buffer) -> Launch:
    quads = math.prod(total.shape) // 4
    return launch("sums:add_splits", total.dtype, ceil(quads, SMALL), (parts, total, parts.shape[0], Wide(quads)))
