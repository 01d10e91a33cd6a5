"""Host code that the backends share. Like them, it uses only `attnhub.plugin`."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from attnhub.plugin import (
    ITEM_SIZES,
    Array,
    ArrayInfo,
    Backward,
    Expr,
    Forward,
    Gradients,
    Problem,
    Scaling,
    UnsupportedError,
    expr,
    key_ranges,
)

Run: TypeAlias = Callable[[Sequence[Array]], list[Array | None]]  # a program, from its inputs to its results
Shape: TypeAlias = Literal["plain", "scaled", "softcap"]

_AXES = {"bshd": (1, 2, 3), "bhsd": (1, 3, 2), "packed": (0, 1, 2)}
_MAX_ROWS = 2**31 - 2**17  # Rows are counted in 32 bits, and kernels look some way past the last.
_SHORTEST_SPLIT = 256  # keys. Starting and ending a job takes about as long as so many.
_L2_SHARE = 16 << 20  # A third of an H100's; 4 MiB timed the same there.


class Factors(NamedTuple):
    """A product x is shaped to y, by `inner`. `y * unit` is then the contract's score, ahead of any score function.

    Without such a function the kernels work on y itself, and `to_log2`, which is positive, takes it to base 2.
    """

    inner: Any
    unit: Any
    to_log2: Any
    scale: Any
    kept: Any  # 1 / (1 - the dropout rate), or None


def factors_of(p: Problem) -> tuple[Shape, Factors]:
    shape: Shape
    if p.softcap is not None:
        unit = min(max(p.softcap, 1e-30), 1e30)  # so that it and its reciprocal are ordinary float32 numbers
        shape, inner = "softcap", p.scale / unit
    elif p.scale < 1e-30 and p.score is None:
        shape, inner, unit = "scaled", p.scale, 1.0
    else:
        shape, inner, unit = "plain", None, p.scale
    kept = None if p.dropout is None else 1 / (1 - p.dropout.rate)
    return shape, Factors(inner, unit, unit * math.log2(math.e), p.scale, kept)


class Jobs(NamedTuple):
    """For a forward pass that the device cuts into jobs by the sequences' actual lengths.

    A job is one split of the walk of one tile of queries, for every head. No tile spans sequences. Walks are cut to the
    mean length of `wanted` jobs, or else to `shortest` steps. One that is split leaves a part for each of its jobs.
    """

    wanted: int
    shortest: int
    most: int  # jobs, whatever the lengths
    parts: int  # likewise


def jobs_of(p: Problem, tile: int, fold: int, step: int, blocks: int) -> Jobs:
    """Tiles have so many rows, `fold` for each token. `blocks` is the number wanted over all heads."""
    rows = p.sq * fold
    tiles = (rows + p.b * (tile - 1)) // tile if p.layout == "packed" else p.b * -(-rows // tile)
    wanted, shortest = max(blocks // (p.hq // fold), 1), max(_SHORTEST_SPLIT // step, 1)
    finest = tiles * -(-p.sk // (shortest * step))
    # The cuts add at most `wanted` jobs, and a walk that is cut has at most twice as many jobs as cuts.
    return Jobs(wanted, shortest, min(tiles + wanted, finest), min(2 * wanted, finest))


def is_decoding(p: Problem) -> bool:
    """From a dense cache, with a tile or so of queries for each key head."""
    return p.which == "forward" and p.layout != "packed" and not p.pages and p.sq * p.group <= 64


def is_ragged(p: Problem) -> bool:
    """The keys have lengths of their own, which may well leave some blocks far more work than others."""
    return p.slots.kv_lengths not in (None, p.slots.lengths) and p.b > 1


def remainder_tests(mask: Expr | None) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Each of the mask's conditions that is i % n == j % m, as in a dilated one, and then those two remainders."""
    for part in expr.conjuncts(expr.TRUE if mask is None else mask):
        sides = {arg.args[0]: arg for arg in part.args if part.op == "eq" and arg.op == "mod"}
        if sides.keys() == {expr.i, expr.j}:
            yield part, sides[expr.i], sides[expr.j]


@functools.lru_cache(maxsize=256)
def reads_each_entry(graph: Expr | None) -> bool:
    loads = (part for part in expr.walk([] if graph is None else [graph]) if part.op == "load")
    return any({"i", "j"} <= load.reads and not any(x.op == "floordiv" for x in expr.walk([load])) for load in loads)


def row_order_cost(p: Problem) -> float:
    """Roughly, how many times `keys_per_query` a kernel visits that sorts tiles in row order, by intervals alone."""
    rest = key_ranges(p.mask).rest
    periodic = rest is not None and any(part.op == "mod" and part.reads for part in expr.walk([rest]))
    return 6 if p.most_keys is not None or periodic or reads_each_entry(rest) else 1


def rewritten(p: Problem, changes: Mapping[Expr, Expr], **fields: Any) -> Problem:
    """With these nodes replaced in the mask, the score, dropout and the scales, and with other fields."""

    def new(graph: Expr) -> Expr:
        return expr.rewrite([graph], lambda part, _: changes.get(part))[0]

    return dataclasses.replace(
        p,
        mask=None if p.mask is None else new(p.mask),
        score=None if p.score is None else new(p.score),
        dropout=p.dropout and p.dropout._replace(keep=new(p.dropout.keep)),
        scales=p.scales and Scaling(*map(new, p.scales)),
        **fields,
    )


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


def as_forward(run: Run) -> Forward:
    """For a program from (q, k, v, *arrays) to (out, lse)."""

    def forward(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array | None]:
        out, lse = run((q, k, v, *arrays))
        return out, lse

    return forward


def as_backward(run: Run) -> Backward:
    """For one from (q, k, v, *arrays, out, lse, dout, dlse) to the fields of `Gradients`, flat."""

    def backward(
        q: Array, k: Array, v: Array, arrays: Sequence[Array], out: Array, lse: Array, dout: Array, dlse: Array | None
    ) -> Gradients:
        # lse stands in for a dlse that the program does not read.
        dq, dk, dv, dsinks, *darrays = run((q, k, v, *arrays, out, lse, dout, lse if dlse is None else dlse))
        return Gradients(dq, dk, dv, dsinks, tuple(darrays))

    return backward
