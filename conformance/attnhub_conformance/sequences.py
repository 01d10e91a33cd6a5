"""Where each sequence's tokens are stored.

The suite holds every array as rows of tokens, `[tokens, heads, ...]`, whatever the layout. A layout then comes down to
which rows each sequence owns, and to a reshape on the way to the framework. Paged keys are dense rows here, which
`paging.py` then deals into a pool.
"""

from dataclasses import dataclass

import numpy as np

from attnhub_conformance.call import Call
from attnhub_conformance.dtypes import Values


@dataclass(frozen=True)
class Batch:
    """The n sequences of a call that have one query length and one key length."""

    numbers: Values  # [n]
    q_rows: Values  # [n, query length]
    k_rows: Values  # [n, key length]


def batches(call: Call) -> list[Batch]:
    alike = call.sq == call.sk
    kv_lengths = call.lengths if call.kv_lengths is None and alike else call.kv_lengths
    q_starts, q_lengths = _extents(call.b, call.sq, call.cu_seqlens, call.lengths)
    k_offsets = (call.cu_seqlens_k or call.cu_seqlens) if call.packed_keys else None
    k_starts, k_lengths = _extents(call.b, call.sk, k_offsets, kv_lengths)
    found = []
    for q_length, k_length in sorted(set(zip(q_lengths.tolist(), k_lengths.tolist(), strict=True))):
        numbers = np.flatnonzero((q_lengths == q_length) & (k_lengths == k_length))
        q_rows, k_rows = q_starts[numbers, None] + np.arange(q_length), k_starts[numbers, None] + np.arange(k_length)
        found.append(Batch(numbers, q_rows, k_rows))
    return found


def _extents(
    b: int, size: int, offsets: tuple[int, ...] | None, lengths: tuple[int, ...] | None
) -> tuple[Values, Values]:
    edges = np.arange(b + 1) * size if offsets is None else np.array(offsets)
    return edges[:-1], np.diff(edges) if lengths is None else np.array(lengths)


def query_rows(call: Call) -> int:
    return call.sq if call.layout == "packed" else call.b * call.sq


def key_rows(call: Call) -> int:
    return call.sk if call.packed_keys else call.b * call.sk


def laid_out(call: Call, name: str, rows: Values) -> Values:
    """Rows of tokens, in the shape that the array `name` has in the call's layout."""
    if name.removeprefix("d") not in ("q", "k", "v", "out", "lse"):  # one of the spec's arrays
        return rows
    if call.pages and name in ("k", "v"):
        return rows.reshape(call.b, call.sk // call.pages.size, call.pages.size, *rows.shape[1:])
    per_head = name.endswith("lse")
    if call.layout == "packed":
        return rows.T if per_head else rows
    dense = rows.reshape(call.b, call.sk if name in ("k", "v", "dk", "dv") else call.sq, *rows.shape[1:])
    dense = dense.swapaxes(1, 2) if per_head or call.layout == "bhsd" else dense
    return dense.reshape(*call.batch_axes, *dense.shape[1:])
