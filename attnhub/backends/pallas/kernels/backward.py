"""The backward kernel. A task is a tile of one key head's keys, which walks over the queries of all its query heads.

Scores are transposed, keys as rows, so weights and their gradients feed dv and dk from registers. Only the scores'
gradients visit shared memory, for dq, whose pieces are added to a float32 array by the copy engine.

The producer loads k and v once a task, and q, dout and the rows' statistics once a step. Each of two consumers owns 64
keys and half of dq's pieces. Where dk and dv do not fit in one consumer's registers, both take the same 64 keys: one
computes dk, and the other dv and dq.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from attnhub.backends.pallas.configs import CHUNK, ROWS, BackwardConfig, chunks, used
from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.blocks import Block, Task
from attnhub.backends.pallas.kernels.machine import Machine
from attnhub.backends.pallas.kernels.memory import Ring, head, outbox, send
from attnhub.backends.pallas.kernels.scores import Entries, Rows, Scoring, Sources
from attnhub.backends.pallas.kernels.tiles import BY_COLUMN, Tile, along_columns, buffer, divide, full, load, loop
from attnhub.backends.pallas.kernels.walk import Tables, Walk
from attnhub.plugin import Expr, Problem, derivative, expr, sites

_Union = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # It moved in jax 0.12.


class Inputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    dout: Ref
    stats: Ref  # [b, hq, 2, queries]: lse as a level, +inf for a row without weights, and delta
    tables: Tables
    sources: Sources


class Totals(NamedTuple):
    dq: Ref | None  # in float32, less its scale
    darrays: dict[int, Ref]  # by slot


class Results(NamedTuple):
    dq: Ref | None  # in place of the total, where one tile holds every key
    dk: Ref  # with a batch for each split
    dv: Ref


class Shared(NamedTuple):
    k: Ring
    v: Ring
    q: Ring
    dout: Ring
    stats: Ref  # They travel with q.
    ds: Ref  # Of two, so that a consumer can write a step's while the other still reads the last step's.
    ds_written: Ref
    outboxes: Ref  # for dq, and for dk and dv


class Role(NamedTuple):
    me: Value
    row: Value  # the first of its keys in the tile
    dk: bool
    dv: bool
    pieces: Sequence[tuple[Value, Value]]  # of dq: which 64 queries, and which 64 columns


class Sums(NamedTuple):
    dk: Value | None
    dv: Value | None


def score_gradients(problem: Problem) -> list[Expr]:
    """The score's slope, then each site's weight and indices."""
    if problem.score is None:
        return []
    found = sites(problem.score, problem.differentiated)
    return [derivative(problem.score), *(part for site in found for part in (site.weight, *site.indices))]


class Backward:
    name, consumers = "attnhub_backward", 2

    def __init__(self, scoring: Scoring, config: BackwardConfig, splits: int) -> None:
        self.scoring, self.problem, self.config, self._splits = scoring, scoring.problem, config, splits

    def scratch(self, results: Results) -> Shared:
        p, c = self.problem, self.config
        return Shared(
            Ring.scratch(c.kv_stages, c.tile_k, p.d, p.dtype, 2),
            Ring.scratch(c.kv_stages, c.tile_k, p.d_v, p.dtype, 2),
            Ring.scratch(2, c.tile_q, p.d, p.dtype, 2, riders=1),
            Ring.scratch(c.dout_stages, c.tile_q, p.d_v, p.dtype, 2),
            plgpu.MemorySpace.SMEM((2, 2, c.tile_q), jnp.float32),
            buffer((2, chunks(c.tile_q)), c.tile_k, p.dtype),
            plgpu.Barrier(num_arrivals=2),
            _Union(outbox(2, jnp.float32), outbox(2, p.dtype)),
        )

    def body(self, block: Block, x: Inputs, totals: Totals, results: Results, shared: Shared) -> None:
        def play(role: Role) -> None:
            block.each(_Consumer(self, block.machine, role, x, totals, results, shared).differentiate)

        def consume(me: Value) -> None:
            if self.config.tile_k == ROWS:
                pieces = [(0, n) for n in range(chunks(self.problem.d))]
                roles = Role(0, 0, dk=False, dv=True, pieces=pieces), Role(1, 0, dk=True, dv=False, pieces=())
                lax.cond(me == 0, *(functools.partial(play, role) for role in roles))
            else:
                play(Role(me, me * ROWS, dk=True, dv=True, pieces=[(0, me) if self.config.tile_q == ROWS else (me, 0)]))

        block.specialise(shared[:4], functools.partial(self._load, block.machine, x, shared), consume)

    def tile_and_split(self, task: Task) -> tuple[Value, Value]:
        return divide(task.tile, self._splits)

    def walk(self, tables: Tables, task: Task, step: Callable[..., Value], state: Value) -> Value:
        """Folds `step(h, place, partial, state)` over the query heads, and over this split's share of the walk."""
        (tile, split), group = self.tile_and_split(task), self.problem.group
        walk = Walk(tables, task.b, tile, self.config.tile_q)
        share = divide(walk.steps + (self._splits - 1), self._splits)[0]
        start, stop = split * share, jnp.minimum(split * share + share, walk.steps)

        def over_queries(h: Value, state: Value) -> Value:
            return loop(start, stop, lambda n, state: step(h, *walk.at(n), state), state)

        first = task.h * group
        return over_queries(first, state) if group == 1 else loop(first, first + group, over_queries, state)

    def _load(self, machine: Machine, x: Inputs, shared: Shared, task: Task, walked: Value) -> Value:
        p, c, b = self.problem, self.config, task.b
        first = self.tile_and_split(task)[0] * c.tile_k
        for ring, ref in ((shared.k, x.k), (shared.v, x.v)):
            ring.fill(machine, task.n, head(ref, p.layout, b, task.h), first, b, x.tables.own_gaps)

        def step(h: Value, place: Value, _: Value, walked: Value) -> Value:
            shared.q.fill(machine, walked, head(x.q, p.layout, b, h), place, b, x.tables.other_gaps)
            stats, stage = x.stats.at[b, h, :, pl.ds(place, c.tile_q)], shared.q.stage(walked)
            plgpu.copy_gmem_to_smem(stats, shared.stats.at[stage], shared.q.filled.at[stage])
            shared.dout.fill(machine, walked, head(x.dout, p.layout, b, h), place, b, x.tables.other_gaps)
            return walked + 1

        return self.walk(x.tables, task, step, walked)


