"""cuDNN's attention from torch.

torch stores out in the order of q's strides, and its cache of plans, which SDPA shares, is keyed by the strides of q, k
and v alone. So q is always shown in its layout's order, and then out and dout are contiguous in every plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from attnhub.backends.native.torch_views import plain_viewer, turner
from attnhub.frameworks.torch_private import cudnn, cudnn_backward
from attnhub.plugin import Backward, Forward, Gradients, Problem


def bind_forward(problem: Problem) -> Forward:
    causal, with_lse, turn = "causal" in problem.features, "lse" in problem.features, turner(problem)
    inputs, lse_shape = _input_viewer(problem), problem.lse.shape

    def forward(q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        out, lse, *_ = cudnn(*inputs(q, k, v), None, with_lse, 0.0, causal, scale=problem.scale)
        return turn(out), lse.view(lse_shape) if with_lse else None

    return forward


def bind_backward(problem: Problem) -> Backward:
    causal, turn = "causal" in problem.features, turner(problem)
    inputs, view_out = _input_viewer(problem), plain_viewer(problem, problem.out)
    unused = [None] * 5  # dropout's seed and offset, the bias, and the offsets of nested tensors

    def backward(
        q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor], out: Tensor, lse: Tensor, dout: Tensor, dlse: object
    ) -> Gradients:
        tensors = (view_out(dout.contiguous()), *inputs(q, k, v), view_out(out), lse.unsqueeze(-1))
        gradients = cudnn_backward(*tensors, *unused, problem.sq, problem.sk, 0.0, causal, scale=problem.scale)
        dq, dk, dv = map(turn, gradients)
        return Gradients(dq, dk, dv)

    return backward


def _input_viewer(problem: Problem) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    view_q = plain_viewer(problem, problem.q, in_order=True)
    view_k, view_v = plain_viewer(problem, problem.k), plain_viewer(problem, problem.v)
    return lambda q, k, v: (view_q(q), view_k(k), view_v(v))
