"""Runs one pass on one device. Its operands are flat, and have a leading axis for each vmap around it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from attnhub.dispatch.call import bind_backward, bind_forward
from attnhub.merging import merge
from attnhub.spec.arguments import FP8, FP8_LARGEST
from attnhub.spec.derived import Shape
from attnhub.spec.folding import fold
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import Array


@dataclasses.dataclass(frozen=True, repr=False)
class Pass:
    """Forward takes q, k, v and the spec's arrays, and gives out and perhaps lse.

    Backward takes those, out, lse, dout and perhaps dlse, and gives the gradients of the operands at `learned`.
    """

    problem: Problem
    name: str | None
    tf32: bool  # on a device that has it
    training: tuple[int, ...] | None = None  # if a backward pass follows, the arrays that it differentiates
    tune_first: Callable[[Pass], None] | None = None

    def __repr__(self) -> str:
        return f"{self.problem.layout}[{','.join(sorted(self.problem.features))}]"

    @property
    def learned(self) -> tuple[int, ...]:
        sinks = self.problem.slots.sinks
        return 0, 1, 2, *(3 + slot for slot in (sinks, *self.problem.differentiated) if slot is not None)

    def on(self, device: Device) -> Pass:
        tf32 = self.tf32 and self.problem.dtype == "float32" and device.is_gpu
        return self.of(dataclasses.replace(self.problem, device=device, tf32=tf32))

    def of(self, problem: Problem) -> Pass:
        return dataclasses.replace(self, problem=problem)

    def __call__(self, *operands: Array) -> list[Array]:
        axes = operands[0].shape[: operands[0].ndim - len(self.problem.q.shape)]
        return self._folded(axes, operands) if axes else self._run(operands)

    def _run(self, operands: Sequence[Array]) -> list[Array]:
        p, (q, k, v, *others) = self.problem, operands
        arrays, residuals = others[: len(p.arrays)], others[len(p.arrays) :]
        if p.which == "backward":
            dq, dk, dv, dsinks, darrays = bind_backward(p, self.name)(q, k, v, arrays, *[*residuals, None][:4])
            return [dq, dk, dv, *([] if p.slots.sinks is None else [dsinks]), *darrays]
        if self.tune_first is not None:
            self.tune_first(self)
        forward = bind_forward(p, self.name, training=self.training is not None, differentiated=self.training or ())
        return list(forward(q, k, v, arrays))[: 1 + ("lse" in p.features)]

    def _folded(self, axes: Shape, operands: Sequence[Array]) -> list[Array]:
        p, depth = self.problem, len(axes)
        arrays, residuals = operands[3 : 3 + len(p.arrays)], operands[3 + len(p.arrays) :]
        pools = operands[1].shape[:depth]
        whole = fold(p, axes, [x.shape[:depth] for x in arrays], math.prod(pools))
        sinks = None if p.slots.sinks is None or whole.slots.sinks is not None else arrays[p.slots.sinks]
        if sinks is not None and p.which == "forward":
            out_dtype = "float32" if p.out_dtype == FP8 else p.out_dtype  # It may saturate only with the sinks.
            whole = dataclasses.replace(whole, features=whole.features - {"fp8_out"} | {"lse"}, out_dtype=out_dtype)
        arrays = _fold_arrays(p, whole, axes, pools, arrays)
        inputs = [x.reshape(info.shape) for x, info in zip(operands, (whole.q, whole.k, whole.v), strict=False)]

        def fold_rows(x: Array) -> Array:
            return (jnp.moveaxis(x, -2, 0) if p.layout == "packed" else x).reshape(whole.lse.shape)

        def unfold_rows(x: Array) -> Array:
            if p.layout == "packed":
                return jnp.moveaxis(x.reshape(p.hq, *axes, p.sq), 0, -2)
            return x.reshape(*axes, *p.lse.shape)

        if p.which == "backward":
            flat = [fold_rows(x) if n % 2 else x.reshape(whole.out.shape) for n, x in enumerate(residuals)]
            gradients = self.of(whole)._run([*inputs, *arrays, *flat])
            if sinks is not None:
                gradients.insert(3, _sink_gradients(p, sinks, *residuals))
            return [x.reshape(operands[n].shape) for x, n in zip(gradients, self.learned, strict=True)]
        out, *rest = self.of(whole)._run([*inputs, *arrays])
        results = [out.reshape(*axes, *p.out.shape), *map(unfold_rows, rest)]
        if sinks is not None:
            results = _with_sinks(p, sinks, unfold_rows(_valid_rows(whole, arrays)), *results)
        return results[: 1 + ("lse" in p.features)]


def _fold_arrays(p: Problem, whole: Problem, axes: Shape, pools: Shape, arrays: Sequence[Array]) -> list[Array]:
    """See `fold`. `pools` are k's sizes along `axes`."""
    new: dict[int | None, Array] = {}
    copies, slots = math.prod(axes), p.slots

    def each(slot: int) -> Array:
        return jnp.broadcast_to(arrays[slot], (*axes, *p.arrays[slot].shape)).reshape(copies, *p.arrays[slot].shape)

    for offsets_slot, lengths_slot, new_slot, tokens in (
        (slots.cu_seqlens, slots.lengths, whole.slots.lengths, p.sq),
        (slots.cu_seqlens_k, slots.kv_lengths, whole.slots.kv_lengths, p.sk),
    ):
        if offsets_slot is not None:
            given = each(offsets_slot)
            held = jax.lax.cummax(given.clip(0, tokens).astype(jnp.int32), 1)  # so that no copy reaches into another
            new[offsets_slot] = jnp.append(held + tokens * jnp.arange(copies)[:, None], copies * tokens)
            lengths = jnp.diff(held) if lengths_slot is None else each(lengths_slot).clip(-1, tokens + 1)
            sound = (held == given)[:, :-1] & (held == given)[:, 1:]
            new[new_slot] = jnp.pad(jnp.where(sound, lengths, -1), ((0, 0), (0, 1)))
        elif lengths_slot is not None:
            new[new_slot] = jnp.pad(each(lengths_slot).clip(-1, tokens + 1), ((0, 0), (0, int(p.layout == "packed"))))
    if p.pages is not None and slots.page_table is not None:
        table, count = each(slots.page_table), p.pages.total
        first = jnp.broadcast_to(count * jnp.arange(math.prod(pools)).reshape(pools), axes).reshape(-1, 1, 1)
        table = jnp.where((table >= 0) & (table < count), table + first, -1)
        new[slots.page_table] = jnp.pad(table, ((0, 0), (0, int(p.layout == "packed")), (0, 0)))
    return [
        (new[slot].astype(info.dtype) if slot in new else arrays[slot]).reshape(info.shape)
        for slot, info in enumerate(whole.arrays)
    ]


