"""Maps a problem and a configuration to launches. It knows no framework."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable

from attnhub.backends.common.runs import Run, as_backward, as_forward
from attnhub.backends.triton.array_gradients import ArrayGradients, add_splits
from attnhub.backends.triton.balancer import balanced_launches
from attnhub.backends.triton.kernels import (
    backward,
    bias,
    forward,
    jobs,
    order,
    pages,
    prepare,
    rows,
    scores,
    softmax,
    sums,
    tiles,
    walk,
)
from attnhub.backends.triton.kernels.forward import Inputs
from attnhub.backends.triton.operands import Operands
from attnhub.backends.triton.schedule import BackwardConfig, Config, merging_warps
from attnhub.backends.triton.static import STATS, Width
from attnhub.backends.triton.walker import Walker
from attnhub.frameworks.triton import Buffer, Launch, Program, bind, fix_cache_keys
from attnhub.plugin import Backward, Forward, Problem, lengths_vary

fix_cache_keys(tiles, order, rows, walk, scores, softmax, prepare, sums, pages, jobs, forward, backward, bias)


def bind_forward(problem: Problem, config: Config) -> Forward:
    return as_forward(_bind(forward_program, problem, config))


def bind_backward(problem: Problem, config: BackwardConfig) -> Backward:
    return as_backward(_bind(backward_program, problem, config))


def _bind(program: Callable[..., Program], p: Problem, config: Hashable) -> Run:
    """Whether walks are split depends on the lengths, and is compiled in. Once those keep changing, both ways are."""
    used = _used((p.which, p.device, p.dtype, p.d, p.d_v, p.group, p.features, p.mask, p.score, p.scales))
    used.setdefault(config, False)
    if p.framework == "torch" and lengths_vary(p):  # JAX compiles for each shape in any case.
        for other in [other for other, both_ways in used.items() if not both_ways]:
            used[other] = True
            for flip in (False, True):
                bind(program(p, other, flip=flip), p.framework, p.device)
    return bind(program(p, config), p.framework, p.device)


@functools.lru_cache(maxsize=256)
def _used(structure: Hashable) -> dict[Hashable, bool]:
    return {}


def forward_program(p: Problem, config: Config, *, flip: bool = False) -> Program:
    x = Operands(p)
    inputs, out = Inputs(x.q, x.k, x.v, x.sinks, x.table), x.contiguous(p.out.shape, p.out_dtype)
    lse = x.per_row() if "lse" in p.features else None
    if config.jobs:
        return Program(x.inputs, balanced_launches(x, config, inputs, out, lse), [out.base, lse and lse.base])
    queries = Walker(x, config, own_keys=False, flip=flip)
    splits = queries.splits
    targets = (out, lse) if splits == 1 else (x.contiguous(p.out.shape, p.out_dtype, splits), x.per_row(splits))
    launches = [*queries.preparation, queries.launch(forward.forward, inputs, *targets)]
    if splits > 1:
        args = (*targets, out, lse, (splits, x.slots, p.sq, p.hq))
        launches.append(Launch(sums.combine, x.slots * p.sq * p.hq, args, Width.of(p.d_v), merging_warps(p)))
    return Program(x.inputs, launches, [out.base, lse and lse.base])


def backward_program(p: Problem, config: BackwardConfig, *, flip: bool = False) -> Program:
    assert p.dout is not None
    x = Operands(p)
    out, lse, dout, dlse = x.contiguous(p.out.shape, p.out_dtype), x.per_row(), x.given(p.dout), x.per_row()
    dq, dk, dv = (x.contiguous(info.shape, p.dtype) for info in (p.q, p.k, p.v))
    stats, of_arrays = x.per_row(width=STATS.size), ArrayGradients(x)
    cast_dout = None if p.out_dtype == p.dtype else x.contiguous(p.out.shape, p.dtype)
    sink_parts = x.sinks and x.per_row()

    queries = Walker(x, config.dq, own_keys=False, scattered=of_arrays.scattered)
    reads = (x.q, x.k, x.v, x.sinks, out, lse, dout, dlse if "lse_gradient" in p.features else None)
    writes = (dq, stats, cast_dout, sink_parts, of_arrays.parts)
    launches = [*queries.preparation, queries.launch(backward.query_gradients, *reads, *writes)]

    keys = Walker(x, config.dkv, own_keys=True, flip=flip)
    dk_parts, dv_parts = (
        total if keys.splits == 1 else x.contiguous(total.base.shape, p.dtype, keys.splits) for total in (dk, dv)
    )
    launches += keys.preparation
    for targets in [(dk_parts, None), (None, dv_parts)] if config.apart else [(dk_parts, dv_parts)]:
        launches.append(keys.launch(backward.key_gradients, x.q, x.k, x.v, cast_dout or dout, stats, *targets))
    if keys.splits > 1:
        launches += [add_splits(dk_parts.base, dk.base), add_splits(dv_parts.base, dv.base)]
    launches += of_arrays.launches(cast_dout or dout, stats)

    dsinks = None
    if x.sinks is not None and sink_parts is not None:
        dsinks = Buffer((p.hq,), x.sinks.base.dtype)
        args = (sink_parts.base, dsinks, p.hq, p.sq, x.slots * p.sq)
        launches.append(Launch(sums.sink_gradients, p.hq, args, 8192, warps=16))
    inputs = [*x.inputs, out.base, lse.base, dout.base, dlse.base]
    return Program(inputs, launches, [dq.base, dk.base, dv.base, dsinks, *of_arrays.results.values()])
