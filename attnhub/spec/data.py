"""Turns a call's numbers and arrays into expressions that read them at run time, checking each as it goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attnhub.errors import SpecError
from attnhub.spec import expr
from attnhub.spec.arguments import FLOAT_DTYPES, MAX_POSITION
from attnhub.spec.expr import Expr, Kind
from attnhub.spec.problem import ArrayInfo, Condition

INDEX_DTYPES = ("int32", "int64")
INTEGER_DTYPES = ("int8", "uint8", "int16", *INDEX_DTYPES)


class Slot(NamedTuple):
    """Stands in a Spec for the array at this position."""

    position: int


class Sizes(NamedTuple):
    layout: str
    b: int
    sq: int
    sk: int
    hq: int
    hk: int
    d: int
    d_v: int


class Data:
    def __init__(self, sizes: Sizes, arrays: Sequence[ArrayInfo]) -> None:
        self.sizes = sizes
        self.arrays = tuple(arrays)
        self.names = [""] * len(arrays)
        self.numbers: list[int] = []
        self.conditions: list[Condition] = []

    def number(self, value: int) -> Expr:
        """A size past 2^30 covers every token, and so does 2^30, which keeps the arithmetic within 32 bits."""
        self.numbers.append(min(value, MAX_POSITION))
        return expr.node("number", "int", len(self.numbers) - 1)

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
        kind: Kind = "bool" if info.dtype == "bool" else "float" if info.dtype in FLOAT_DTYPES else "int"
        clamped = (expr.clamp(at, 0, self.number(size - 1)) for at, size in zip(indices, info.shape, strict=True))
        return expr.node("load", kind, slot.position, *clamped)

    def require(self, holds: Expr, message: str, *values: Expr) -> None:
        """Checks at once what reads only numbers. What reads an array is left for each run."""
        if any(part.op == "load" for part in expr.walk([holds])):
            self.conditions.append(Condition(holds, message, values))
            return
        met, *found = expr.evaluate([holds, *values], expr.PYTHON | {"number": self.numbers.__getitem__}, {})
        if not met:
            raise SpecError(message.format(*found))

    def check_per_sequence(self, name: str, value: int | Slot | None) -> None:
        if isinstance(value, Slot):
            self.check(name, value, INDEX_DTYPES, {"a 0-d array": (), "[1]": (1,), "[b]": (self.sizes.b,)})

    def per_sequence(self, name: str, value: int | Slot, least: int, most: int | None = None) -> Expr:
        """An integer, or an array with one for all sequences or one for each. An integer's range is checked before."""
        if not isinstance(value, Slot):
            return self.number(value)
        self.check_per_sequence(name, value)
        given = self.load(value, *[expr.b] * len(self.arrays[value.position].shape))
        self.require(given >= least, f"{name} must be at least {least}, got {{}}.", given)
        if most is not None:
            self.require(given <= most, f"{name} must be at most {most}, got {{}}.", given)
        return expr.clamp(given, least, MAX_POSITION)

    def per_token(self, name: str, slot: Slot, dtypes: Sequence[str], *, keys: bool) -> Expr:
        """An array with an entry for each query, or each key."""
        tokens, start, index = (self.sizes.sk, expr.kv_start, expr.j) if keys else (self.sizes.sq, expr.q_start, expr.i)
        if self.sizes.layout == "packed":
            self.check(name, slot, dtypes, {"[total_k]" if keys else "[total]": (tokens,)})
            return self.load(slot, start + index)
        s = "sk" if keys else "sq"
        shapes = {f"[{s}]": (tokens,), f"[1, {s}]": (1, tokens), f"[b, {s}]": (self.sizes.b, tokens)}
        self.check(name, slot, dtypes, shapes)
        return self.load(slot, *(expr.b, index)[-len(self.arrays[slot.position].shape) :])