class _Consumer(NamedTuple):
    kernel: Backward
    machine: Machine
    role: Role
    x: Inputs
    totals: Totals
    results: Results
    shared: Shared

    def differentiate(self, task: Task, walked: Value) -> Value:
        kernel, machine, role, x, _, results, shared = self
        p, (tile, split) = kernel.problem, kernel.tile_and_split(task)
        first = tile * kernel.config.tile_k + role.row
        rows = Rows(machine, kernel.scoring, x.tables, x.sources, task.b, first)
        k, v = shared.k.take(task.n, used(p.d)), shared.v.take(task.n, used(p.d_v))
        zeros = Sums(full(k.width, 0.0) if role.dk else None, full(v.width, 0.0) if role.dv else None)
        walked, sums = kernel.walk(x.tables, task, functools.partial(self._step, rows, k, v), (walked, zeros))
        shared.k.free(task.n)
        shared.v.free(task.n)
        for total, factor, ref in zip(sums, (p.scale, kernel.scoring.boost), results[1:], strict=True):
            if total is not None:
                target = head(ref, p.layout, split * len(x.k) + task.b, task.h)
                send(machine, shared.outboxes[1].at[role.me], total * factor, target, first)
        return walked

    def _step(
        self, rows: Rows, k: Tile, v: Tile, h: Value, place: Value, partial: Value, carry: tuple[Value, Sums]
    ) -> tuple[Value, Sums]:
        machine, role, shared, c, (walked, (dk, dv)) = self.machine, self.role, self.shared, self.kernel.config, carry
        q, ds_tile = shared.q.take(walked, k.width), Tile(shared.ds.at[walked & 1], c.tile_q)
        for column in range(0, c.tile_q, ROWS):
            q_part = q.rows(column, ROWS)
            products = machine.matmul(k.rows(role.row, ROWS), q_part.T)
            if column == 0:
                dout = shared.dout.take(walked, v.width)
            dout_part = dout.rows(column, ROWS)
            dp = machine.matmul(v.rows(role.row, ROWS), dout_part.T) if role.dk else None
            stats = shared.stats.at[shared.q.stage(walked), :, pl.ds(column, ROWS)]
            weights, ds = self._pull(Entries(rows, h, place + column, ROWS), partial, stats, products, dp)
            if role.dk:
                machine.store(ds_tile.ref.at[column // CHUNK, pl.ds(role.row, ROWS)], ds)
            dv = machine.matmul(weights, dout_part, dv) if role.dv else None
            if column + ROWS < c.tile_q:
                dk = machine.matmul(ds, q_part, dk)
        if role.dk:
            plgpu.commit_smem()
        plgpu.barrier_arrive(shared.ds_written)
        if not role.dv:
            shared.dout.free(walked)
            dk = machine.matmul(ds, q_part, dk)
        plgpu.barrier_wait(shared.ds_written)
        for number, (queries, columns) in enumerate(role.pieces):
            dq = machine.matmul(ds_tile.chunk(queries).T, k.chunk(columns))
            dk = machine.matmul(ds, q_part, dk) if role.dk else None  # It runs on while dq leaves.
            dq = machine.wait(int(role.dk), dq)
            if number == 0:
                dv = machine.wait(int(role.dk), dv)
                shared.dout.free(walked)
            self._send_dq(dq, rows.b, h, place + queries * ROWS, columns * CHUNK)
        dk = machine.wait(0, dk) if role.dk else None
        shared.q.free(walked)
        return walked + 1, Sums(dk, dv)

    def _send_dq(self, dq: Value, b: Value, h: Value, row: Value, column: Value) -> None:
        p, (wide_box, box) = self.kernel.problem, (boxes.at[self.role.me] for boxes in self.shared.outboxes)
        if self.results.dq is None:
            send(self.machine, wide_box, dq, head(self.totals.dq, p.layout, b, h), row, column, add=True)
        else:
            send(self.machine, box, dq * p.scale, head(self.results.dq, p.layout, b, h), row, column)

    def _pull(self, entries: Entries, partial: Value, stats: Ref, products: Value, dp: Value) -> tuple[Value, Value]:
        """The weights, and if there is a dp the gradients of the products less their scale, both in 16 bits."""
        p, scoring, machine, role = self.kernel.problem, self.kernel.scoring, self.machine, self.role
        level, wanted = along_columns(load(stats.at[0], BY_COLUMN)), score_gradients(p) if role.dk else []
        logits, tanh, found = entries.logits(machine.wait(int(role.dk), products), partial, wanted)
        values = dict(zip(wanted, found, strict=True))
        if p.score is not None:  # It may be anything at all at a padding row.
            logits = jnp.where(level == math.inf, -math.inf, logits)
        weights, undropped = scoring.weights(logits, level), entries.undropped()
        kept = (weights if undropped is None else jnp.where(undropped, weights, 0.0)).astype(p.dtype)
        if dp is None:
            return kept, None

        def through(ds: Value, slope: Expr) -> Value:
            return ds if slope is expr.ONE else jnp.where(logits == -math.inf, 0.0, ds * values[slope])

        pull = weights if p.score is None else through(weights, wanted[0])
        pull = pull if tanh is None else pull * (1 - tanh * tanh)
        delta, dp = along_columns(load(stats.at[1], BY_COLUMN)), machine.wait(0, dp)
        dp = (dp if undropped is None else jnp.where(undropped, dp * scoring.boost, 0.0)) - delta
        for site in () if p.score is None else sites(p.score, p.differentiated):
            indices, share = [values[index] for index in site.indices], through(weights * dp, site.weight)
            machine.scatter_add(self.totals.darrays[site.slot], role.me, indices, share)
        return kept, (pull * dp).astype(p.dtype)