def _valid_rows(p: Problem, arrays: Sequence[Array]) -> Array:
    """Shaped as lse: false for padding."""
    tokens = jnp.arange(p.sq)
    if p.slots.lengths is None:
        return jnp.ones(p.lse.shape, bool)
    lengths = arrays[p.slots.lengths]
    if p.slots.cu_seqlens is None:
        return jnp.broadcast_to(tokens < lengths[:, None, None], p.lse.shape)
    starts = arrays[p.slots.cu_seqlens]
    owner = jnp.searchsorted(starts, tokens, side="right") - 1
    return jnp.broadcast_to((owner >= 0) & (tokens - starts[owner] < lengths[owner]), p.lse.shape)


def _per_head(p: Problem, sinks: Array) -> Array:
    """Sinks that broadcast to lse."""
    shaped: Any = sinks[..., None] if p.layout == "packed" else sinks[..., None, :, None]
    return shaped.astype(p.lse.dtype)


def _with_sinks(p: Problem, sinks: Array, valid: Array, out: Array, lse: Array) -> list[Array]:
    """A sink is a key whose value is 0."""
    lses = lse, jnp.where(valid, _per_head(p, sinks), -jnp.inf)
    out, lse = merge((out, jnp.zeros_like(out)), lses, layout="bhsd" if p.layout == "bhsd" else "bshd")
    return [out.clip(-FP8_LARGEST, FP8_LARGEST).astype(FP8) if p.out_dtype == FP8 else out, lse]


def _sink_gradients(p: Problem, sinks: Array, out: Array, lse: Array, dout: Array, dlse: Array = 0) -> Array:
    delta = jnp.sum(out.astype(lse.dtype) * dout.astype(lse.dtype), -1)
    delta = (delta if p.layout == "bhsd" else delta.swapaxes(-1, -2)) - dlse
    shaped = _per_head(p, sinks)
    terms = jnp.where(lse == -jnp.inf, 0, -jnp.exp(shaped - lse) * delta)
    return terms.sum([axis for axis, size in enumerate(shaped.shape) if size == 1]).astype(sinks.dtype)
