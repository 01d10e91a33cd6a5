"""Pieces that many cases are made of."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from attnhub_conformance.call import Array, Call, Normal, Pages, mask
from attnhub_conformance.case import Case, Damage

Shapes = tuple[tuple[int, int], ...]

CAUSAL = mask("causal")
TORCH = ("torch",)
FEW: Shapes = ((21, 70), (129, 127), (2, 2050), (128, 256), (260, 385))
SHARP = 5.0  # The tolerance is loose on dq and dk unless logits are large.

BF16 = Call(0, 0, hk=2, dtype="bfloat16")
FP16 = Call(0, 0, hk=2)


def case(name: str, *calls: Call, **fields: Any) -> Case:
    """Calls with the default contents each get a seed of their own, and every other one gets large logits."""
    seeded = (
        call.but(values=Normal(seed, gain=1.0 if seed % 2 else SHARP)) if call.values == Normal() else call
        for seed, call in enumerate(calls)
    )
    return Case(name, tuple(seeded), **fields)


def sweep(name: str, call: Call | Callable[[int, int], Call], shapes: Shapes = FEW, **fields: Any) -> Case:
    calls = ((call if isinstance(call, Call) else call(sq, sk)).but(sq=sq, sk=sk) for sq, sk in shapes)
    return case(name, *calls, **fields)


def ragged(call: Call, sq: int, sk: int) -> Call:
    return call.but(b=4, lengths=(sq, sq // 2, 0, min(sq, 3)), kv_lengths=(sk // 3, sk, sk - 1, 0))


def offsets(lengths: Sequence[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(lengths))


def fall(array: str, at: int, to: int, *, may_spoil_all: bool) -> Damage:
    """Three offsets in a row drop, and rise again from `to`. That spoils the four sequences that they bound."""
    return Damage(array, range(at, at + 3), range(to, to + 6, 2), range(at - 1, at + 3), may_spoil_all)


def packed(call: Call, queries: Sequence[int], keys: Sequence[int] | None = None, spare: int = 0) -> Call:
    """`call` over packed sequences of these lengths, with `spare` unused rows after the last."""
    return call.but(
        layout="packed",
        sq=sum(queries) + spare,
        sk=sum(queries if keys is None else keys) + spare,
        cu_seqlens=offsets(queries),
        cu_seqlens_k=None if keys is None else offsets(keys),
    )


def paged(call: Call, pages: Pages, queries: Sequence[int] | int, keys: Sequence[int], room: int = 0) -> Call:
    """`call` over a cache of these lengths, with room for at least `room` keys each. q keeps `call`'s layout.

    A single number of queries needs no lengths. Packed queries have two unused rows after the last.
    """
    entries = -(-max(*keys, room) // pages.size)
    call = call.but(pages=pages, b=len(keys), sk=entries * pages.size, kv_lengths=tuple(keys))
    if isinstance(queries, int):
        return call.but(layout=pages.order, sq=queries)
    if call.layout == "packed":
        return call.but(sq=sum(queries) + 2, cu_seqlens=offsets(queries))
    return call.but(layout=pages.order, sq=max(queries), lengths=tuple(queries))


def runs(*rows: Sequence[tuple[float, int]], dtype: str = "int32") -> Array:
    """A `[b, s]` array, each row given as (value, count) pairs."""
    values, repeats = zip(*itertools.chain(*rows), strict=True)
    return Array(values, dtype, repeats, len(rows))


def sinks(hq: int, dtype: str = "float32") -> Array:
    """One sink a head, some above a typical lse and some below."""
    return Array(tuple(itertools.islice(itertools.cycle((1.5, -2.0, 6.0, 0.0, 3.25)), hq)), dtype)
