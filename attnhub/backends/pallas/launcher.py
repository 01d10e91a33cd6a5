"""Each pass as a function of JAX arrays: what XLA computes ahead, the kernel, and what XLA computes after."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from attnhub.backends.common.storage import heads_in_l2
from attnhub.backends.pallas.configs import BackwardConfig, ForwardConfig, is_even, owns_dq, splits_of
from attnhub.backends.pallas.kernels import backward, forward
from attnhub.backends.pallas.kernels.blocks import Order, launch
from attnhub.backends.pallas.kernels.machine import Interpreted, Machine
from attnhub.backends.pallas.kernels.mosaic_private import Hopper
from attnhub.backends.pallas.kernels.scores import LOG2_E
from attnhub.backends.pallas.walks import Walks
from attnhub.plugin import Array, Gradients, Problem


def run_forward(
    p: Problem, config: ForwardConfig, q: Array, k: Array, v: Array, arrays: Sequence[Array]
) -> tuple[Array, Array | None]:
    walks = Walks(p, arrays, config.tile_q, config.tile_k)
    scoring, sources = walks.scoring()
    q, k, v = (_enter(p, x) for x in (q, k, v))
    inputs = forward.Inputs(q, k, v, _sinks(p, arrays), walks.tables(), sources)
    results = forward.Results(
        _shaped((*q.shape[:3], v.shape[3]), p.dtype if p.out_dtype == p.dtype else "float32"),
        _shaped((walks.batch, p.hq, walks.queries.padded)) if "lse" in p.features else None,
    )
    order = _order(p, walks.batch, p.hq, walks.queries.tiles, p.sk / p.group)
    _, (out, lse) = launch(_machine(p), forward.Forward(scoring, config), order, inputs, (), results)
    return _leave(out, p.out.shape, p.out_dtype), None if lse is None else lse[..., : p.sq].reshape(p.lse.shape)


def run_backward(
    p: Problem,
    config: BackwardConfig,
    q: Array,
    k: Array,
    v: Array,
    arrays: Sequence[Array],
    out: Array,
    lse: Array,
    dout: Array,
    dlse: Array | None,
) -> Gradients:
    machine, walks, splits = _machine(p), Walks(p, arrays, config.tile_q, config.tile_k), splits_of(p, config)
    scoring, sources = walks.scoring(backward.score_gradients(p))
    lse, delta = _row_statistics(p, walks, out, lse, dout, dlse)
    stats = jnp.stack([lse if scoring.natural else lse * LOG2_E, delta], axis=2)
    q, k, v, dout = (_enter(p, x.astype(p.dtype)) for x in (q, k, v, dout))
    inputs = backward.Inputs(q, k, v, dout, stats, walks.tables(), sources)

    owned, darrays = owns_dq(p, config), {n: (machine.scatter_copies, *arrays[n].shape) for n in p.differentiated}
    totals = backward.Totals(None if owned else _shaped(q.shape), {n: _shaped(x) for n, x in darrays.items()})
    parts = (_shaped((splits * len(x), *x.shape[1:]), p.dtype) for x in (k, v))
    results = backward.Results(_shaped(q.shape, p.dtype) if owned else None, *parts)
    walked = p.sq * p.group * (3 * p.d + p.d_v) / (p.d + p.d_v)  # q, dout and the float32 dq
    order = _order(p, walks.batch, p.hk, walks.keys.tiles * splits, walked)
    totals, results = launch(machine, backward.Backward(scoring, config, splits), order, inputs, totals, results)

    dq = results.dq if owned else totals.dq * p.scale
    dk, dv = (x if splits == 1 else x.reshape(splits, -1, *x.shape[1:]).sum(0, jnp.float32) for x in results[1:])
    dsinks = None
    if p.slots.sinks is not None:
        weights = jnp.exp(_sinks(p, arrays)[:, None] - lse)
        dsinks = -(weights * delta).sum((0, 2)).astype(arrays[p.slots.sinks].dtype)
    dq, dk, dv = (_leave(x, like.shape, p.dtype) for x, like in ((dq, p.q), (dk, p.k), (dv, p.v)))
    return Gradients(dq, dk, dv, dsinks, tuple(totals.darrays[n].sum(0).astype(arrays[n].dtype) for n in darrays))


def _row_statistics(
    p: Problem, walks: Walks, out: Array, lse: Array, dout: Array, dlse: Array | None
) -> tuple[Array, Array]:
    """lse and delta, padded to whole tiles. A row without weights gets +inf, which makes them 0, and a delta of 0."""
    shape = (walks.batch, p.hq, p.sq)
    # Fused with the transposition that follows, XLA's sum reads memory at a sixth of its speed (jax 0.11.2, H100).
    delta = jax.lax.optimization_barrier((out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1))
    delta = (delta if p.layout == "bhsd" else delta.swapaxes(-1, -2)).reshape(shape)
    delta, lse = delta if dlse is None else delta - dlse.reshape(shape), lse.reshape(shape)
    live = walks.seen.queries.valid[:, :, : p.sq, 0] & (lse != -math.inf)
    padding = ((0, 0), (0, 0), (0, walks.queries.padded - p.sq))
    lse = jnp.pad(jnp.where(live, lse, math.inf), padding, constant_values=math.inf)
    return lse, jnp.pad(jnp.where(live, delta, 0.0), padding)


def _order(p: Problem, batch: int, heads: int, tiles: int, walk: float) -> Order:
    """A section has two tasks for each block if it can, or its longest walk would outlast the others."""
    least = 1 if is_even(p) else max(heads_in_l2(p, walk), 2 * p.device.cores / tiles)
    together = next((n for n in range(math.ceil(least), batch * heads) if batch * heads % n == 0), batch * heads)
    return Order(batch, heads, tiles, together, p.which == "forward", is_even(p), p.device.cores)


def _machine(p: Problem) -> Machine:
    return Interpreted() if p.device.platform == "cpu" else Hopper()


def _sinks(p: Problem, arrays: Sequence[Array]) -> Array:
    return None if p.slots.sinks is None else arrays[p.slots.sinks].astype(jnp.float32)


def _shaped(shape: tuple[int, ...], dtype: str = "float32") -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _enter(p: Problem, x: Array) -> Array:
    """With a batch axis, and with rows of whole 16 bytes, which the copy engine needs."""
    x = x[None] if p.layout == "packed" else x
    return jnp.pad(x, (*[(0, 0)] * 3, (0, -x.shape[3] % 8))) if x.shape[3] % 8 else x


def _leave(x: Array, shape: tuple[int, ...], dtype: str) -> Array:
    return x[..., : shape[-1]].reshape(shape).astype(dtype)
