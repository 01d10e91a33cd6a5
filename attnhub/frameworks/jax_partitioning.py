"""Tells XLA's partitioner that a pass runs in place on shards of its vmapped, batch and head axes."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import subjaxprs

from attnhub.frameworks import jax_private
from attnhub.frameworks.jax_passes import Pass
from attnhub.spec.record import Array
from attnhub.spec.sharding import Axes, Factors

_ALL = "attnhub_devices"


def partitioned(step: Pass, devices: Sequence[Any], *operands: Array) -> Sequence[Array]:
    """`step(*operands)`, left for XLA to split among `devices`."""
    untuned = dataclasses.replace(step, tune_first=None)  # The whole may not fit one device.
    whole = jax.jit(lambda _, *operands: untuned(*operands))
    jaxpr = whole.trace(np.zeros(8, np.int32), *operands).jaxpr
    # XLA would lose an interpreter's callbacks to the host.
    if step.problem.empty or _calls_back(jaxpr):
        return untuned(*operands)
    split = _Split(step, devices, [x.shape for x in operands])
    function: Any = custom_partitioning(lambda *inputs: whole(*inputs))  # type: ignore[no-untyped-call]
    rule, options = split.rule()
    function.def_partition(split.partition, decode_shardings=False, sharding_rule=rule, **options)
    # JAX's cache on disk sees only this call's operands, so one of them has to say what it computes.
    digest = hashlib.sha256(f"{metadata.version('attnhub')} {jaxpr}".encode()).digest()
    results: Sequence[Array] = function(np.frombuffer(digest, np.int32), *operands)
    return results


def _calls_back(jaxpr: Any) -> bool:
    own = any(equation.primitive.name.endswith("callback") for equation in jaxpr.eqns)
    return own or any("IO" in str(effect) for effect in jaxpr.effects) or any(map(_calls_back, subjaxprs(jaxpr)))


class _Split:
    def __init__(self, step: Pass, devices: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> None:
        p = step.problem
        self._step, self._devices, self._x64 = step, devices, jax.config.jax_enable_x64
        self._factors = of = Factors(p)
        self._mapped = {f"vmap{n}": size for n, size in enumerate(shapes[0][: -len(p.q.shape)])}
        self._sizes = self._mapped | of.sizes
        own = (of.q, of.k, of.k, *of.arrays, of.q, of.lse, of.q, of.lse)
        operands: list[Axes] = [
            (*((name,) * (size > 1) for name, size in zip(self._mapped, shape, strict=False)), *axes)
            for shape, axes in zip(shapes, own, strict=False)
        ]
        self._operands: list[Axes] = [((),), *operands]  # after the digest
        self._results = [operands[n] for n in step.learned]
        if p.which == "forward":
            self._results = [operands[0], (*operands[0][: len(self._mapped)], *of.lse)][: 1 + ("lse" in p.features)]

    def rule(self) -> tuple[str, dict[str, Any]]:
        """In Shardy's notation, which has no factors of size 1 and wants the sizes of those that never stand alone."""
        unsplit: list[str] = []
        alone: set[str] = set()
        used: set[str] = set()

        def text(axis: tuple[str, ...]) -> str:
            names = [name for name in axis if self._sizes[name] > 1]
            used.update(names)
            if not names:
                names.append(f"whole{len(unsplit)}")
                unsplit.extend(names)
            alone.update(names if len(names) == 1 else ())
            return names[0] if len(names) == 1 else f"({' '.join(names)})"

        sides = (", ".join(" ".join(map(text, axes)) for axes in side) for side in (self._operands, self._results))
        rule = " -> ".join(sides)
        return rule, {"need_replication_factors": tuple(unsplit)} | {name: self._sizes[name] for name in used - alone}

    def partition(self, _: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """q and the first result have the same axes. The one that is split further decides."""
        grid, parts = max(map(self._grid, (operands[1], results[0])), key=lambda found: math.prod(found[1].values()))
        names = list(parts)

        def sharding(axes: Axes) -> Any:
            order = [names.index(name) for axis in axes for name in axis]
            counts = [math.prod(parts[name] for name in axis) for axis in axes]
            tiles = np.moveaxis(grid, order, range(len(order))).reshape(*counts, -1, grid.shape[-1])
            return jax_private.sharding_of(self._devices, tiles)

        mesh = jax.sharding.Mesh(np.array(self._devices), (_ALL,))
        return mesh, self._local(grid, parts), [*map(sharding, self._results)], (*map(sharding, self._operands),)

    def _grid(self, like_q: Any) -> tuple[np.ndarray, dict[str, int]]:
        """The devices with an axis for each factor, one for replicas and one for shard_map's; each factor's parts."""
        axes = self._operands[1]
        tiles = jax_private.tiles_of(like_q.sharding, len(axes))
        asked = {axis[0]: count for axis, count in zip(axes, tiles.shape, strict=False) if axis}
        parts = {name: math.gcd(asked.get(name, 1), size) for name, size in self._mapped.items()}
        parts |= self._factors.split(asked.get("batch", 1), asked["key_heads"])
        absent = [name for name in parts if not any(name in axis for axis in axes)]
        labels = [*(name for axis in axes for name in (*axis, "")), *absent]  # "" is what an axis's factors leave over
        shape = [
            n
            for axis, count in zip(axes, tiles.shape, strict=False)
            for n in (*(parts[name] for name in axis), count // math.prod(parts[name] for name in axis))
        ]
        grid = tiles.reshape(*shape, *[1] * len(absent), *tiles.shape[-2:])
        grid = np.moveaxis(grid, [labels.index(name) for name in parts], range(len(parts)))
        return grid.reshape(*parts.values(), -1, tiles.shape[-1]), parts

    def _local(self, grid: np.ndarray, parts: Mapping[str, int]) -> Callable[..., list[Array]]:
        p, names = self._step.problem, list(parts)
        own = self._factors.shard(parts)
        at = dict(zip(names, np.unravel_index(np.argsort(grid, None), grid.shape), strict=False))
        firsts = np.stack([at["batch"] * own.b, (at["key_heads"] * parts["group"] + at["group"]) * own.hq], 1)

        def summed(x: Array, axes: Axes) -> Array:
            """An operand that several parts read whole gets the sum of their gradients."""
            over = [n for n, name in enumerate(names) if parts[name] > 1 and not any(name in axis for axis in axes)]
            groups = np.moveaxis(grid, over, range(len(over))).reshape(math.prod(grid.shape[n] for n in over), -1).T
            return jax.lax.psum(x, _ALL, axis_index_groups=groups.tolist()) if over else x  # type: ignore[no-untyped-call]

        def local(_: Array, *operands: Array) -> list[Array]:
            with jax_private.without_mesh(), jax.enable_x64(self._x64):
                first = jnp.asarray(firsts, jnp.int32)[jax.lax.axis_index(_ALL)].reshape(*[1] * len(self._mapped), 2)
                inputs = 3 + len(p.arrays)
                results = self._step.of(own)(*operands[:inputs], first, *operands[inputs:])
                return list(map(summed, results, self._results))

        return local
