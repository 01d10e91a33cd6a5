"""Turns a call's numbers and arrays into expressions that read them at run time, checking each as it goes."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import INDEX_DTYPES, MAX_POSITION, dtype_kind
from attnhub.spec.expr import Expr
from attnhub.spec.problem import ArrayInfo, Condition, Pages


class Slot(NamedTuple):
    """Stands in a Spec for the array at this position."""

    position: int


class Sizes(NamedTuple):
    layout: str
    batch: tuple[int, ...]
    b: int
    sq: int
    sk: int
    hq: int
    hk: int
    d: int
    d_v: int
    pages: Pages | None = None


class Data:
    def __init__(self, sizes: Sizes, arrays: Sequence[ArrayInfo]) -> None:
        self.sizes = sizes
        self.arrays = tuple(arrays)
        self.names = [""] * len(arrays)
        self.numbers: list[int | float] = []
        self.conditions: list[Condition] = []
        self._last_indices: dict[tuple[Slot, int], Expr] = {}

    def number(self, value: int) -> Expr:
        """A size past 2^30 covers every token, and so does 2^30, which keeps the arithmetic within 32 bits."""
        return self.exact(min(value, MAX_POSITION))

    def exact(self, value: float) -> Expr:
        self.numbers.append(value)
        return expr.node("number", "float" if isinstance(value, float) else "int", len(self.numbers) - 1)

    def divisor(self, value: int) -> Expr:
        return expr.divisor(value, self.number)

    def last_index(self, slot: Slot, axis: int) -> Expr:
        """One number serves every load, however many a function makes."""
        if (slot, axis) not in self._last_indices:
            if (size := self.arrays[slot.position].shape[axis]) >= 2**31:
                raise SpecError(f"{self.names[slot.position]} has an axis of {size} entries; the limit is 2^31 - 1.")
            self._last_indices[slot, axis] = self.exact(size - 1)
        return self._last_indices[slot, axis]

    def check(self, name: str, slot: Slot, dtypes: Sequence[str], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` maps a description to each shape that fits."""
        info = self.arrays[slot.position]
        self.names[slot.position] = name
        if info.dtype not in dtypes:
            raise SpecError(f"{name} has dtype {info.dtype}. Use {' or '.join(dtypes)}.")
        if info.shape not in shapes.values():
            fits = " or ".join(f"{label} = {list(shape)}" if shape else label for label, shape in shapes.items())
            raise SpecError(f"{name} has shape {list(info.shape)}. Use {fits}.")

    def load(self, slot: Slot, *indices: Expr) -> Expr:
        """Indices are clamped, which also broadcasts an axis of size 1."""
        info = self.arrays[slot.position]
        clamped = (
            at if at.op == "const" and 0 <= at.value < size else expr.clamp(at, 0, self.last_index(slot, axis))
            for axis, (at, size) in enumerate(zip(indices, info.shape, strict=True))
        )
        return expr.node("load", dtype_kind(info.dtype), slot.position, *clamped)

    def per_batch(
        self, name: str, slot: Slot, dtypes: Sequence[str], trailing: Mapping[str, Sequence[int]]
    ) -> list[Expr]:
        """Checks an array whose leading axes broadcast over the batch's, and returns their indices.

        `trailing` names its other axes, each with the sizes that it may have: the whole one first.
        """
        info, batch = self.arrays[slot.position], self.sizes.batch
        leading = info.shape[: max(len(info.shape) - len(trailing), 0)]
        axes = (self.sizes.b,) if len(leading) == 1 else batch
        fits = [*[(size, 1) for size in axes[: len(leading)]], *trailing.values()]
        if (
            len(leading) in (0, len(axes))
            and len(fits) == len(info.shape)
            and all(map(operator.contains, fits, info.shape))
        ):
            self.check(name, slot, dtypes, {"": info.shape})
        else:
            whole = (*batch, *(sizes[0] for sizes in trailing.values()))
            ones = ["b", *(axis for axis, sizes in trailing.items() if 1 in sizes[1:])]
            raise SpecError(
                f"{name} has shape {list(info.shape)}. Use [{', '.join(['b', *trailing])}] = {list(whole)}, with 1 to "
                f"broadcast {' or '.join(ones)}."
            )
        if len(leading) == 1:
            return [expr.ZERO if leading == (1,) else expr.b]
        return [
            expr.ZERO if size == 1 else expr.b // self._positive(math.prod(axes[n + 1 :])) % self._positive(size)
            for n, size in enumerate(leading)
        ]

    def head_among(self, count: int) -> Expr:
        """The index of an axis that has one entry, or one for each query head, or for each key head."""
        hq, hk = self.sizes.hq, self.sizes.hk
        return expr.ZERO if count == 1 else expr.h if count == hq else expr.h // (hq // hk)

    def _positive(self, value: int) -> Expr:
        return expr.maximum(self.number(value), 1)

    def per_pair(self, name: str, slot: Slot, dtypes: Sequence[str]) -> Expr:
        """An array with an entry for each (b, h, i, j), or that broadcasts to it."""
        sizes, shape = self.sizes, self.arrays[slot.position].shape
        self.refuse_packed(name)
        trailing = {"hq": (sizes.hq, 1), "sq": (sizes.sq, 1), "sk": (sizes.sk, 1)}
        if len(shape) == 2:
            del trailing["hq"]
        elif len(shape) != len(sizes.batch) + 3:  # Three axes could be [b, sq, sk] or [hq, sq, sk].
            self.check(
                name,
                slot,
                dtypes,
                {"[sq, sk]": (sizes.sq, sizes.sk), "[b, hq, sq, sk]": (*sizes.batch, sizes.hq, sizes.sq, sizes.sk)},
            )
        leading = self.per_batch(name, slot, dtypes, trailing)
        indices = zip((expr.h, expr.i, expr.j)[-len(trailing) :], shape[len(leading) :], strict=True)
        return self.load(slot, *leading, *(expr.ZERO if size == 1 else at for at, size in indices))

    def refuse_packed(self, name: str) -> None:
        if self.sizes.layout == "packed":
            raise SpecError(
                f"{name} is indexed by (i, j), which Packed sequences do not share. Use a Dense layout, or a custom "
                "function that reads per-token arrays at q_start + i and kv_start + j."
            )

    def require(self, holds: Expr, message: str, *values: Expr) -> None:
        """Checks at once what reads only numbers. What reads an array is left for each run."""
        if any(part.op == "load" for part in expr.walk([holds])):
            self.conditions.append(Condition(holds, message, values))
            return
        met, *found = expr.evaluate([holds, *values], expr.PYTHON | {"number": self.numbers.__getitem__}, {})
        if not met:
            raise SpecError(message.format(*found))

    def check_per_sequence(self, name: str, slot: Slot) -> list[Expr]:
        """Checks an array with one integer for all sequences or one for each, and returns its indices."""
        rank = len(self.arrays[slot.position].shape)
        if rank == len(self.sizes.batch) > 1:
            return self.per_batch(name, slot, INDEX_DTYPES, {})
        self.check(name, slot, INDEX_DTYPES, {"a 0-d array": (), "[1]": (1,), "[b]": (self.sizes.b,)})
        return [expr.b] * rank

    def per_sequence(self, name: str, value: int | Slot, least: int, most: int | None = None) -> Expr:
        """An integer, or an array with one for all sequences or one for each. An integer's range is checked before."""
        if not isinstance(value, Slot):
            return self.number(value)
        given = self.load(value, *self.check_per_sequence(name, value))
        self.require(given >= least, f"{name} must be at least {least}, got {{}}.", given)
        if most is not None:
            self.require(given <= most, f"{name} must be at most {most}, got {{}}.", given)
        return expr.clamp(given, least, MAX_POSITION)

    def per_token(self, name: str, slot: Slot, dtypes: Sequence[str], *, keys: bool) -> Expr:
        """An array with an entry for each query, or each key."""
        tokens, start, index = (self.sizes.sk, expr.kv_start, expr.j) if keys else (self.sizes.sq, expr.q_start, expr.i)
        if self.sizes.layout == "packed" and not (keys and self.sizes.pages):
            self.check(name, slot, dtypes, {"[total_k]" if keys else "[total]": (tokens,)})
            return self.load(slot, start + index)
        s = "sk" if keys else "sq"
        if len(self.arrays[slot.position].shape) > 2 and len(self.sizes.batch) > 1:
            return self.load(slot, *self.per_batch(name, slot, dtypes, {s: (tokens,)}), index)
        shapes = {f"[{s}]": (tokens,), f"[1, {s}]": (1, tokens), f"[b, {s}]": (self.sizes.b, tokens)}
        self.check(name, slot, dtypes, shapes)
        return self.load(slot, *(expr.b, index)[-len(self.arrays[slot.position].shape) :])
