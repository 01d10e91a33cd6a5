"""Maps a problem and a configuration to launches. It knows no framework."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from attnhub.backends.triton import configs
from attnhub.backends.triton.configs import BackwardConfig, Config
from attnhub.backends.triton.hooks import hooks_for
from attnhub.backends.triton.kernels import backward, forward, prepare
from attnhub.backends.triton.kernels.backward import RowStats
from attnhub.backends.triton.kernels.tiles import Tokens
from attnhub.backends.triton.kernels.walk import LIST_SIZE, RUN_FIELDS, Extent, Rows, Tables, TileOrder
from attnhub.backends.triton.operands import Operands
from attnhub.backends.triton.static import Side, Static, Walk, Width
from attnhub.frameworks.triton import Buffer, Launch, Program, Stride, bind
from attnhub.plugin import Array, Backward, Forward, Gradients, Problem


def bind_forward(problem: Problem, config: Config) -> Forward:
    run = bind(forward_program(problem, config), problem.framework, problem.device)

    def forward(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array | None]:
        out, lse = run((q, k, v, *arrays))
        return out, lse

    return forward


def bind_backward(problem: Problem, config: BackwardConfig) -> Backward:
    run = bind(backward_program(problem, config), problem.framework, problem.device)

    def backward(
        q: Array, k: Array, v: Array, arrays: Sequence[Array], out: Array, lse: Array, dout: Array, dlse: Array | None
    ) -> Gradients:
        # lse stands in for a dlse that the program does not read.
        return Gradients(*run((q, k, v, *arrays, out, lse, dout, lse if dlse is None else dlse)))

    return backward


def forward_program(p: Problem, config: Config) -> Program:
    x = Operands(p)
    main = _Walker(x, config, own_keys=False, splits=configs.splits(p, config, own_keys=False))
    out = x.contiguous(p.out.shape, p.out_dtype)
    lse = x.per_row() if "lse" in p.features else None
    splits = main.order.splits
    targets = (out, lse) if splits == 1 else (x.contiguous(p.out.shape, p.out_dtype, splits), x.per_row(splits))
    launches = main.launches(forward.forward, x.q, x.k, x.v, x.sinks, *targets)
    if splits > 1:
        args = (*targets, out, lse, p.sq, main.order._replace(heads=p.hq))
        launches.append(Launch(forward.combine, x.slots * p.sq * p.hq, args, Width.of(p.d_v), warps=2))
    return Program(x.inputs, launches, [out.base, lse and lse.base])


def backward_program(p: Problem, config: BackwardConfig) -> Program:
    assert p.dout is not None
    x = Operands(p)
    out, lse, dout, dlse = x.contiguous(p.out.shape, p.out_dtype), x.per_row(), x.given(p.dout), x.per_row()
    dq, dk, dv = (x.contiguous(info.shape, p.dtype) for info in (p.q, p.k, p.v))
    sink_parts = x.sinks and x.per_row()

    queries = _Walker(x, config.dq, own_keys=False, splits=1)
    rows = queries.own.tiles * config.dq.tile_q
    stats = RowStats(Buffer((x.slots, p.hk, 2, rows), "float32"), Stride(rows, 16))
    reads = (x.q, x.k, x.v, x.sinks, out, lse, dout, dlse if "lse_gradient" in p.features else None)
    launches = queries.launches(backward.query_gradients, *reads, dq, sink_parts, stats)

    splits = configs.splits(p, config.dkv, own_keys=True)
    keys = _Walker(x, config.dkv, own_keys=True, splits=splits)
    targets = (dk, dv) if splits == 1 else tuple(x.contiguous(info.shape, p.dtype, splits) for info in (p.k, p.v))
    launches += keys.launches(backward.key_gradients, x.q, x.k, x.v, dout, stats, *targets)
    if splits > 1:
        launches += [_add_splits(parts, total, splits) for parts, total in zip(targets, (dk, dv), strict=True)]

    dsinks = None
    if x.sinks is not None and sink_parts is not None:
        dsinks = Buffer((p.hq,), x.sinks.base.dtype)
        args = (sink_parts.base, dsinks, p.hq, p.sq, x.slots * p.sq)
        launches.append(Launch(backward.sink_gradients, p.hq, args, 8192, warps=16))
    inputs = [*x.inputs, out.base, lse.base, dout.base, dlse.base]
    return Program(inputs, launches, [dq.base, dk.base, dv.base, dsinks])


def _add_splits(parts: Tokens, total: Tokens, splits: int) -> Launch:
    size, block = math.prod(total.base.shape), 1024
    args = (parts.base, total.base, splits, Stride(size, math.gcd(total.base.shape[-1], 8)))
    return Launch(backward.add_splits, -(-size // block), args, block)


class _Walker:
    """The launches of one kernel that owns tiles of one side and walks over the other's."""

    def __init__(self, x: Operands, config: Config, *, own_keys: bool, splits: int) -> None:
        p = x.problem
        self._x, self._config = x, config
        sides = [
            (Side(config.tile_q, p.group), p.sq, p.slots.lengths),
            (Side(config.tile_k, 1), p.sk, p.slots.kv_lengths),
        ]
        (own, own_tokens, _), (other, other_tokens, other_lengths) = sides[::-1] if own_keys else sides
        self.own = Extent(own_tokens, -(-own_tokens * own.fold // own.tile))
        self._other = Extent(other_tokens, -(-other_tokens * other.fold // other.tile))
        gaps = x.packed and other_lengths is not None
        self._walk = Walk(hooks_for(p.sequences, p.mask, own_keys), own, other, x.packed, gaps)
        self.order = TileOrder(x.slots, p.hk, configs.heads_together(p, own_keys=own_keys), splits)

    def launches(self, kernel: Any, *arrays: Any) -> list[Launch]:
        x, p, config = self._x, self._x.problem, self._config
        launches, tables = self._preparation()
        kind, score = x.score()
        precision = "ieee" if p.dtype != "float32" or p.device.platform != "cuda" else "tf32" if p.tf32 else "tf32x3"
        static = Static(self._walk, Width.of(p.d), Width.of(p.d_v), kind, precision, self.order.splits > 1)
        programs = x.slots * p.hk * self.own.tiles * self.order.splits
        args = (*arrays, score, x.data, tables, self.own, self.order)
        return [*launches, Launch(kernel, programs, args, static, config.warps, config.stages, config.registers)]

    def _preparation(self) -> tuple[list[Launch], Tables]:
        x, walk, own, other = self._x, self._walk, self.own, self._other
        if not walk.prepared:
            return [], Tables(None, None, None, None, None)
        list_size = min(other.tiles + 1, LIST_SIZE.value)
        tables = Tables(
            runs=Buffer((x.slots, own.tiles, RUN_FIELDS.value), "int32"),
            steps=Buffer((x.slots, own.tiles, list_size), "int32") if walk.listed else None,
            list_size=list_size if walk.listed else None,
            rows=Buffer((len(Rows._fields), own.tokens), "int32") if walk.packed else None,
            other_valid=Buffer((other.tokens,), "int32") if walk.gaps else None,
        )
        extremes = Buffer((x.slots, walk.hooks.terms, 2, other.tiles), "int64") if walk.hooks.terms else None
        launches = []
        if extremes or walk.gaps:
            args = (x.data, x.problem.b, other, tables.other_valid, extremes)
            launches.append(Launch(prepare.survey, x.slots * other.tiles, args, walk, warps=2))
        prepare_args = (x.data, x.problem.b, own, other, extremes, tables)
        return [*launches, Launch(prepare.prepare, x.slots * own.tiles, prepare_args, walk, warps=2)], tables
