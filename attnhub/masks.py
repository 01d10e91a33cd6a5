"""The built-in masks. They combine with `&`, `|` and `~`: prefix-LM is `causal() | prefix(n)`.

p is the query's position and r the key's, as the Spec's `align` or offsets set them; i and j count from the
sequence's start. Every integer may also be an array, 0-d or `[b]`. Numbers and arrays are run-time data: changing one
compiles no new kernel.
"""

from __future__ import annotations

from attnhub.spec import arguments
from attnhub.spec.mask import Mask, Term
from attnhub.spec.record import Array

__all__ = ["Mask", "causal", "chunks", "compressed", "key_padding", "prefix", "segments", "sliding_window", "window"]

_CAUSAL = Mask(Term("causal"))


def causal() -> Mask:
    """Keeps r <= p."""
    return _CAUSAL


def window(left: int | Array | None = None, right: int | Array | None = None) -> Mask:
    """Keeps p - left <= r <= p + right. Only None is unbounded."""
    return Mask(Term("window", _side("left", left), _side("right", right)))


def sliding_window(size: int | Array) -> Mask:
    """Keeps p - size < r <= p: `size` keys, the query's own among them."""
    return Mask(Term("sliding_window", arguments.integer("sliding_window's size", size, 1)))


def prefix(n: int | Array) -> Mask:
    """Keeps r < n."""
    return Mask(Term("prefix", arguments.integer("prefix's n", n, 0)))


def chunks(size: int | Array) -> Mask:
    """Keeps p // size == r // size."""
    return Mask(Term("chunks", arguments.integer("chunks' size", size, 1)))


def segments(ids: Array, kv_ids: Array | None = None) -> Mask:
    """Keeps equal ids, in any order: integers, `[s]` or `[b, s]` (`[total]` under Packed).

    `kv_ids` is required when sq != sk.
    """
    ids, kv_ids = arguments.array("segments' ids", ids), arguments.optional_array("segments' kv_ids", kv_ids)
    return Mask(Term("segments", ids, kv_ids))


def key_padding(keep: Array) -> Mask:
    """Keeps the keys where `keep`, `[sk]` or `[b, sk]` (`[total_k]` under Packed), is true or 1."""
    return Mask(Term("key_padding", arguments.array("key_padding's keep", keep)))


def compressed(block: int | Array | None = None, stride: int | Array | None = None) -> Mask:
    """Keeps j * stride + block - 1 <= i + q_offset: key j summarises a block that ends at or before the query.

    `block` defaults to each sequence's query length // key length, and `stride` to `block`. `align` is ignored. When
    sq < sk, `block` and the Spec's `q_offset` are required.
    """
    block = None if block is None else arguments.integer("compressed's block", block, 1)
    stride = None if stride is None else arguments.integer("compressed's stride", stride, 1)
    return Mask(Term("compressed", block, stride))


def _side(name: str, side: int | Array | None) -> int | Array | None:
    advice = " Use None for an unbounded side."
    return None if side is None else arguments.integer(f"window's {name}", side, 0, advice)
