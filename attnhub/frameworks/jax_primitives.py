"""Attention as JAX primitives. Kernels are chosen when a program is lowered, since only then is its platform known.

Derivatives are taken of the vmapped call, where a custom_vjp would vmap the derivative and give each example a gradient
of its own for a bias that all share.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from attnhub.errors import UnsupportedError
from attnhub.frameworks import jax_devices, jax_private
from attnhub.frameworks.jax_partitioning import partitioned
from attnhub.frameworks.jax_passes import Pass
from attnhub.spec.check import differentiated, for_backward
from attnhub.spec.record import Array

_forward, _backward = Primitive("attnhub_forward"), Primitive("attnhub_backward")
# The tangents of out and lse, from the forward pass's operands and results and some operands' tangents. It is never
# computed: it is there to be transposed.
_tangent = Primitive("attnhub_tangent")


def run(step: Pass, *operands: Array) -> list[Array]:
    primitive = _forward if step.problem.which == "forward" else _backward
    results: list[Array] = primitive.bind(*varying_alike(operands), step=step)
    return results


def varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under shard_map, this makes JAX sum a replicated array's gradient over the shards that read it."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [jax.lax.pcast(x, tuple(every - own), to="varying") for x, own in zip(arrays, varying, strict=True)]


def _types(*operands: Any, step: Pass, **params: Any) -> list[Any]:
    p, q = step.problem, operands[0]
    if p.which == "backward":
        return [operands[n].update(weak_type=False) for n in step.learned]
    out = q.update(shape=(*q.shape[:-1], p.d_v), dtype=jnp.dtype(p.out_dtype), weak_type=False)
    *leading, first, second, _ = (*q.sharding.spec, *[None] * q.ndim)[: q.ndim]
    rows = jax.P(*leading, *((first, second) if p.layout == "bhsd" else (second, first)))
    shape = (*q.shape[: -len(p.q.shape)], *p.lse.shape)
    lse = out.update(shape=shape, dtype=jnp.dtype(p.lse.dtype), sharding=q.sharding.update(spec=rows))
    return [out, lse] if "lse" in p.features else [out]


def _lower(ctx: Any, *values: Any, step: Pass) -> list[Any]:
    (platform,) = ctx.platforms or ctx.module_context.platforms
    devices, to_split = jax_private.lowering_devices(ctx)
    step = step.on(jax_devices.target(platform, devices[0]))

    def function(*operands: Array) -> Sequence[Array]:
        if 0 in operands[0].shape[: -len(step.problem.q.shape)]:  # a vmap over nothing
            return [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out]
        return partitioned(step, devices, *operands) if to_split else step(*operands)

    return jax_private.lower(ctx, function, values)


def _batch(axis: Any, operands: Sequence[Array], places: Sequence[int | None], *, step: Pass) -> tuple[Any, Any]:
    """A spec's array or a pool that is not mapped stays shared, unless each example needs its own gradient of it."""
    if all(place is None for place in places):
        results = run(step, *operands)
        return results, [None] * len(results)
    shared = set(range(3, 3 + len(step.problem.arrays))) - set(step.learned if step.problem.dout else ())
    if step.problem.pages and places[1] is places[2] is None:
        shared |= {1, 2}
    stacked = [
        x[None]
        if place is None and n in shared
        else batching.bdim_at_front(x, place, axis.size, axis.explicit_mesh_axis)
        for n, (x, place) in enumerate(zip(operands, places, strict=True))
    ]
    results = run(step, *stacked)
    return results, [0] * len(results)


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, step: Pass) -> tuple[Any, Any]:
    p = step.problem
    moved = [type(x) is not ad.Zero and x.dtype != jax.dtypes.float0 for x in tangents]
    slots = differentiated(p, moved[3:])
    training = dataclasses.replace(step.of(dataclasses.replace(p, features=p.features | {"lse"})), training=slots)
    results = [checkpoint_name(x, "attnhub") for x in run(training, *operands)]
    given = tuple(n for n, has in enumerate(moved) if has)
    changes = _tangent.bind(*operands, *results, *(tangents[n] for n in given), step=training, given=given)
    return results[: 1 + ("lse" in p.features)], changes[: 1 + ("lse" in p.features)]


def _transpose(cotangents: Sequence[Any], *operands: Any, step: Pass, given: tuple[int, ...]) -> list[Any]:
    assert step.training is not None
    saved, (dout, dlse) = operands[: -len(given)], cotangents
    dlses = [] if type(dlse) is ad.Zero else [dlse]
    problem = for_backward(step.problem, dlse=bool(dlses), differentiated=step.training, own_residuals=True)
    backward = Pass(problem, step.name, step.tf32)
    gradients = dict(zip(backward.learned, run(backward, *saved, ad.instantiate_zeros(dout), *dlses), strict=True))
    linear = map(ad.is_undefined_primal, operands[len(saved) :])
    return [None] * len(saved) + [gradients[n] if wanted else None for n, wanted in zip(given, linear, strict=True)]


def _no_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("attention has no second derivative.")


def _no_forward_mode(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError("attention has no forward-mode derivative. Use jax.grad, jax.vjp or jax.jacrev.")


for _primitive in (_forward, _backward, _tangent):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_types)
for _primitive in (_forward, _backward):
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    batching.fancy_primitive_batchers[_primitive] = _batch
    jax_private.require_devices(_primitive)
    for _platform in (None, "cpu", "cuda", "rocm", "tpu"):  # An export for several gets a branch for each.
        mlir.register_lowering(_primitive, _lower, _platform)
ad.primitive_jvps[_forward] = _jvp
ad.primitive_jvps[_backward] = ad.primitive_jvps[_tangent] = _no_second_derivative
ad.primitive_transposes[_tangent] = _transpose
_tangent.def_impl(_no_forward_mode)
batching.fancy_primitive_batchers[_tangent] = _no_forward_mode
mlir.register_lowering(_tangent, _no_forward_mode)
