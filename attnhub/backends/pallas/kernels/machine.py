"""The few instructions that Mosaic's interpreter lacks, as array operations. `Hopper` has the real ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from attnhub.backends.pallas.configs import ROWS
from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.mosaic_private import Hopper
from attnhub.backends.pallas.kernels.tiles import Tile


class Interpreted:
    interpret = plgpu.InterpretGPUParams()
    scatter_copies = 2  # Without atomics, each consumer adds to a copy of its own.

    def matmul(self, a: Value | Tile, b: Tile, total: Value | None = None) -> Value:
        """Starts total + a @ b. Only `wait` and another `matmul` may take the result."""
        product = jnp.matmul(*(_read(x).astype(jnp.float32) for x in (a, b)))
        return product if total is None else total + product

    def wait(self, later: int, product: Value) -> Value:
        """The product, once it is done. `later` counts those started since, which run on."""
        return product

    def take_turn(self, consumer: Value) -> None:
        """Waits for `give_turn(consumer)`. Turns only keep the tensor cores busy, and protect no memory."""

    def give_turn(self, consumer: Value) -> None:
        pass

    def take_number(self, counter: Ref, slot: Ref) -> None:
        """Atomically."""
        slot[0] = number = counter[0]
        counter[0] = number + 1

    def store(self, chunk: Ref, x: Value) -> None:
        """Without bank conflicts."""
        chunk[...] = x

    def add_to(self, chunk: Ref, matrix: Ref, window: tuple[Any, Any]) -> None:
        """Starts an atomic matrix[window] += chunk, as far as the window lies within the matrix."""
        rows, columns = (part.start + jnp.arange(part.size) for part in window)
        chunk[...] += matrix[...][rows[:, None], columns]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(chunk, matrix.at[window])

    def clear_rows(self, chunks: Ref, keep: Ref) -> None:
        chunks[...] = jnp.where(keep[...][:, None] != 0, chunks[...], 0)

    def column_parts(self, columns: int) -> tuple[Value, Value]:
        """Two matrices that add up to the column's index: one is known to the compiler, one is a single register."""
        index = jnp.broadcast_to(jnp.arange(columns, dtype=jnp.int32), (ROWS, columns))
        return index & ~6, index & 6

    def gather(self, array: Ref, indices: Sequence[Value]) -> Value:
        return array[...][tuple(indices)]

    def scatter_add(self, copies: Ref, consumer: Value, indices: Sequence[Value], x: Value) -> None:
        """Adds to a float32 array that is the sum of `scatter_copies` copies."""
        copies[consumer] = copies[consumer].at[tuple(indices)].add(x)


Machine: TypeAlias = Hopper | Interpreted


def _read(x: Value | Tile) -> Value:
    if not isinstance(x, Tile):
        return x
    matrix = jnp.concatenate(x.ref[...], axis=1)[:, : x.width]
    return matrix.T if x.transposed else matrix
