"""Makes one Problem from another that has other arrays: many copies of it, or one device's share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from attnhub.spec import expr, sequences
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.problem import ArrayInfo, Feature, Problem, Scaling, Slots
from attnhub.spec.sizes import sizes_of

Shape = tuple[int, ...]


class Derivation:
    """`data` makes the numbers and loads of the new problem, whose arrays are contiguous."""

    def __init__(self, old: Problem, qkv: Sequence[Shape], batch: Shape, arrays: Sequence[ArrayInfo]) -> None:
        self._old = old
        dtypes = old.q.dtype, old.k.dtype, old.v.dtype
        self._q, self._k, self._v = (info.canonical() for info in map(ArrayInfo.contiguous, qkv, dtypes))
        table = old.slots.page_table
        paging = None if old.pages is None or table is None else (old.pages.order, arrays[table].shape[1])
        sizes = sizes_of(old.layout, self._q, self._k, self._v, batch[0] if batch else 1, paging)
        self.data = Data(sizes._replace(batch=batch), [info.canonical() for info in arrays])
        self.data.numbers += old.numbers
        self.data.names[: len(old.arrays)] = old.array_names

    def index(self, at: Expr, slot: int, axis: int) -> Expr:
        """`at` as an index of one of the new arrays."""
        if self.data.arrays[slot].shape[axis] == 1:
            return expr.ZERO
        return expr.clamp(at, 0, self.data.last_index(Slot(slot), axis))

    def quotient(self, value: Expr, divisor: int) -> Expr:
        return value if divisor <= 1 else value // self.data.divisor(divisor)

    def problem(self, change: Callable[[Expr, list[Expr]], Expr | None], slots: Slots) -> Problem:
        """With `change` made to every graph, as by `expr.rewrite`, and the sequences read from `slots`."""
        old, data = self._old, self.data

        def new(graph: Expr) -> Expr:
            return expr.rewrite([graph], change)[0]

        bounds = sequences.lower({name: None if n is None else Slot(n) for name, n in slots._asdict().items()}, data)
        conditions = tuple(c._replace(holds=new(c.holds), values=tuple(map(new, c.values))) for c in old.conditions)
        for condition in conditions:
            bounds = bounds._replace(faulty=bounds.faulty | ~condition.holds)
        mask, score = (None if graph is None else new(graph) for graph in (old.mask, old.score))
        dropout = old.dropout and old.dropout._replace(keep=new(old.dropout.keep))
        uses: dict[Feature, bool] = {
            "grouped_heads": data.sizes.hq != data.sizes.hk,
            "lengths": slots.lengths is not None or slots.kv_lengths is not None,
            "sinks": slots.sinks is not None,
        }
        result = dataclasses.replace(
            old,
            **data.sizes._asdict(),
            q=self._q,
            k=self._k,
            v=self._v,
            sequences=bounds,
            mask=mask,
            score=score,
            dropout=dropout,
            scales=old.scales and Scaling(*map(new, old.scales)),
            conditions=conditions,
            arrays=data.arrays,
            array_names=tuple(data.names),
            numbers=tuple(data.numbers),
            slots=slots,
            features=old.features.difference(uses) | {feature for feature, used in uses.items() if used},
        )
        return result if old.dout is None else dataclasses.replace(result, dout=result.out.canonical())
