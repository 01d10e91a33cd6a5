"""cuDNN's attention from JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from jax import Array

from attnhub.backends.native.jax_private import cudnn, cudnn_backward
from attnhub.plugin import Backward, Forward, Gradients, Problem


def bind_forward(problem: Problem) -> Forward:
    run = _bind(cudnn, problem)

    def forward(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array]:
        out, lse = run(q, k, v)
        return out, lse

    return forward


def bind_backward(problem: Problem) -> Backward:
    run = _bind(cudnn_backward, problem)

    def backward(
        q: Array, k: Array, v: Array, arrays: Sequence[Array], out: Array, lse: Array, dout: Array, dlse: object
    ) -> Gradients:
        dq, dk, dv = run(q, k, v, out, lse, dout)
        return Gradients(dq, dk, dv)

    return backward


def _bind(kernel: Callable[..., list[Array]], problem: Problem) -> Callable[..., list[Array]]:
    return functools.partial(kernel, layout=problem.layout, causal="causal" in problem.features, scale=problem.scale)
