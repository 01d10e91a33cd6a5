"""Pieces that many cases are made of."""

import itertools
from collections.abc import Sequence

from attnhub_conformance.call import Array, Call, mask

CAUSAL = mask("causal")
TORCH = ("torch",)


def offsets(lengths: Sequence[int]) -> tuple[int, ...]:
    return (0, *itertools.accumulate(lengths))


def packed(call: Call, queries: Sequence[int], keys: Sequence[int] | None = None, spare: int = 0) -> Call:
    """`call` over packed sequences of these lengths, with `spare` unused rows after the last."""
    return call.but(
        layout="packed",
        sq=sum(queries) + spare,
        sk=sum(queries if keys is None else keys) + spare,
        cu_seqlens=offsets(queries),
        cu_seqlens_k=None if keys is None else offsets(keys),
    )


def runs(*rows: Sequence[tuple[int, int]], dtype: str = "int32") -> Array:
    """A `[b, s]` array, each row given as (value, count) pairs."""
    values, repeats = zip(*itertools.chain(*rows), strict=True)
    return Array(values, dtype, repeats, len(rows))


def sinks(hq: int, dtype: str = "float32") -> Array:
    """One sink a head, some above a typical lse and some below."""
    return Array(tuple(itertools.islice(itertools.cycle((1.5, -2.0, 6.0, 0.0, 3.25)), hq)), dtype)
