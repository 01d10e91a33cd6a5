"""How sequences are stored in q, k and v."""

from __future__ import annotations

from typing import TypeAlias

from attnhub.spec import arguments
from attnhub.spec.record import Array, Field, Key, Record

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


class Paged(Record):
    """A cache: k and v are pools, `[pages, page_size, hk, d]` ("bshd") or `[pages, hk, page_size, d]` ("bhsd").

    Key j of sequence n is token `j % page_size` of page `page_table[n, j // page_size]`, and `kv_lengths`, `[b]`,
    counts each sequence's keys. q is as under `Dense` with this order, or as under `Packed` if `cu_seqlens` is given.
    `lengths`, `[b]`, counts the valid queries. By default they stand at the end of their sequences.
    """

    __slots__ = ()
    page_table = Field[Array]()
    kv_lengths = Field[Array]()
    cu_seqlens = Field[Array | None]()
    lengths = Field[Array | None]()
    order = Field[str]()

    def __init__(
        self,
        page_table: Array,
        kv_lengths: Array,
        cu_seqlens: Array | None = None,
        lengths: Array | None = None,
        order: str = "bshd",
    ) -> None:
        self._pack(
            arguments.array("page_table", page_table),
            arguments.array("kv_lengths", kv_lengths),
            arguments.optional_array("cu_seqlens", cu_seqlens),
            arguments.optional_array("lengths", lengths),
            arguments.choice("order", order, ORDERS),
        )


Layout: TypeAlias = str | Dense | Packed | Paged


def is_bhsd(layout: Layout) -> bool:
    """Whether q's heads come ahead of its tokens, as they do in lse."""
    if isinstance(layout, Dense) or (isinstance(layout, Paged) and layout.cu_seqlens is None):
        return layout.order == "bhsd"
    return isinstance(layout, str) and layout == "bhsd"


def is_paged(spec_key: Key) -> bool:
    """In a Spec's key, the layout is a name, or a key that starts with its class."""
    return spec_key[1][0] is Paged
