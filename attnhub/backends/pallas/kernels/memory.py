"""How tiles come in from global memory, and how results leave."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from attnhub.backends.pallas.configs import CHUNK, OUTBOX, ROWS, chunks
from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.machine import Machine
from attnhub.backends.pallas.kernels.tiles import Tile, buffer, divide, full


class Gaps(NamedTuple):
    """Where storage lies outside every sequence. It may hold NaN, which a weight of 0 does not hide."""

    valid: Ref  # [b, tokens]
    near: Ref  # [b, tiles]: whether a tile that starts within this one can reach a gap


def head(ref: Ref, layout: str, b: Value, h: Value) -> Ref:
    """One head's [tokens, d] matrix."""
    return ref.at[b, h] if layout == "bhsd" else ref.at[b, :, h]


class Ring(NamedTuple):
    """Stages that the producer fills in turn, and every consumer reads. `n` counts tiles from the kernel's start."""

    tiles: Ref
    filled: Ref  # Consumers wait here for a stage's copies.
    freed: Ref  # The producer waits here before it overwrites a stage.
    landed: Ref  # The producer waits here for a tile that it must clean before the consumers see it.

    @classmethod
    def scratch(cls, stages: int, rows: int, width: int, dtype: Any, consumers: int, riders: int = 0) -> Ring:
        """`riders` counts other copies that arrive at `filled` with each tile."""
        count = chunks(width)
        return cls(
            buffer((stages, count), rows, dtype),
            plgpu.Barrier(num_arrivals=count + riders, num_barriers=stages),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
            plgpu.Barrier(num_arrivals=count),
        )

    def stage(self, n: Value) -> Value:
        return divide(n, self.tiles.shape[0])[1]

    def fill(self, machine: Machine, n: Value, matrix: Ref, start: Value, b: Value, gaps: Gaps | None) -> None:
        stage, (_, count, rows, _) = self.stage(n), self.tiles.shape

        def copy(barrier: Ref) -> None:
            for chunk in range(count):
                source = matrix.at[_window(start, rows, chunk * CHUNK, CHUNK)]
                plgpu.copy_gmem_to_smem(source, self.tiles.at[stage, chunk], barrier)

        def clean() -> None:
            assert gaps is not None
            copy(self.landed)
            plgpu.barrier_wait(self.landed)
            machine.clear_rows(self.tiles.at[stage], gaps.valid.at[b, pl.ds(start, rows)])
            plgpu.commit_smem()
            for _ in range(count):
                plgpu.barrier_arrive(self.filled.at[stage])

        near = None if gaps is None else gaps.near[b, divide(start, rows)[0]]
        plgpu.barrier_wait(self.freed.at[stage])
        if near is None:
            copy(self.filled.at[stage])
        else:
            lax.cond(near != 0, clean, functools.partial(copy, self.filled.at[stage]))

    def take(self, n: Value, width: int) -> Tile:
        plgpu.barrier_wait(self.filled.at[self.stage(n)])
        return Tile(self.tiles.at[self.stage(n)], width)

    def free(self, n: Value) -> None:
        plgpu.barrier_arrive(self.freed.at[self.stage(n)])

    def open(self) -> None:
        """Each consumer starts with this, so that the producer's first round is like any other."""
        for stage in range(self.tiles.shape[0]):
            plgpu.barrier_arrive(self.freed.at[stage])

    def close(self) -> None:
        """The producer ends with this: Pallas requires that every phase of a barrier is seen."""
        for stage in range(self.tiles.shape[0]):
            plgpu.barrier_wait(self.freed.at[stage])


def outbox(consumers: int, dtype: Any) -> Any:
    return buffer((consumers, OUTBOX), ROWS, dtype)


def send(machine: Machine, box: Ref, x: Value, matrix: Ref, row: Value, column: Value = 0, add: bool = False) -> None:
    """Starts to write x into the matrix from this row and column on, through a consumer's own outbox."""
    width = box.shape[-1]
    if spare := -x.shape[1] % width:  # They fall past the matrix's edge.
        x = jnp.concatenate([x, full(spare, 0.0)], axis=1)
    for first in range(0, x.shape[1], OUTBOX * width):
        starts = range(first, min(first + OUTBOX * width, x.shape[1]), width)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for slot, start in enumerate(starts):
            machine.store(box.at[slot], x[:, start : start + width].astype(box.dtype))
        plgpu.commit_smem()
        for slot, start in enumerate(starts):
            window = _window(row, ROWS, column + start, width)
            if add:
                machine.add_to(box.at[slot], matrix, window)
            else:
                plgpu.copy_smem_to_gmem(box.at[slot], matrix.at[window])


def _window(row: Value, rows: int, column: Value, columns: int) -> tuple[Any, Any]:
    """Copies may hang over an edge, which Pallas allows only of a slice that starts at a traced value."""
    return pl.ds(row, rows), pl.ds(lax.add(jnp.int32(column), jnp.int32(0)), columns)
