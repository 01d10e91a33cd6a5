"""Tiles in shared memory, and arrays in registers."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from attnhub.backends.pallas.configs import CHUNK, LINE, ROWS
from attnhub.backends.pallas.kernels import Ref, Value

MATRIX = plgpu.Layout.WGMMA
BY_ROW, BY_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
SWIZZLED = (plgpu.SwizzleTransform(LINE),)  # type: ignore[abstract]


@dataclasses.dataclass(frozen=True)
class Tile:
    """A 16-bit matrix, stored as [chunks, rows, 64 columns], of which `width` columns are in use.

    One copy moves a chunk. Unlike the 8-row tiles that `plgpu.wgmma` wants, a chunk may start at any row and hang over
    any edge of its array, so no length or head size needs padding in global memory.
    """

    ref: Ref
    width: int
    transposed: bool = False

    @property
    def T(self) -> Tile:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.width, self.ref.shape[1]) if self.transposed else (self.ref.shape[1], self.width)

    def rows(self, start: Value, size: int) -> Tile:
        return Tile(self.ref.at[:, pl.ds(start, size)], self.width)

    def chunk(self, index: Value) -> Tile:
        return Tile(self.ref.at[pl.ds(index, 1)], CHUNK)


def buffer(leading: tuple[int, ...], rows: int, dtype: Any) -> Any:
    return plgpu.MemorySpace.SMEM((*leading, rows, LINE // jnp.dtype(dtype).itemsize), dtype, transforms=SWIZZLED)


def full(columns: int, value: Value, dtype: Any = jnp.float32) -> Value:
    return plgpu.layout_cast(jnp.full((ROWS, columns), value, dtype), MATRIX)


def along_rows(x: Value, columns: int) -> Value:
    """A matrix whose every column is x."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (ROWS, columns), (0,)), MATRIX)


def along_columns(x: Value) -> Value:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (ROWS, *x.shape), (1,)), MATRIX)


def load(ref: Ref, layout: Any) -> Value:
    return plgpu.load(ref, layout=layout, optimized=False)


def entry(ref: Ref, *indices: Value) -> Ref:
    """Leading axes of size 1 broadcast."""
    return ref.at[tuple(0 if size == 1 else index for index, size in zip(indices, ref.shape, strict=False))]


def divide(x: Value, by: int) -> tuple[Value, Value]:
    """divmod of a scalar that is not negative, without the signs that Python's rounding needs."""
    unsigned = lax.convert_element_type(x, jnp.uint32)
    return lax.div(unsigned, jnp.uint32(by)).astype(jnp.int32), lax.rem(unsigned, jnp.uint32(by)).astype(jnp.int32)


def loop(start: Value, stop: Value, step: Any, state: Any) -> Any:
    """Counts in 32 bits, whether or not JAX has 64."""
    return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, state)
