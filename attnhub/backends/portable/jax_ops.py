"""The operations in JAX. Each loop is traced once, so a program's size does not depend on its lengths."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from attnhub.backends.portable.ops import Axis, Span, Spans, State


class JaxOps:
    fixed_shapes = True
    host = None

    def __init__(self, tf32: bool, ordered: bool = False) -> None:
        """`ordered` is for deterministic calls on a device whose own scatter adds in any order."""
        self._ordered = ordered
        self._precision = lax.Precision.HIGH if tf32 else lax.Precision.HIGHEST

    def arange(self, size: int) -> Array:
        return jnp.arange(size, dtype=jnp.int32)

    def full(self, shape: Sequence[int], value: float, dtype: str) -> Array:
        return jnp.full(shape, value, dtype)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return jnp.where(condition, if_true, if_false)

    def minimum(self, x: Array, y: Array) -> Array:
        return jnp.minimum(x, y)

    def maximum(self, x: Array, y: Array) -> Array:
        return jnp.maximum(x, y)

    def permute(self, x: Array, order: Sequence[int]) -> Array:
        return jnp.transpose(x, order)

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

    def apply(self, name: str, x: Array) -> Array:
        result: Array = getattr(jnp, name)(x)
        return result

    def scatter_add(self, x: Array, indices: tuple[Array, ...], values: Array) -> Array:
        if self._ordered:
            indices, values = _merge_repeats(indices, values, len(x))
        return x.at[indices].add(values, mode="drop")

    def cummax(self, x: Array) -> Array:
        return lax.cummax(x)

    def count_reached(self, starts: Array, x: Array) -> Array:
        return jnp.searchsorted(self.cummax(starts), x, side="right")

    def pad(self, x: Array, batch: Axis, tokens: Axis) -> Array:
        return jnp.pad(x, ((0, batch.padded - x.shape[0]), (0, 0), (0, tokens.padded - x.shape[2]), (0, 0)))

    def read(self, x: Array, block: Spans) -> Array:
        starts, sizes, overhangs = _window(x, block)
        tile = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return _shift(tile, overhangs, 1)

    def write(self, x: Array, block: Spans, value: Array) -> Array:
        starts, sizes, _ = _window(x, block)
        value = jnp.broadcast_to(value.astype(x.dtype), sizes)
        return lax.dynamic_update_slice(x, value, starts, allow_negative_indices=False)

    def add(self, x: Array, block: Spans, value: Array) -> Array:
        starts, sizes, overhangs = _window(x, block)
        tile = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return self.write(x, block, tile + _shift(value, overhangs, -1))

    def loop(self, axis: Axis, step: Callable[[Span, State], State], state: State, only: Array | None = None) -> State:
        if only is None and axis.tiles == 1:  # XLA then sees that the slices are whole arrays.
            return step(Span(0, axis.tile), state)
        chosen = None if only is None else jnp.nonzero(only, size=axis.tiles)[0]

        def visit(n: Array, state: State) -> State:
            return step(Span((n if chosen is None else chosen[n]) * axis.tile, axis.tile), state)

        result: State = lax.fori_loop(0, axis.tiles if only is None else jnp.count_nonzero(only), visit, state)
        return result


def _window(x: Array, block: Spans) -> tuple[list[Array], list[int], dict[int, Array]]:
    """Starts and sizes, and how far past each ragged axis the block reaches. XLA moves a slice back by as much."""
    spans = [
        Span(0, size) if span is None or size == 1 else span for size, span in itertools.zip_longest(x.shape, block)
    ]
    overhangs = {
        axis: jnp.maximum(span.start + span.size - size, 0)
        for axis, (size, span) in enumerate(zip(x.shape, spans, strict=True))
        if span.size and size % span.size
    }
    return [jnp.asarray(span.start, jnp.int32) for span in spans], [span.size for span in spans], overhangs


def _shift(x: Array, steps: dict[int, Array], sign: int) -> Array:
    """Entry n becomes entry n + sign * step of x, or 0."""
    for axis, step in steps.items():
        size, zeros = x.shape[axis], jnp.zeros_like(x)
        padded = jnp.concatenate((x, zeros)[::sign], axis)
        x = lax.dynamic_slice_in_dim(padded, step if sign > 0 else size - step, size, axis)
    return x


def _merge_repeats(indices: tuple[Array, ...], values: Array, outside: int) -> tuple[tuple[Array, ...], Array]:
    """Sums the values of equal indices in a fixed order. All but one of each are sent `outside` the first axis."""
    *keys, values = lax.sort([x.ravel() for x in jnp.broadcast_arrays(*indices, values)], num_keys=len(indices))
    changes = jnp.stack([key[1:] != key[:-1] for key in keys]).any(0)

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1] + right[1])

    _, sums = lax.associative_scan(join, (jnp.append(True, changes), values))
    return (jnp.where(jnp.append(changes, True), keys[0], outside), *keys[1:]), sums
