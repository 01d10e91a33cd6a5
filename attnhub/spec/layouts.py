"""How sequences are stored in q, k and v."""

from __future__ import annotations

from attnhub.spec import arguments
from attnhub.spec.record import Array, Field, Record

ORDERS = ("bshd", "bhsd")


class Dense(Record):
    """One sequence per batch entry: q is `[b, sq, hq, d]` ("bshd") or `[b, hq, sq, d]` ("bhsd").

    `lengths` and `kv_lengths`, both `[b]`, count each sequence's valid queries and keys. Where sq == sk, `lengths`
    serves the keys too unless they have their own.
    """

    __slots__ = ()
    order = Field[str]()
    lengths = Field[Array | None]()
    kv_lengths = Field[Array | None]()

    def __init__(self, order: str = "bshd", lengths: Array | None = None, kv_lengths: Array | None = None) -> None:
        self._pack(
            arguments.choice("order", order, ORDERS),
            arguments.optional_array("lengths", lengths),
            arguments.optional_array("kv_lengths", kv_lengths),
        )


class Packed(Record):
    """Sequences end to end: q is `[total, hq, d]`, and sequence n starts at token `cu_seqlens[n]`.

    `cu_seqlens` and `cu_seqlens_k` are `[b + 1]`. `lengths` and `kv_lengths`, `[b]`, cut sequences short. Where q and
    k hold equally many tokens, `cu_seqlens` and `lengths` serve the keys too unless they have their own.
    """

    __slots__ = ()
    cu_seqlens = Field[Array]()
    cu_seqlens_k = Field[Array | None]()
    lengths = Field[Array | None]()
    kv_lengths = Field[Array | None]()

    def __init__(
        self,
        cu_seqlens: Array,
        cu_seqlens_k: Array | None = None,
        lengths: Array | None = None,
        kv_lengths: Array | None = None,
    ) -> None:
        self._pack(
            arguments.array("cu_seqlens", cu_seqlens),
            arguments.optional_array("cu_seqlens_k", cu_seqlens_k),
            arguments.optional_array("lengths", lengths),
            arguments.optional_array("kv_lengths", kv_lengths),
        )


def is_bhsd(layout: str | Dense | Packed) -> bool:
    """Whether heads come ahead of tokens, as they do in lse."""
    return layout.order == "bhsd" if isinstance(layout, Dense) else isinstance(layout, str) and layout == "bhsd"
