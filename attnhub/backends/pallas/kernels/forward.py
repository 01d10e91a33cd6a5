"""The forward kernel. A task is a tile of one head's queries, which walks over tiles of keys.

The producer loads q, k and v. Each consumer owns 64 queries. In a step it starts this tile's scores and the last tile's
weighted sum, passes the turn to the next consumer, and takes the softmax while the tensor cores work on.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from attnhub.backends.pallas.configs import ROWS, ForwardConfig, used
from attnhub.backends.pallas.kernels import Ref, Value
from attnhub.backends.pallas.kernels.blocks import Block, Task
from attnhub.backends.pallas.kernels.machine import Machine
from attnhub.backends.pallas.kernels.memory import Ring, head, outbox, send
from attnhub.backends.pallas.kernels.scores import LOG2_E, Entries, Rows, Scoring, Sources
from attnhub.backends.pallas.kernels.tiles import BY_ROW, along_rows, divide, full, loop
from attnhub.backends.pallas.kernels.walk import FAULTY, Tables, Walk


class Inputs(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    sinks: Ref | None
    tables: Tables
    sources: Sources


class Results(NamedTuple):
    out: Ref
    lse: Ref | None


class Shared(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    outboxes: Ref


class Softmax(NamedTuple):
    row_max: Value  # a level
    sums: Value  # [64, 8], whose columns add up to the row's sum: the threads of a row meet only at the end


class Forward:
    name = "attnhub_forward"

    def __init__(self, scoring: Scoring, config: ForwardConfig) -> None:
        self._scoring, self._problem, self._config, self.consumers = scoring, scoring.problem, config, config.consumers

    def scratch(self, results: Results) -> Shared:
        p, c = self._problem, self._config
        return Shared(
            Ring.scratch(c.q_stages, c.tile_q, p.d, p.dtype, c.consumers),
            Ring.scratch(2, c.tile_k, p.d, p.dtype, c.consumers),
            Ring.scratch(2, c.tile_k, p.d_v, p.dtype, c.consumers),
            outbox(c.consumers, results.out.dtype),
        )

    def body(self, block: Block, x: Inputs, totals: tuple[()], results: Results, shared: Shared) -> None:
        consumers, machine = self.consumers, block.machine

        def consume(me: Value) -> None:
            if consumers > 1:
                pl.when(me == consumers - 1)(lambda: machine.give_turn(jnp.int32(0)))
            block.each(functools.partial(self._attend, machine, x, results, shared, me))
            if consumers > 1:
                pl.when(me == 0)(lambda: machine.take_turn(me))

        block.specialise(shared[:3], functools.partial(self._load, machine, x, shared), consume)

    def _load(self, machine: Machine, x: Inputs, shared: Shared, task: Task, walked: Value) -> Value:
        p, c, b = self._problem, self._config, task.b
        k, v = (head(ref, p.layout, b, divide(task.h, p.group)[0]) for ref in (x.k, x.v))
        walk = Walk(x.tables, b, task.tile, c.tile_k)
        shared.q.fill(machine, task.n, head(x.q, p.layout, b, task.h), task.tile * c.tile_q, b, None)

        def step(n: Value, _: None) -> None:
            place = walk.at(n)[0]
            shared.k.fill(machine, walked + n, k, place, b, None)
            shared.v.fill(machine, walked + n, v, place, b, x.tables.other_gaps)

        loop(0, walk.steps, step, None)
        return walked + walk.steps

    def _attend(
        self, machine: Machine, x: Inputs, results: Results, shared: Shared, me: Value, task: Task, walked: Value
    ) -> Value:
        p, c, (out, lse) = self._problem, self._config, results
        d, d_v, first = used(p.d), used(p.d_v), task.tile * c.tile_q + me * ROWS
        walk = Walk(x.tables, task.b, task.tile, c.tile_k)
        rows = Rows(machine, self._scoring, x.tables, x.sources, task.b, first)
        following = jnp.where(me == c.consumers - 1, 0, me + 1)
        q = shared.q.take(task.n, d).rows(me * ROWS, ROWS)

        def absorb(n: Value, later: int, products: Value, state: Softmax | None) -> tuple[Softmax, Value, Value]:
            place, partial = walk.at(n)
            products = machine.wait(later, products)
            shared.k.free(walked + n)
            entries = Entries(rows, task.h, place, c.tile_k)
            state, weights, rescale = self._absorb(state, entries.logits(products, partial)[0])
            undropped = entries.undropped()
            return state, weights if undropped is None else jnp.where(undropped, weights, 0.0), rescale

        def step(n: Value, carry: tuple[Softmax, Value, Value]) -> tuple[Softmax, Value, Value]:
            state, weights, total = carry
            k = shared.k.take(walked + n, d)
            if c.consumers > 1:
                machine.take_turn(me)
            products = machine.matmul(q, k.T)
            total = machine.matmul(weights, shared.v.take(walked + n - 1, d_v), total)
            if c.consumers > 1:
                machine.give_turn(following)
            state, weights, rescale = absorb(n, 1, products, state)
            total = machine.wait(0, total)
            shared.v.free(walked + n - 1)
            return state, weights.astype(p.dtype), total * along_rows(rescale, d_v)

        state, weights, _ = absorb(0, 0, machine.matmul(q, shared.k.take(walked, d).T), None)
        state, weights, total = loop(1, walk.steps, step, (state, weights.astype(p.dtype), full(d_v, 0.0)))
        shared.q.free(task.n)
        last = walked + walk.steps - 1
        total = machine.matmul(weights, shared.v.take(last, d_v), total)
        factor, row_lse = self._finish(state, rows.stops, None if x.sinks is None else x.sinks[task.h])
        total = machine.wait(0, total)
        shared.v.free(last)
        # A padding row's q may be NaN, and a full tile does not hide it.
        factors = along_rows(factor, d_v)
        total = total * factors if x.tables.own_gaps is None else jnp.where(factors == 0, 0.0, total * factors)
        send(machine, shared.outboxes.at[me], total, head(out, p.layout, task.b, task.h), first)
        if lse is not None:
            lse[task.b, task.h, rows.span] = row_lse
        return last + 1

    def _absorb(self, state: Softmax | None, logits: Value) -> tuple[Softmax, Value, Value]:
        """The new state, the weights, and the factor that brings earlier weights to their scale."""
        scoring, columns = self._scoring, logits.shape[1]
        row_max = logits.max(1) * scoring.factor
        row_max = row_max if state is None else jnp.maximum(state.row_max, row_max)
        shift = _finite(row_max)
        weights = scoring.weights(logits, along_rows(shift, columns))
        sums = functools.reduce(operator.add, (weights[:, n : n + 8] for n in range(0, columns, 8)))
        if state is None:
            return Softmax(row_max, sums), weights, None
        rescale = scoring.power(state.row_max - shift)
        return Softmax(row_max, state.sums * along_rows(rescale, 8) + sums), weights, rescale

    def _finish(self, state: Softmax, stops: Value, sink: Value | None) -> tuple[Value, Value]:
        """The factor that normalises the weighted sum, and lse."""
        scoring = self._scoring
        to_level = 1.0 if scoring.natural else LOG2_E
        level, row_sum, share = state.row_max, state.sums.sum(1), scoring.boost
        if sink is not None:
            sunk = plgpu.layout_cast(jnp.full(ROWS, sink * to_level), BY_ROW)
            level = jnp.maximum(level, sunk)
            rescale = scoring.power(state.row_max - _finite(level))
            row_sum, share = row_sum * rescale + scoring.power(sunk - _finite(level)), share * rescale
        factor = jnp.where((row_sum == 0) | (stops < 0), 0.0, share / row_sum)
        lse = jnp.where(stops < 0, -math.inf, level * (1 / to_level) + jnp.log(row_sum))
        return jnp.where(stops == FAULTY, math.nan, factor), jnp.where(stops == FAULTY, math.nan, lse)


def _finite(level: Value) -> Value:
    """No key seen yet: -inf minus -inf is NaN."""
    return jnp.where(level == -math.inf, 0.0, level)
