"""How q, k and v lie in memory, as kernels count it."""

from __future__ import annotations

from collections.abc import Sequence

from attnhub.plugin import (
    ITEM_SIZES,
    ArrayInfo,
    Problem,
    UnsupportedError,
)

_AXES = {"bshd": (1, 2, 3), "bhsd": (1, 3, 2), "packed": (0, 1, 2)}
_MAX_ROWS = 2**31 - 2**17  # Rows are counted in 32 bits, and kernels look some way past the last.
_L2_SHARE = 16 << 20  # A third of an H100's; 4 MiB timed the same there.


def slots_of(p: Problem) -> int:
    """A slot is a batch entry under Dense. Packed has one."""
    return 1 if p.layout == "packed" else p.b


def by_slot_token_head(p: Problem, values: Sequence[int]) -> list[int]:
    """Of an array laid out as q is, behind an axis of splits, which under Packed stands in for the batch."""
    return [values[axis] for axis in _AXES[p.layout]]


def by_page(p: Problem, values: Sequence[int]) -> list[int]:
    """Of a pool: by page, token, head and column."""
    assert p.pages is not None
    return [values[p.pages.order.index(axis)] for axis in "bshd"]


def in_splits(info: ArrayInfo) -> ArrayInfo:
    return ArrayInfo((1, *info.shape), info.dtype, (0, *info.strides))


def check_rows(p: Problem, backend: str) -> None:
    if slots_of(p) * max(p.sq * p.hq, 0 if p.pages else p.sk * p.hk) > _MAX_ROWS:
        raise UnsupportedError(f"Backend {backend!r} takes at most 2^31 (token, head) pairs a call. Split the batch.")


def heads_in_l2(p: Problem, walk: float) -> int:
    """How many heads' walks, of so many rows each, can be in flight at once."""
    return max(int(_L2_SHARE / ((walk + 256) * (p.d + p.d_v) * ITEM_SIZES[p.dtype])), 1)
