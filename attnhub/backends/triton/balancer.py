"""Lays out a forward pass whose work is shared out on the device. See `kernels/jobs.py`."""

from __future__ import annotations

from attnhub.backends.common.jobs import jobs_of
from attnhub.backends.common.storage import check_rows
from attnhub.backends.triton.kernels import forward, jobs
from attnhub.backends.triton.kernels.forward import Inputs
from attnhub.backends.triton.kernels.jobs import JOB_FIELDS, MERGERS, SHARE_FIELDS, Parts, Roster
from attnhub.backends.triton.kernels.tiles import Tokens
from attnhub.backends.triton.operands import Operands, divisor
from attnhub.backends.triton.schedule import Config, cores_of, merging_warps, stages_for
from attnhub.backends.triton.static import Walk
from attnhub.frameworks.triton import Buffer, Const, Launch, Stride


def balanced_launches(x: Operands, config: Config, inputs: Inputs, out: Tokens, lse: Tokens | None) -> list[Launch]:
    p = x.problem
    check_rows(p, "triton")
    sides = x.side(config.tile_q, p.group, config.warps), x.side(config.tile_k, 1, config.warps)
    run = min(1 << (x.page_shift or 0), 16)  # Starting on a multiple, a row has one place in its page on every step.
    hooks = x.hooks(None, own_keys=False)
    walk = Walk(hooks, *sides, lengths=True, alignment=run, balanced=True, packed_queries=x.packed)
    static = x.static(walk, split=False)

    wanted, shortest, most, count = jobs_of(p, config.tile_q, p.group, config.tile_k, config.jobs * cores_of(p))
    parts = Parts(
        _part_rows(count, p.hk, config.tile_q, p.d_v),
        _part_rows(count, p.hk, config.tile_q, 1),
        Buffer((count, JOB_FIELDS.value), "int32"),
    )
    roster = Roster(Buffer((SHARE_FIELDS.value, p.b + 1), "int32"), p.b, divisor(p.hk))
    args = (inputs, out, lse, roster, parts, x.factors, x.data)
    mergers, results = count * p.hk * MERGERS.value, tuple(array.base for array in (out, lse) if array)
    return [
        Launch(jobs.distribute, 1, (x.data, roster, wanted, shortest), walk, warps=2),
        Launch(forward.forward_jobs, most * p.hk, args, static, config.warps, stages_for(p, config), config.registers),
        Launch(jobs.merge, mergers, (roster, parts, out, lse), static, merging_warps(p), updates=results),
    ]


def _part_rows(parts: int, heads: int, rows: int, width: int) -> Tokens:
    buffer = Buffer((parts, heads, rows, width), "float32")
    return Tokens(buffer, Stride(heads * rows * width, rows), Const(int(width)), Const(int(rows * width)))
