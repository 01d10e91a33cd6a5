"""The operations in JAX. Each loop is traced once, so a program's size does not depend on its lengths."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from attnhub.backends.portable.ops import Axis, Block, Span, State


class JaxOps:
    fixed_shapes = True
    host = None

    def __init__(self, tf32: bool) -> None:
        self._precision = lax.Precision.HIGH if tf32 else lax.Precision.HIGHEST

    def arange(self, size: int) -> Array:
        return jnp.arange(size, dtype=jnp.int32)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Array:
        return jnp.full(shape, value, dtype)

    def scalar(self, value: int) -> Array:
        return jnp.full((1, 1, 1, 1), value, jnp.bool if isinstance(value, bool) else None)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return jnp.where(condition, if_true, if_false)

    def minimum(self, x: Array, y: Array) -> Array:
        return jnp.minimum(x, y)

    def maximum(self, x: Array, y: Array) -> Array:
        return jnp.maximum(x, y)

    def log(self, x: Array) -> Array:
        return jnp.log(x)

    def amin(self, x: Array, *axes: int) -> Array:
        return x.min(axes, keepdims=True)

    def amax(self, x: Array, *axes: int) -> Array:
        return x.max(axes, keepdims=True)

    def sum(self, x: Array, *axes: int) -> Array:
        return x.sum(axes, keepdims=True)

    def matmul(self, x: Array, y: Array) -> Array:
        return jnp.matmul(x, y, precision=self._precision)

    def exp(self, x: Array) -> Array:
        return jnp.exp(x)

    def tanh(self, x: Array) -> Array:
        return jnp.tanh(x)

    def load(self, x: Array, *indices: Array) -> Array:
        loaded = x[indices] if indices else x.reshape(1, 1, 1, 1)
        return loaded.astype(jnp.int32) if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else loaded

    def count_reached(self, starts: Array, x: Array) -> Array:
        return jnp.searchsorted(lax.cummax(starts), x, side="right")

    def pad(self, x: Array, batch: Axis, tokens: Axis) -> Array:
        return jnp.pad(x, ((0, batch.padded - x.shape[0]), (0, 0), (0, tokens.padded - x.shape[2]), (0, 0)))

    def read(self, x: Array, block: Block) -> Array:
        return lax.dynamic_slice(x, *_window(x, block), allow_negative_indices=False)

    def write(self, x: Array, block: Block, value: Array) -> Array:
        starts, sizes = _window(x, block)
        value = jnp.broadcast_to(value.astype(x.dtype), sizes)
        return lax.dynamic_update_slice(x, value, starts, allow_negative_indices=False)

    def add(self, x: Array, block: Block, value: Array) -> Array:
        return self.write(x, block, self.read(x, block) + value)

    def loop(self, axis: Axis, step: Callable[[Span, State], State], state: State, only: Array | None = None) -> State:
        chosen = None if only is None else jnp.nonzero(only, size=axis.tiles)[0]

        def visit(n: Array, state: State) -> State:
            return step(Span((n if chosen is None else chosen[n]) * axis.tile, axis.tile), state)

        if jax.sharding.get_abstract_mesh().manual_axes:
            state = jax.tree.map(_vary_like, state, jax.eval_shape(visit, 0, state))
        result: State = lax.fori_loop(0, axis.tiles if only is None else jnp.count_nonzero(only), visit, state)
        return result


def _vary_like(x: Array, result: jax.ShapeDtypeStruct) -> Array:
    """Under shard_map, a loop's first state must already vary over the mesh axes that its later ones do."""
    missing = result.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    varying: Array = lax.pcast(x, tuple(missing), to="varying")
    return varying


def _window(x: Array, block: Block) -> tuple[list[Array], list[int]]:
    spans = [
        Span(0, size) if span is None or size == 1 else span
        for size, span in zip(x.shape, (block.batch, None, block.tokens, None), strict=True)
    ]
    return [jnp.asarray(span.start, jnp.int32) for span in spans], [span.size for span in spans]
