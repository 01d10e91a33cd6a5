"""Makes a traced function's graph an expression of one call."""

from __future__ import annotations

from collections.abc import Sequence

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import dtype_kind
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.noted import trace_noted
from attnhub.spec.positions import Positions
from attnhub.spec.problem import ITEM_SIZES

_NEVER_NEGATIVE = {expr.ZERO, expr.b, expr.h, expr.i, expr.j} | {
    total
    for start, index in ((expr.q_start, expr.i), (expr.kv_start, expr.j))
    for total in (start + index, index + start)
}


def bind(name: str, graph: Expr | str, inputs: Sequence[float | Slot], data: Data, at: Positions) -> Expr:
    """The graph's slots count its own `inputs`. The result's count the call's numbers and arrays."""
    if isinstance(graph, str):  # It was noted down. Its arrays come first, and stay where they are.
        described = [data.arrays[x.position] if isinstance(x, Slot) else x for x in inputs]
        traced, *found = trace_noted(graph, described, score=name.endswith("score"))
        slots = [x for x in inputs if isinstance(x, Slot)]
        return bind(name, traced, [*slots, *found[len(slots) :]], data, at)

    def change(part: Expr, args: list[Expr]) -> Expr | None:
        if part.op == "var" and part.value in ("q_pos", "kv_pos"):
            return at.p if part.value == "q_pos" else at.r
        if part.op not in ("number", "load"):
            return None
        given = inputs[part.value]
        return _load(part, given, args, data) if isinstance(given, Slot) else data.exact(given)

    for n, given in enumerate(inputs):
        if isinstance(given, Slot):
            data.names[given.position] = f"{name}'s array {n}"
    return expr.rewrite([graph], change)[0]


def _load(traced: Expr, slot: Slot, indices: list[Expr], data: Data) -> Expr:
    info, name = data.arrays[slot.position], data.names[slot.position]
    if dtype_kind(info.dtype) != traced.kind or len(info.shape) != len(indices) or info.dtype not in ITEM_SIZES:
        raise SpecError(f"{name} is {info.dtype}{list(info.shape)}, unlike the array that it was traced with.")
    if 0 in info.shape and 0 not in (data.sizes.b, data.sizes.sq, data.sizes.sk):
        raise SpecError(f"{name} has shape {list(info.shape)}, so there is nothing in it to index.")
    wrapped = (
        at if at in _NEVER_NEGATIVE else expr.where(at < 0, at + 1 + data.last_index(slot, axis), at)
        for axis, at in enumerate(indices)
    )
    value = data.load(slot, *wrapped)
    return expr.node("wide", "int", None, value) if info.dtype == "int64" else value
