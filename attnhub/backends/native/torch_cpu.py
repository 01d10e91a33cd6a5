"""torch's flash attention kernel for CPUs. It takes [b, h, s, d] views with any outer strides.

On 16-bit inputs, torch 2.11 takes a fast exp that leaves lse about 1e-5 off, and sums gradients in 16 bits: over 2^17
queries in bfloat16 they came out a quarter short. Even on tiles of 1,024 queries they can exceed the conformance
suite's bound. So lse and gradients are computed from float32 copies.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from attnhub.backends.native.torch_pieces import PiecewisePasses
from attnhub.backends.native.torch_views import turner
from attnhub.frameworks.torch_private import cpu_flash, cpu_flash_backward
from attnhub.plugin import Backward, Forward, Gradients, Problem, hiding_bias

_PLAIN = frozenset({"grouped_heads", "lse", "deterministic"})
_FEW_SCORES = 2**17  # of a decoding step, up to which its whole cache may be copied at once


def bind_forward(problem: Problem) -> Forward:
    p, in_pieces = problem, PiecewisePasses(problem).forward
    causal, scale, turn, with_lse = "causal" in p.features, p.scale, turner(p), "lse" in p.features
    # As in a piece of one query, a group's heads stand in for queries, and the work is in float32.
    single = p.sq == 1 and (p.group > 1 or p.dtype != p.lse.dtype)
    dtype = p.lse.dtype if with_lse or single else p.dtype
    if not _fits_whole(p, dtype) or (single and (p.features - _PLAIN or p.b * p.hq * p.sk > _FEW_SCORES)):
        return in_pieces
    working, slot, copies = getattr(torch, dtype), p.slots.bias, dtype != p.dtype
    grouped, out_shape, lse_shape = (p.b, p.hk, p.group, p.d), p.out.shape, p.lse.shape

    def forward(q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        bias = None if slot is None else arrays[slot].detach()
        if bias is not None and _hides(problem, bias):
            return in_pieces(q, k, v, arrays)
        wide = (q.to(working), k.to(working), v.to(working)) if copies else (q, k, v)
        queries = wide[0].reshape(grouped) if single else turn(wide[0])
        out, lse = cpu_flash(queries, turn(wide[1]), turn(wide[2]), 0.0, causal, attn_mask=bias, scale=scale)
        out = out.reshape(out_shape) if single else turn(out)
        # out comes in the order of q's strides, and lse with heads innermost.
        return (out.to(q.dtype) if copies else out).contiguous(), lse.contiguous().view(lse_shape) if with_lse else None

    return forward


def bind_backward(problem: Problem) -> Backward:
    causal, scale, turn = "causal" in problem.features, problem.scale, turner(problem)
    slot, in_pieces = problem.slots.bias, PiecewisePasses(problem).backward
    if not _fits_whole(problem, problem.lse.dtype):
        return in_pieces
    copies = problem.dtype != problem.lse.dtype

    def backward(
        q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor], out: Tensor, lse: Tensor, dout: Tensor, dlse: object
    ) -> Gradients:
        bias = None if slot is None else arrays[slot]
        if bias is not None and _hides(problem, bias):
            return in_pieces(q, k, v, arrays, out, lse, dout, dlse)
        inputs = [turn(x.to(lse.dtype) if copies else x) for x in (dout, q, k, v, out)]
        gradients = cpu_flash_backward(*inputs, lse, 0.0, causal, attn_mask=bias, scale=scale)
        dq, dk, dv = [turn(x.to(q.dtype) if copies else x) for x in gradients]
        return Gradients(dq, dk, dv)

    return backward


def _fits_whole(problem: Problem, dtype: str) -> bool:
    """Whether the kernel, working in this dtype, takes the call as it is."""
    if problem.slots.bias is None:
        return problem.features <= _PLAIN | {"causal", "align_start"}
    bias = problem.arrays[problem.slots.bias]
    in_place = len(problem.batch) == 1 and bias.dtype in (dtype, problem.lse.dtype) and bias.strides[-1] == 1
    return in_place and problem.features <= _PLAIN | {"bias"}


def _hides(problem: Problem, bias: Tensor) -> bool:
    """Or holds NaN."""
    assert problem.slots.bias is not None
    return not bias.amin().item() > hiding_bias(problem.arrays[problem.slots.bias].dtype)
