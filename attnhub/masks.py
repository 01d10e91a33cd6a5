"""The built-in masks. They combine with `&`, `|` and `~`: prefix-LM is `causal() | prefix(n)`.

p is the query's position and r the key's, as the Spec's `align` or offsets set them; i and j count from the
sequence's start. The integers of window, sliding_window, prefix, chunks and compressed may also be arrays, 0-d or
`[b]`. Numbers and arrays are run-time data: changing one compiles no new kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec import arguments
from attnhub.spec.mask import Mask, Term
from attnhub.spec.record import Array
from attnhub.spec.tracing import trace

__all__ = [
    "Mask",
    "array",
    "blocks",
    "causal",
    "chunks",
    "compressed",
    "custom",
    "key_padding",
    "neighborhood",
    "prefix",
    "segments",
    "selected",
    "sliding_window",
    "window",
]

_CAUSAL = Mask(Term("causal"))
_MOST_SELECTED = 1000  # Each takes four expression nodes.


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


def neighborhood(grid: int | Sequence[int], radius: int | Sequence[int]) -> Mask:
    """Keeps the keys within `radius` of the query on each axis of a 1-, 2- or 3-d grid of positions in row order.

    The neighbourhood is clipped at the borders. A position off the grid sees nothing, and is seen by none.
    """
    sizes = arguments.integers("neighborhood's grid", grid, 1, (1, 2, 3))
    radii = arguments.integers("neighborhood's radius", radius, 0, (1, len(sizes)))
    if math.prod(sizes) > arguments.MAX_POSITION // 2:
        raise SpecError(f"neighborhood's grid of {list(sizes)} has more than 2^29 positions.")
    return Mask(Term("neighborhood", *sizes, *radii * (len(sizes) // len(radii))))


def blocks(keep: Array, size: int | Sequence[int]) -> Mask:
    """Keeps `keep[b, h, i // size[0], j // size[1]]`. b and h broadcast, and h may count key heads."""
    sizes = arguments.integers("blocks' size", size, 1, (1, 2))
    return Mask(Term("blocks", arguments.array("blocks' keep", keep), sizes[0], sizes[-1]))


def selected(indices: Array, block: int) -> Mask:
    """Keeps the blocks of `block` keys that `indices[b, hk, sq, n]` lists for the query; -1 lists none.

    Under Packed, `indices` is `[hk, total, n]`.
    """
    (size,) = arguments.integers("selected's block", block, 1, (1,))
    if (shape := arguments.array("selected's indices", indices).shape) and shape[-1] > _MOST_SELECTED:
        raise SpecError(
            f"selected's indices lists {shape[-1]} blocks a query; the limit is {_MOST_SELECTED}. Use masks.blocks."
        )
    return Mask(Term("selected", indices, size))


def array(keep: Array) -> Mask:
    """Keeps where the booleans `keep` are true: `[sq, sk]` or of q's rank, broadcasting to `[b, hq, sq, sk]`."""
    return Mask(Term("array", arguments.array("array's keep", keep)))


def custom(fn: Callable[..., Any], *data: Array | float) -> Mask:
    """Keeps where `fn(b, h, i, j, *data)` is true.

    `fn` is traced now, once, and may use Python's operators, indexing and `attnhub.ops`. It may also name the
    keyword-only parameters `q_pos`, `kv_pos`, `q_len`, `kv_len`, `q_start` and `kv_start`.
    """
    return Mask(Term("custom", *trace(fn, data, score=False)))


def _side(name: str, side: int | Array | None) -> int | Array | None:
    advice = " Use None for an unbounded side."
    return None if side is None else arguments.integer(f"window's {name}", side, 0, advice)
