"""An axis of a shard_map. XLA starts a transfer as soon as its operand is ready, and waits where its result is read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from attnhub.errors import SpecError
from attnhub.frameworks.jax_primitives import varying_alike
from attnhub.integrations.context_parallel.ranks import Arrival, Method, Option, T, Turn, refuse_mask_gradients
from attnhub.spec.record import Array, brief


class Group:
    xp = jnp

    def __init__(self, axis: Any) -> None:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if axis not in manual:
            raise SpecError(f"group must name an axis of an enclosing shard_map, of {list(manual)}, got {brief(axis)}.")
        self._axis, self.size = axis, lax.axis_size(axis)

    def inputs(self, q: Array, k: Array, v: Array) -> Sequence[Array]:
        return q, k, v

    def repeat(self, turns: int, function: Callable[[Turn, T], T], state: T) -> T:
        result: T = function(0, state) if turns == 1 else lax.fori_loop(0, turns, function, state)
        return result

    def own(self, values: Sequence[int], turn: Turn = 0) -> Array:
        return jnp.array(list(values), jnp.int32)[turn * self.size + lax.axis_index(self._axis)]

    def select(self, options: Sequence[Option], turn: Turn, function: Callable[[Option, T], T], state: T) -> T:
        distinct = list(dict.fromkeys(options))
        if len(distinct) == 1:
            return function(distinct[0], state)
        branches = [functools.partial(function, option) for option in distinct]
        result: T = lax.switch(self.own([distinct.index(option) for option in options], turn), branches, state)
        return result

    def narrow(self, x: Array, start: Array, size: int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, x.ndim - 1)

    def pass_on(self, arrays: Sequence[Array], hops: int) -> Arrival:
        moves = [(rank, (rank + hops) % self.size) for rank in range(self.size)]
        received = lax.ppermute(list(arrays), self._axis, moves) if hops else list(arrays)
        return lambda: received

    def exchange(self, x: Array, split: int, join: int) -> Arrival:
        received = lax.all_to_all(x, self._axis, split, join, tiled=True)
        return lambda: received

    def together(self, arrays: T) -> T:
        """Without it XLA could fetch every step's k and v at the start, and hold the whole sequence."""
        result: T = lax.optimization_barrier(arrays)
        return result

    def differentiable(self, method: Method, inputs: Sequence[Array], sinks: bool) -> tuple[Array, Array | None]:
        arrays = len(inputs) - 3

        def forward(*primals: Any) -> Any:
            refuse_mask_gradients([x.perturbed for x in primals], sinks)
            out, lse, saved = method.forward([x.value for x in primals])
            return (out, lse), saved

        def backward(saved: Sequence[Array], cotangents: tuple[Any, Any]) -> Any:
            dout, dlse = cotangents
            if isinstance(dout, SymbolicZero):
                dout = varying_alike([jnp.zeros(dout.shape, dout.dtype), saved[-1]])[0]
            dq, dk, dv, dsinks = method.backward(saved, dout, None if isinstance(dlse, SymbolicZero) else dlse)
            return dq, dk, dv, *([None] * (arrays - 1) + [dsinks])[:arrays]

        function = jax.custom_vjp(lambda *inputs: method.forward(inputs)[:2])
        function.defvjp(forward, backward, symbolic_zeros=True)
        *alike, _ = varying_alike([*inputs, lax.axis_index(self._axis)])
        results: tuple[Array, Array | None] = function(*alike)
        return results
