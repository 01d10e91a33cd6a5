"""torch's flash attention kernel for CPUs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from attnhub.frameworks.torch_private import cpu_flash, cpu_flash_backward
from attnhub.plugin import Backward, Forward, Gradients, Problem


def bind_forward(problem: Problem) -> Forward:
    causal, turn = "causal" in problem.features, problem.layout == "bshd"

    def forward(q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2) if turn else x for x in (q, k, v))
        out, lse = cpu_flash(q, k, v, 0.0, causal, scale=problem.scale)
        return (out.transpose(1, 2) if turn else out).contiguous(), lse.contiguous()

    return forward


def bind_backward(problem: Problem) -> Backward:
    causal, turn = "causal" in problem.features, problem.layout == "bshd"

    def backward(
        q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor], out: Tensor, lse: Tensor, dout: Tensor, _: object
    ) -> Gradients:
        inputs = (x.transpose(1, 2) if turn else x for x in (dout, q, k, v, out))
        gradients = cpu_flash_backward(*inputs, lse, 0.0, causal, scale=problem.scale)
        return Gradients(*(x.transpose(1, 2) if turn else x for x in gradients))

    return backward
