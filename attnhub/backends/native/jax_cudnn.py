"""cuDNN's attention from JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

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
    """JAX's own rule for vmap takes only a leading axis. This one folds any into the batch."""
    bound = functools.partial(kernel, layout=problem.layout, causal="causal" in problem.features, scale=problem.scale)
    run: custom_vmap = custom_vmap(lambda *inputs: bound(*inputs))

    @run.def_vmap
    def fold(size: int, mapped: Sequence[bool], *inputs: Array) -> tuple[list[Array], list[bool]]:
        stacked = (x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in zip(inputs, mapped, strict=True))
        results = run(*(x.reshape(-1, *x.shape[2:]) for x in stacked))
        return [x.reshape(size, -1, *x.shape[1:]) for x in results], [True] * len(results)

    return run
