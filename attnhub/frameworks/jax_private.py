"""Every use of JAX's private API outside the backends: what a lowering rule and a partitioner need."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, dispatch, effects
from jax._src.interpreters import mlir
from jax._src.sharding_impls import GSPMDSharding, SPMDAxisContext
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jaxlib import xla_client

_REPLICATED, _MANUAL = xla_client.OpSharding.Type.REPLICATED, xla_client.OpSharding.Type.MANUAL


def require_devices(primitive: Primitive) -> None:
    """Makes JAX tell the primitive's lowering rule which devices the program is for."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def lowering_devices(ctx: Any) -> tuple[Sequence[Any], bool]:
    """Those devices, and whether XLA has yet to split the operation among them."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, SPMDAxisContext):
        return list(axes.mesh.devices.flat), any(n > 1 for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
    return axes.device_assignment, len(axes.device_assignment) > 1


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Inside, arrays have no sharding in their types and vary over no axis, so no backend need know of either."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), config._check_vma(False):
        yield


def lower(ctx: Any, function: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
    """As `mlir.lower_fun`, for a function that is traced `without_mesh` and may have effects of its own."""
    avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
    with without_mesh():
        jaxpr = jax.make_jaxpr(function)(*avals)
        # Mosaic's interpreter orders its callbacks. They matter only to each other.
        ordered = effects.ordered_effects.filter_in(jaxpr.effects)
        tokens = mlir.TokenSet({effect: stablehlo.create_token() for effect in ordered})
        inner = ctx.replace(avals_in=avals, avals_out=None, tokens_in=tokens, tokens_out=None)
        results = mlir.lower_fun(jaxpr_as_fun(jaxpr))(inner, *values)
    return [mlir.lower_with_sharding_in_types(ctx, x, aval) for x, aval in zip(results, ctx.avals_out, strict=True)]  # type: ignore[no-untyped-call]


def tiles_of(sharding: Any, rank: int) -> np.ndarray:
    """The devices' numbers, with an axis for each of the array's, one for its replicas, and one for shard_map's."""
    hlo, count = sharding._to_xla_hlo_sharding(rank), sharding.num_devices
    if not hlo.is_tiled():
        return np.arange(count).reshape(*[1] * rank, count, 1)
    tiles = np.reshape(hlo.tile_assignment_devices(), hlo.tile_assignment_dimensions())
    kinds = list(hlo.subgroup_types())
    if _MANUAL not in kinds:
        return tiles.reshape(*tiles.shape[:rank], -1, 1)
    tiles = np.moveaxis(tiles, rank + kinds.index(_MANUAL), -1)
    return tiles.reshape(*tiles.shape[:rank], -1, tiles.shape[-1])


def sharding_of(devices: Sequence[Any], tiles: np.ndarray) -> Any:
    """The inverse of `tiles_of`."""
    hlo = xla_client.HloSharding.subgroup_with_device_ordering(np.ascontiguousarray(tiles), [_REPLICATED, _MANUAL])
    return GSPMDSharding(devices, hlo)
