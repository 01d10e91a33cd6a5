"""One attention call as plain data, whose repr is the Python that rebuilds it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

Layout = Literal["bshd", "bhsd", "packed"]
Loss = Literal["out", "lse", "both"] | None
View = Literal["transposed", "expanded", "scalar", "stepped", "shifted", "padded", "fused", "far"]

LAYOUT_ARRAYS = ("lengths", "kv_lengths", "cu_seqlens", "cu_seqlens_k")


@dataclass(frozen=True, repr=False)
class Record:
    """A frozen value whose repr leaves out the fields that are at their defaults."""

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        given = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclass(frozen=True, repr=False)
class Array(Record):
    """An array in a spec: 0-d for a bare number, else `values`, each `repeats` times, cut into `rows` if given."""

    values: float | tuple[float, ...]
    dtype: str = "int32"
    repeats: tuple[int, ...] | None = None
    rows: int | None = None


@dataclass(frozen=True, repr=False)
class Mask:
    """A function of `attnhub.masks`, or one of "&", "|" and "~", with its positional arguments."""

    kind: str
    args: tuple[Mask | Array | int | None, ...] = ()

    def __and__(self, other: Mask) -> Mask:
        return Mask("&", (self, other))

    def __or__(self, other: Mask) -> Mask:
        return Mask("|", (self, other))

    def __invert__(self) -> Mask:
        return Mask("~", (self,))

    def __repr__(self) -> str:
        if self.kind == "~":
            return f"~{self.args[0]!r}"
        if self.kind in ("&", "|"):
            return f"({self.args[0]!r} {self.kind} {self.args[1]!r})"
        return f"mask({', '.join(map(repr, (self.kind, *self.args)))})"

    def arrays(self, path: str = "mask") -> Iterator[tuple[str, Array]]:
        """Every array in the tree, named by the argument positions that lead to it."""
        for position, arg in enumerate(self.args):
            if isinstance(arg, Mask):
                yield from arg.arrays(f"{path}.{position}")
            elif isinstance(arg, Array):
                yield f"{path}.{position}", arg


def mask(kind: str, *args: Array | int | None) -> Mask:
    return Mask(kind, args)


@dataclass(frozen=True, repr=False)
class Normal(Record):
    """Seeded normal values. `gain` multiplies q, and so the logits; `mean` shifts v and dout."""

    seed: int = 0
    gain: float = 1.0
    mean: float = 0.0


@dataclass(frozen=True, repr=False)
class Ramp(Record):
    """Values that can be followed on paper. dout and dlse are 1.

    Every dim of v[j] is `v[j]`, by default j + 1, or the key head's number plus 1 under `by_head`. q and k are 0 but
    for dim `dim`, where q is `q` and k[j] is `k[j]`. A tuple shorter than the sequence repeats.
    """

    q: float = 0.0
    k: tuple[float, ...] = (0.0,)
    v: tuple[float, ...] | None = None
    dim: int = 0
    by_head: bool = False


@dataclass(frozen=True, repr=False)
class OneHot(Record):
    """q = k = 0 and v[j] is the j-th unit vector, so that out is a picture of the mask."""


@dataclass(frozen=True, repr=False)
class Call(Record):
    """Sizes, spec and contents of one call. Under "packed", `sq` and `sk` count all tokens and `b` is unused."""

    sq: int
    sk: int
    b: int = 1
    hk: int = 1
    group: int = 1
    d: int = 64
    d_v: int | None = None
    dtype: str = "float16"

    layout: Layout = "bshd"
    lengths: tuple[int, ...] | None = None
    kv_lengths: tuple[int, ...] | None = None
    cu_seqlens: tuple[int, ...] | None = None
    cu_seqlens_k: tuple[int, ...] | None = None
    index_dtype: str = "int32"

    mask: Mask | None = None
    align: Literal["start", "end"] | None = None
    q_offset: Array | int | None = None
    kv_offset: Array | int | None = None
    scale: float | None = None
    softcap: float | None = None
    sinks: Array | None = None
    out_dtype: str | None = None
    deterministic: bool = False

    values: Normal | Ramp | OneHot = Normal()
    unused: str = "nan"  # what storage outside every sequence holds, as `float` reads it
    loss: Loss = "out"  # which results receive a cotangent; None asks for out alone, as inference does
    views: tuple[tuple[str, View], ...] = ()  # how named arrays lie in memory, where the framework has strides

    @property
    def hq(self) -> int:
        return self.hk * self.group

    @property
    def value_size(self) -> int:
        return self.d_v or self.d

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or self.dtype

    @property
    def lse_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def has_dlse(self) -> bool:
        return self.loss in ("lse", "both")

    @property
    def multiplier(self) -> float:
        return 1 / math.sqrt(self.d) if self.scale is None else self.scale

    def spec_arrays(self) -> dict[str, Array]:
        """The arrays that the spec holds, by name."""
        arrays = dict(self.mask.arrays()) if self.mask else {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Array):
                arrays[field.name] = value
            elif field.name in LAYOUT_ARRAYS and value is not None:
                arrays[field.name] = Array(value, self.index_dtype)
        return arrays

    def structure(self) -> tuple[object, ...]:
        """What kernels are compiled for: everything but sizes that vary at run time, numbers and contents."""
        arrays = tuple((name, array.dtype) for name, array in self.spec_arrays().items())
        features = (self.align == "end", bool(self.softcap), self.result_dtype, self.deterministic, self.has_dlse)
        return (self.dtype, self.d, self.value_size, self.group, _outline(self.mask), arrays, features)


def _outline(node: Mask | Array | int | None) -> object:
    return (node.kind, *map(_outline, node.args)) if isinstance(node, Mask) else type(node).__name__
