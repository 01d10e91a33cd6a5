"""Many copies of a call as one call, for vmap. Each copy's masks, scores and dropout still count b from 0."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from attnhub.spec import expr
from attnhub.spec.arguments import FP8
from attnhub.spec.derived import Derivation, Shape
from attnhub.spec.expr import Expr
from attnhub.spec.problem import ArrayInfo, Problem


class Copies(NamedTuple):
    axes: Shape
    leading: tuple[Shape, ...]  # each of the spec's arrays' sizes along `axes`, with 1 where copies share it
    pools: int  # under Paged, the number of k's and of v's


def fold(p: Problem, given: Copies) -> Problem:
    """The call whose batch holds all the copies, or under Packed whose tokens do.

    An array becomes the new problem's by a reshape, except for these:

    - Dense lengths and page tables are spelled out for every copy. Under Paged, the pools become one.
    - Under Packed each copy gains a last, empty sequence, which owns the tokens up to the next copy's first. The
      offsets are new, and each distinct side gets an array of lengths, after all other arrays.
    - Sinks that differ between copies are left out, since kernels take one set. The caller applies them,
      so the forward pass gives lse, and an out that has not yet saturated.
    """
    axes, leading, pools = given
    copies, packed = math.prod(axes), p.layout == "packed"
    each = p.b + packed
    shapes = [_shape(p, slot, sizes) for slot, sizes in enumerate(leading)]
    arrays = [ArrayInfo.contiguous(shape, info.dtype) for shape, info in zip(shapes, p.arrays, strict=True)]
    slots = p.slots
    if slots.sinks is not None and math.prod(leading[slots.sinks]) > 1:
        slots = slots._replace(sinks=None)
    if packed:
        for slot in {slots.cu_seqlens, slots.cu_seqlens_k}:
            if slot is not None:
                arrays[slot] = ArrayInfo.contiguous((copies * each + 1,), "int32")
        shared = (slots.cu_seqlens, slots.lengths) == (slots.cu_seqlens_k, slots.kv_lengths)
        arrays += [ArrayInfo.contiguous((copies * each,), "int32")] * (1 if shared else 2)
        slots = slots._replace(lengths=len(p.arrays), kv_lengths=len(arrays) - 1)
    else:
        for slot in {slots.lengths, slots.kv_lengths}:
            if slot is not None:
                arrays[slot] = ArrayInfo.contiguous((copies * each,), arrays[slot].dtype)
    if slots.page_table is not None:
        arrays[slots.page_table] = ArrayInfo.contiguous((copies * each, p.arrays[slots.page_table].shape[1]), "int32")

    counts = (copies, pools, pools) if p.pages else (copies,) * 3
    qkv = [(count * x.shape[0], *x.shape[1:]) for count, x in zip(counts, (p.q, p.k, p.v), strict=True)]
    new = Derivation(p, qkv, (copies * each,) if packed else (*axes, *p.batch), arrays)
    copy = new.quotient(expr.b, each)
    places = [new.quotient(copy, math.prod(axes[n + 1 :])) for n in range(len(axes))]
    places[1:] = [place % new.data.divisor(size) for place, size in zip(places[1:], axes[1:], strict=True)]
    own = {expr.b: expr.b % new.data.divisor(each) if each > 1 else expr.ZERO}
    if packed:
        own[expr.q_start] = expr.q_start - copy * new.data.number(p.sq)
    if packed and not p.pages:
        own[expr.kv_start] = expr.kv_start - copy * new.data.number(p.sk)

    def change(part: Expr, args: list[Expr]) -> Expr | None:
        if part.op != "load":
            return own.get(part)
        added = len(shapes[part.value]) - len(args)
        first = [new.index(at, part.value, n) for n, at in enumerate([*places, *[expr.ZERO] * added][:added])]
        return expr.node("load", part.kind, part.value, *first, *args)

    whole = new.problem(change, slots)
    if slots.sinks == p.slots.sinks:
        return whole
    if p.which == "backward":
        return dataclasses.replace(whole, own_residuals=False)  # They include the sinks.
    out_dtype = "float32" if p.out_dtype == FP8 else p.out_dtype
    return dataclasses.replace(whole, features=whole.features - {"fp8_out"} | {"lse"}, out_dtype=out_dtype)


def _shape(p: Problem, slot: int, leading: Shape) -> Shape:
    shape = p.arrays[slot].shape
    if slot == p.slots.bias and (math.prod(leading) > 1 or len(shape) > 2):  # It must keep q's rank.
        return (*leading, *[1] * (len(p.batch) + 3 - len(shape)), *shape)
    return (*leading, *shape) if math.prod(leading) > 1 else shape
