"""Where each sequence lies in storage, from a layout's offsets and lengths."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import INDEX_DTYPES
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.host import Host
from attnhub.spec.pages import check_table
from attnhub.spec.problem import Problem, Sequences


def resolve(layout: dict[str, Any], data: Data) -> dict[str, Slot | None]:
    """Checks a layout's arrays, and fills in the keys' from the queries' where those serve both."""
    sizes = data.sizes
    arrays = {name: layout.get(name) for name in ("cu_seqlens", "cu_seqlens_k", "lengths", "kv_lengths")}
    for name, slot in arrays.items():
        if slot is not None:
            shape = {"[b + 1]": (sizes.b + 1,)} if name.startswith("cu") else {"[b]": (sizes.b,)}
            data.check(name, slot, INDEX_DTYPES, shape)
    if sizes.pages is not None:
        table = layout["page_table"]
        data.check("page_table", table, INDEX_DTYPES, {"[b, pages]": (sizes.b, data.arrays[table.position].shape[1])})
        return arrays | {"page_table": table}
    if sizes.sq == sizes.sk:
        arrays["cu_seqlens_k"] = arrays["cu_seqlens_k"] or arrays["cu_seqlens"]
        arrays["kv_lengths"] = arrays["kv_lengths"] or arrays["lengths"]
    if sizes.layout == "packed" and arrays["cu_seqlens_k"] is None:
        raise SpecError(f"cu_seqlens_k is required, since q holds {sizes.sq} tokens and k holds {sizes.sk}.")
    return arrays | {"page_table": None}


def lower(arrays: dict[str, Slot | None], data: Data) -> Sequences:
    queries, keys = (arrays["cu_seqlens"], arrays["lengths"]), (arrays["cu_seqlens_k"], arrays["kv_lengths"])
    q_start, q_len, q_faulty, q_room = _side(*queries, data.sizes.sq, data)
    shared = queries == keys and queries != (None, None)
    kv_start, kv_len, kv_faulty = (q_start, q_len, q_faulty) if shared else _side(*keys, data.sizes.sk, data)[:3]
    return Sequences(q_start, q_len, kv_start, kv_len, q_faulty | kv_faulty, q_room)


def _side(offsets: Slot | None, lengths: Slot | None, tokens: int, data: Data) -> tuple[Expr, ...]:
    start, room, faulty, between = expr.ZERO, data.number(tokens), expr.FALSE, expr.lift(-1)
    if offsets is not None:
        first, last = data.load(offsets, expr.b), data.load(offsets, expr.b + 1)
        before = data.load(offsets, expr.maximum(expr.b - 1, 0))
        overlaps = (first < before) & (before <= room)  # The sequence that fell has no token to show its NaN on.
        faulty = (first < 0) | (last < first) | (last > room) | overlaps
        start = expr.clamp(first, 0, room)
        room = expr.clamp(last, start, room) - start
        between = expr.where(faulty, -1, room)
    if lengths is not None:
        length = data.load(lengths, expr.b)
        faulty |= (length < 0) | (length > room)
        room = expr.clamp(length, 0, room)
    return start, room, faulty, between


def check_contents(problem: Problem, read: Callable[[int], Any]) -> None:
    """Raises for an offset, length, size or page out of range. `read(slot)` is an array's `tolist()`."""
    _check_conditions(problem, read)
    slots = problem.slots
    sides = ((slots.cu_seqlens, slots.lengths, problem.sq), (slots.cu_seqlens_k, slots.kv_lengths, problem.sk))
    for offsets_slot, lengths_slot, tokens in sides:
        rooms = [tokens] * problem.b
        if offsets_slot is not None:
            offsets, name = read(offsets_slot), problem.array_names[offsets_slot]
            for n, (least, offset) in enumerate(zip([0, *offsets], offsets, strict=False)):
                if not least <= offset <= tokens:
                    raise SpecError(f"{name}[{n}] is {offset}. Offsets must not fall, and must lie in [0, {tokens}].")
            rooms = [stop - start for start, stop in itertools.pairwise(offsets)]
        if lengths_slot is not None:
            for n, (length, room) in enumerate(zip(read(lengths_slot), rooms, strict=True)):
                if not 0 <= length <= room:
                    raise SpecError(
                        f"{problem.array_names[lengths_slot]}[{n}] is {length}. It must lie in [0, {room}]."
                    )
    check_table(problem, read)


def _check_conditions(problem: Problem, read: Callable[[int], Any]) -> None:
    if not problem.conditions or problem.b == 0:
        return
    host = Host(problem, read, np.arange(problem.b))
    for holds, message, values in problem.conditions:
        met, *found = (np.broadcast_to(x, problem.b) for x in host([holds, *values]))
        if not met.all():
            n = met.argmin()
            raise SpecError(f"In sequence {n}: {message.format(*(value[n] for value in found))}")
