"""What each mask means, as an expression."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import FLOAT_DTYPES, INTEGER_DTYPES, MAX_POSITION
from attnhub.spec.binding import bind
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.mask import Mask, Term
from attnhub.spec.positions import Integer, Positions
from attnhub.spec.problem import Grid


class _Hint(NamedTuple):
    """What a term knows of itself that its expression does not show."""

    keep: Expr
    most_keys: int
    grid: Grid | None


class MaskLowering:
    """Lowers one call's mask. A term's name is that of its method here."""

    def __init__(self, data: Data, at: Positions) -> None:
        self._data, self._at = data, at
        self._hints: list[_Hint] = []

    def lower(self, mask: Mask | None) -> tuple[Expr, int | None, Grid | None]:
        """The expression, `Problem.most_keys` and `Problem.grid`."""
        if mask is None:
            return expr.TRUE, None, None
        lowered = expr.within_limit(
            "mask", mask.fold(self._term, {"&": operator.and_, "|": operator.or_, "~": operator.invert})
        )
        required = set(expr.conjuncts(lowered))
        hints = [hint for hint in self._hints if required.issuperset(expr.conjuncts(hint.keep))]
        return (
            lowered,
            min((hint.most_keys for hint in hints), default=None),
            next((hint.grid for hint in hints if hint.grid), None),
        )

    def _term(self, term: Term) -> Expr:
        name, *args = term.values()
        lowered: Expr = getattr(self, name)(*args)
        return lowered

    def causal(self) -> Expr:
        return self._at.r <= self._at.p

    def window(self, left: Integer | None, right: Integer | None) -> Expr:
        keep = expr.TRUE
        if left is not None:
            keep &= self._at.r >= self._at.p - self._at.size("window's left", left, 0)
        if right is not None:
            keep &= self._at.r <= self._at.p + self._at.size("window's right", right, 0)
        return keep

    def sliding_window(self, size: Integer) -> Expr:
        return (self._at.r > self._at.p - self._at.size("sliding_window's size", size, 1)) & self.causal()

    def prefix(self, n: Integer) -> Expr:
        return self._at.r < self._at.size("prefix's n", n, 0)

    def chunks(self, size: Integer) -> Expr:
        divisor = expr.maximum(self._at.size("chunks' size", size, 1), 1)
        return expr.equal(self._at.p // divisor, self._at.r // divisor)

    def segments(self, ids: Slot, kv_ids: Slot | None) -> Expr:
        data = self._data
        if kv_ids is None and data.sizes.pages:
            raise SpecError("segments needs kv_ids under Paged.")
        if kv_ids is None and data.sizes.sq != data.sizes.sk:
            raise SpecError(f"segments needs kv_ids, since sq is {data.sizes.sq} and sk is {data.sizes.sk}.")
        return expr.equal(
            data.per_token("segments' ids", ids, INTEGER_DTYPES, keys=False),
            data.per_token("segments' kv_ids" if kv_ids else "segments' ids", kv_ids or ids, INTEGER_DTYPES, keys=True),
        )

    def key_padding(self, keep: Slot) -> Expr:
        kept = self._data.per_token("key_padding's keep", keep, ("bool", *INTEGER_DTYPES, *FLOAT_DTYPES), keys=True)
        return kept if kept.kind == "bool" else ~expr.equal(kept, 0)

    def compressed(self, block: Integer | None, stride: Integer | None) -> Expr:
        data, sizes = self._data, self._data.sizes
        if (sizes.pages or sizes.sq < sizes.sk) and (block is None or self._at.offsets["q_offset"] is None):
            when = "under Paged" if sizes.pages else f"when there are fewer queries ({sizes.sq}) than keys ({sizes.sk})"
            raise SpecError(
                f"compressed needs its block and the spec's q_offset {when}: the shapes do not tell the ratio, or "
                "where the queries stand."
            )
        step = block if stride is None else stride
        ratio = expr.q_len // expr.maximum(expr.kv_len, 1)
        width = ratio if block is None else data.per_sequence("compressed's block", block, 1)
        spacing = width if stride is None else data.per_sequence("compressed's stride", stride, 1)
        if step is not None:
            widest, keys = data.number(sizes.sq) if block is None else width, data.number(sizes.sk)
            data.require(
                spacing <= (expr.lift(MAX_POSITION) - widest) // expr.maximum(keys - 1, 1),
                "compressed's stride of {} and blocks of up to {} put the last of {} keys past position 2^30. "
                "Use a smaller stride or block, or fewer keys a call.",
                *(spacing, widest, keys),
            )
        position = expr.i + self._at.offset("q_offset")
        keep = expr.j * expr.maximum(spacing, 1) + width - 1 <= position
        # A sequence with fewer queries than keys has a ratio of 0, which puts every key at the same place.
        return keep | (expr.equal(ratio, 0) & (position >= -1)) if step is None else keep

    def neighborhood(self, *numbers: int) -> Expr:
        data, p, r = self._data, self._at.p, self._at.r
        sizes = numbers[: len(numbers) // 2]
        radii = tuple(min(radius, size - 1) for radius, size in zip(numbers[len(sizes) :], sizes, strict=True))
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        # Where the neighbourhood starts and stops in row order, which can be solved for ranges.
        reach = self._at.size("neighborhood's radius", sum(map(operator.mul, radii, strides)), 0)
        count = data.number(math.prod(sizes))
        keep = in_row_order = (p >= 0) & (p < count) & (r >= 0) & (r < count) & (r >= p - reach) & (r <= p + reach)
        if len(sizes) == 1:
            return keep
        queries, keys = [p], [r]
        for size in sizes[:0:-1]:
            divisor = expr.maximum(data.number(size), 1)
            for coordinates in (queries, keys):
                coordinates[:1] = coordinates[0] // divisor, coordinates[0] % divisor
        for query, key, radius in zip(queries, keys, map(data.number, radii), strict=True):
            keep &= (key >= query - radius) & (key <= query + radius)
        fills = (p, r) == (expr.i, expr.j) and data.sizes.sq == data.sizes.sk == math.prod(sizes)
        grid = (
            Grid(sizes, radii, tuple(queries), tuple(keys), in_row_order, keep)
            if fills and data.sizes.layout != "packed" and not data.sizes.pages
            else None
        )
        self._hints.append(
            _Hint(keep, math.prod(min(2 * n + 1, size) for n, size in zip(radii, sizes, strict=True)), grid)
        )
        return keep

    def blocks(self, keep: Slot, q_size: int, kv_size: int) -> Expr:
        data, sizes, name = self._data, self._data.sizes, "blocks' keep"
        data.refuse_packed(name)
        shape = data.arrays[keep.position].shape
        trailing: dict[str, tuple[int, ...]] = {"hq or hk": (sizes.hq, sizes.hk, 1)} if len(shape) != 2 else {}
        trailing |= {"query blocks": (-(-sizes.sq // q_size),), "key blocks": (-(-sizes.sk // kv_size),)}
        if len(shape) == 3 and sizes.batch:  # [b, ...] or [h, ...]?
            data.check(
                name,
                keep,
                ("bool",),
                {"[b, hq, query blocks, key blocks]": (sizes.b, *(n[0] for n in trailing.values()))},
            )
        indices = data.per_batch(name, keep, ("bool",), trailing)
        if len(shape) != 2:
            indices.append(data.head_among(shape[-3]))
        return data.load(keep, *indices, expr.i // data.divisor(q_size), expr.j // data.divisor(kv_size))

    def selected(self, indices: Slot, block: int) -> Expr:
        data, sizes, name = self._data, self._data.sizes, "selected's indices"
        shape = data.arrays[indices.position].shape
        count = shape[-1] if shape else 1
        if sizes.layout == "packed":
            data.check(name, indices, INTEGER_DTYPES, {"[hk, total, n]": (sizes.hk, sizes.sq, count)})
            row = [data.head_among(sizes.hk), expr.q_start + expr.i]
        else:
            if len(shape) == 3 and sizes.batch:
                data.check(name, indices, INTEGER_DTYPES, {"[b, hk, sq, n]": (sizes.b, sizes.hk, sizes.sq, count)})
            leading = data.per_batch(
                name, indices, INTEGER_DTYPES, {"hk": (sizes.hk, 1), "sq": (sizes.sq,), "n": (count,)}
            )
            row = [*leading, data.head_among(shape[-3]), expr.i]
        key_block = expr.j // data.divisor(block)
        listed = (data.load(indices, *row, expr.lift(n)) for n in range(count))
        keep = functools.reduce(operator.or_, (expr.equal(entry, key_block) for entry in listed), expr.FALSE)
        self._hints.append(_Hint(keep, count * block, None))
        return keep

    def array(self, keep: Slot) -> Expr:
        return self._data.per_pair("array's keep", keep, ("bool",))

    def custom(self, graph: Expr, *inputs: float | Slot) -> Expr:
        return bind("the custom mask", graph, inputs, self._data, self._at)
