"""torch's flash attention kernel for CPUs. It takes [b, h, s, d] views with any outer strides.

On 16-bit inputs, torch 2.11 takes a fast exp that leaves lse about 1e-5 off, and sums dk and dv in 16 bits: over 2^17
queries in bfloat16 they came out a quarter short. So lse and gradients are computed from float32 copies.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from attnhub.backends.native.torch_views import turner
from attnhub.frameworks.torch_private import cpu_flash, cpu_flash_backward
from attnhub.plugin import Backward, Forward, Gradients, Problem


def bind_forward(problem: Problem) -> Forward:
    causal, scale, turn = "causal" in problem.features, problem.scale, turner(problem)
    with_lse = "lse" in problem.features
    working = getattr(torch, problem.lse.dtype if with_lse else problem.dtype)

    def forward(q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        out, lse = cpu_flash(turn(q.to(working)), turn(k.to(working)), turn(v.to(working)), 0.0, causal, scale=scale)
        # out comes in the order of q's strides, and lse with heads innermost.
        return turn(out).to(q.dtype).contiguous(), lse.contiguous() if with_lse else None

    return forward


def bind_backward(problem: Problem) -> Backward:
    causal, scale, turn = "causal" in problem.features, problem.scale, turner(problem)

    def backward(
        q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor], out: Tensor, lse: Tensor, dout: Tensor, dlse: object
    ) -> Gradients:
        inputs = (turn(x.to(lse.dtype)) for x in (dout, q, k, v, out))
        dq, dk, dv = (turn(x).to(q.dtype) for x in cpu_flash_backward(*inputs, lse, 0.0, causal, scale=scale))
        return Gradients(dq, dk, dv)

    return backward
