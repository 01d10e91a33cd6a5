"""One device's share of a call whose batch and heads are split. Masks, scores and dropout see the whole's b and h."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from attnhub.spec import expr
from attnhub.spec.derived import Derivation, Shape
from attnhub.spec.expr import Expr
from attnhub.spec.problem import ArrayInfo, Problem

# An axis is the product of these factors, the major first. One that cannot be split has none.
Axes = tuple[tuple[str, ...], ...]
_B, _H = ("batch", "inner_batch"), ("key_heads", "group")
_INDICES: dict[str, Any] = {op: expr.PYTHON[op] for op in ("const", "floordiv", "mod")}
_INDICES |= {"minimum": np.minimum, "maximum": np.maximum, "narrow": np.asarray}


class Factors:
    """How a call's arrays follow its batch and heads. An array that is read any other way is needed whole."""

    def __init__(self, p: Problem) -> None:
        self._p = p
        outer = 1 if p.layout == "packed" or not p.batch else p.batch[0]
        self.sizes = {"batch": outer, "inner_batch": p.b // outer, "key_heads": p.hk, "group": p.group}
        order = "shd" if p.layout == "packed" else p.layout
        self.q: Axes = tuple({"b": _B, "h": _H}.get(axis, ()) for axis in order)
        k_order = order if p.pages is None else p.pages.order.replace("b", "n")  # Any sequence may own any page.
        self.k: Axes = tuple({"b": _B, "h": _H[:1]}.get(axis, ()) for axis in k_order)
        self.lse: Axes = (_H, ()) if p.layout == "packed" else (_B, _H, ())

        graphs = [*p.sequences, p.mask, p.score, p.dropout and p.dropout.keep, *(p.scales or ())]
        reads: dict[tuple[int, int], set[Expr]] = defaultdict(set)
        for part in expr.walk(graph for graph in graphs if graph is not None):
            for axis, index in enumerate(part.args if part.op == "load" else ()):
                reads[part.value, axis].add(index)
        if p.slots.page_table is not None:
            reads[p.slots.page_table, 0].add(expr.b)
        self.arrays: list[Axes] = []
        for slot, info in enumerate(p.arrays):
            axes: list[tuple[str, ...]] = []
            for axis, size in enumerate(info.shape):
                found = _H if slot == p.slots.sinks else self._followed(reads[slot, axis], size)
                axes.append(() if any(earlier[:1] == found[:1] for earlier in axes) else found)
            self.arrays.append(tuple(axes))

    def _followed(self, indices: set[Expr], size: int) -> tuple[str, ...]:
        """The factors whose product an axis is, if every index of it counts through just those."""
        p = self._p
        if not indices or any(part.op not in (*_INDICES, "number", "var") for part in expr.walk(indices)):
            return ()
        for variable, factors in [("h", _H)] if p.layout == "packed" else [("h", _H), ("b", _B)]:
            major, minor = (self.sizes[factor] for factor in factors)
            if size in (major * minor, major) and all(index.reads == {variable} for index in indices):
                every = np.arange(major * minor, dtype=np.int32)
                table: dict[str, Any] = _INDICES | {"number": p.numbers.__getitem__}
                values = expr.evaluate(indices, table, {variable: every})
                if all(np.array_equal(value, every // (major * minor // size)) for value in values):
                    return factors if size == major * minor else factors[:1]
        return ()

    def split(self, batch: int, heads: int) -> dict[str, int]:
        """As much of a split into so many parts as can run in place."""
        key_heads = math.gcd(heads, self._p.hk)
        group = math.gcd(heads // key_heads, self._p.group) if key_heads == self._p.hk else 1
        outer = math.gcd(batch, self.sizes["batch"])
        return {"batch": outer, "inner_batch": 1, "key_heads": key_heads, "group": group}

    def shard(self, parts: Mapping[str, int]) -> Problem:
        """The problem of one part. It has a last array of two integers: its first b and its first h in the whole."""
        p = self._p

        def cut(shape: Shape, axes: Axes) -> Shape:
            return tuple(n // math.prod(parts[factor] for factor in axis) for n, axis in zip(shape, axes, strict=True))

        arrays = [ArrayInfo.contiguous(cut(x.shape, a), x.dtype) for x, a in zip(p.arrays, self.arrays, strict=True)]
        firsts = len(arrays)
        new = Derivation(
            p,
            [cut(p.q.shape, self.q), cut(p.k.shape, self.k), cut(p.v.shape, self.k)],
            (*(outer // parts["batch"] for outer in p.batch[:1]), *p.batch[1:]),
            [*arrays, ArrayInfo.contiguous((2,), "int32")],
        )
        sizes = new.data.sizes
        whole = {
            variable: variable + expr.node("load", "int", firsts, expr.lift(n))
            for n, (variable, split) in enumerate(((expr.b, sizes.b != p.b), (expr.h, sizes.hq != p.hq)))
            if split
        }
        own: dict[tuple[str, ...], Expr] = {_B: expr.b, _B[:1]: new.quotient(expr.b, self.sizes["inner_batch"])}
        own |= {_H: expr.h, _H[:1]: expr.h if sizes.hq == sizes.hk else expr.h // (sizes.hq // sizes.hk)}

        def change(part: Expr, args: list[Expr]) -> Expr | None:
            if part.op != "load":
                return whole.get(part)
            axes = enumerate(self.arrays[part.value])
            indices = [new.index(own[axis], part.value, n) if axis else args[n] for n, axis in axes]
            return expr.node("load", part.kind, part.value, *indices)

        return new.problem(change, p.slots)
