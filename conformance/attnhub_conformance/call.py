"""One attention call as plain data, whose repr is the Python that rebuilds it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from attnhub_conformance.dtypes import FP8

Layout = Literal["bshd", "bhsd", "packed"]
Loss = Literal["out", "lse", "both"] | None
View = Literal[
    "transposed", "mirrored", "expanded", "scalar", "stepped", "shifted", "padded", "fused", "interleaved", "far"
]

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
    """An array in a spec: 0-d for a bare number, else `values`, each `repeats` times, in `rows` or a `shape`."""

    values: float | tuple[float, ...]
    dtype: str = "int32"
    repeats: tuple[int, ...] | None = None
    rows: int | None = None
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, repr=False)
class Noise(Record):
    """An array in a spec, drawn evenly from [low, high).

    Each square of `patch` entries a side on the last two axes is then left so, or set to one of `fills`.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: int = -3
    high: int = 3
    fills: tuple[float, ...] = ()
    patch: int = 1
    seed: int = 0


@dataclass(frozen=True, repr=False)
class Key(Record):
    """`jax.random.key(seed)`."""

    seed: int


@dataclass(frozen=True, repr=False)
class Dropout(Record):
    rate: float
    seed: Array | Key | int | None = None


@dataclass(frozen=True, repr=False)
class Scales(Record):
    q: Array | Noise | float | None = None
    k: Array | Noise | float | None = None
    v: Array | Noise | float | None = None
    out: Array | Noise | float | None = None


@dataclass(frozen=True, repr=False)
class Pages(Record):
    """Pools with a page for every entry of the table, and `spare` more."""

    size: int
    order: Literal["bshd", "bhsd"] = "bshd"
    spare: int = 2
    numbers: tuple[int, ...] | None = None  # of the pages in use, in the table's order; by default, shuffled
    freed: bool = False  # the pages wholly behind a sequence's windows are unused storage


@dataclass(frozen=True, repr=False)
class Term:
    """A function of attnhub's with its positional arguments. That of "custom" is a name in `functions.py`."""

    kind: str
    args: tuple[Mask | Argument, ...] = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({', '.join(map(repr, (self.kind, *self.args)))})"

    def arrays(self, path: str) -> Iterator[tuple[str, Array | Noise]]:
        """Every array in the tree, named by the argument positions that lead to it."""
        for position, arg in enumerate(self.args):
            if isinstance(arg, Mask):
                yield from arg.arrays(f"{path}.{position}")
            elif isinstance(arg, Array | Noise):
                yield f"{path}.{position}", arg


class Mask(Term):
    """A function of `attnhub.masks`, or one of "&", "|" and "~"."""

    def __and__(self, other: Mask) -> Mask:
        return Mask("&", (self, other))

    def __or__(self, other: Mask) -> Mask:
        return Mask("|", (self, other))

    def __invert__(self) -> Mask:
        return Mask("~", (self,))

    def __repr__(self) -> str:
        if self.kind == "~":
            return f"~{self.args[0]!r}"
        return f"({self.args[0]!r} {self.kind} {self.args[1]!r})" if self.kind in ("&", "|") else super().__repr__()


class Score(Term):
    """A function of `attnhub.scores`."""


Argument = Array | Noise | str | float | tuple[int, ...] | None


def mask(kind: str, *args: Argument) -> Mask:
    return Mask(kind, args)


def score(kind: str, *args: Argument) -> Score:
    return Score(kind, args)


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
    first: tuple[float, float] | None = None  # k[0] and v[0], where they differ from the rest


@dataclass(frozen=True, repr=False)
class OneHot(Record):
    """q = k = 0 and v[j] is the j-th unit vector, so that out is a picture of the mask."""


@dataclass(frozen=True, repr=False)
class Call(Record):
    """Sizes, spec and contents of one call. Under "packed", `sq` and `sk` count all tokens and `b` is unused.

    With `pages`, `layout` is q's alone, and each of the `b` sequences has room for `sk` keys, a whole number of pages.
    """

    sq: int
    sk: int
    b: int = 1
    batch: tuple[int, ...] | None = None  # leading axes that hold the b sequences, if other than one
    hk: int = 1
    group: int = 1
    d: int = 64
    d_v: int | None = None
    dtype: str = "float16"
    kv_dtype: str | None = None
    latent: bool = False  # v is a view of k's first d_v dims

    layout: Layout = "bshd"
    pages: Pages | None = None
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
    score: Score | None = None
    bias: Array | Noise | None = None
    dropout: Dropout | None = None
    scales: Scales | None = None
    out_dtype: str | None = None
    deterministic: bool = False

    values: Normal | Ramp | OneHot = Normal()
    unused: str = "nan"  # what storage outside every sequence holds, as `float` reads it
    loss: Loss = "out"  # which results receive a cotangent; None asks for out alone, as inference does
    frozen: bool = False  # the score's arrays and the bias get no gradients
    views: tuple[tuple[str, View], ...] = ()  # how named arrays lie in memory, where the framework has strides

    @property
    def hq(self) -> int:
        return self.hk * self.group

    @property
    def batch_axes(self) -> tuple[int, ...]:
        return (self.b,) if self.batch is None else self.batch

    @property
    def value_size(self) -> int:
        return self.d_v or self.d

    @property
    def key_dtype(self) -> str:
        return self.kv_dtype or self.dtype

    @property
    def usual_result_dtype(self) -> str:
        return "bfloat16" if self.dtype == FP8 else self.dtype

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or self.usual_result_dtype

    @property
    def packed_keys(self) -> bool:
        return self.layout == "packed" and not self.pages

    @property
    def has_gradients(self) -> bool:
        return not (self.pages or self.scales or FP8 in (self.key_dtype, self.result_dtype))

    @property
    def lse_dtype(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def has_dlse(self) -> bool:
        return self.loss in ("lse", "both")

    @property
    def multiplier(self) -> float:
        return 1 / math.sqrt(self.d) if self.scale is None else self.scale

    def spec_arrays(self) -> dict[str, Array | Noise]:
        """The arrays that the spec holds, by name."""
        arrays: dict[str, Array | Noise] = {}
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Array | Noise):
                arrays[field.name] = value
            elif isinstance(value, Term):
                arrays.update(value.arrays(field.name))
            elif isinstance(value, Dropout) and isinstance(value.seed, Array):
                arrays["seed"] = value.seed
            elif isinstance(value, Scales):
                arrays |= {f"scales.{name}": x for name, x in vars(value).items() if isinstance(x, Array | Noise)}
            elif field.name in LAYOUT_ARRAYS and value is not None:
                arrays[field.name] = Array(value, self.index_dtype)
        return arrays

    def learned(self) -> dict[str, Array | Noise]:
        """The arrays whose gradients are taken besides those of q, k, v and sinks: the score's, then the bias."""
        arrays = {} if self.frozen else self.spec_arrays()
        return {name: x for name, x in arrays.items() if name.startswith(("score", "bias")) and "float" in x.dtype}

    def structure(self) -> tuple[object, ...]:
        """What kernels are compiled for: everything but sizes that vary at run time, numbers and contents."""
        arrays = tuple((name, array.dtype) for name, array in self.spec_arrays().items())
        features = (self.align == "end", bool(self.softcap), self.result_dtype, self.deterministic, self.has_dlse)
        spread = tuple(size == 1 for size in self.bias.shape or ()) if self.bias else None
        terms = (_outline(self.mask), _outline(self.score), spread, self.frozen, bool(self.dropout))
        inference = (self.key_dtype, self.pages and self.pages.size, bool(self.scales))
        return (self.dtype, self.d, self.value_size, self.group, terms, arrays, features, inference)


def _outline(node: object) -> object:
    if not isinstance(node, Term):
        return node if isinstance(node, str) else len(node) if isinstance(node, tuple) else type(node).__name__
    return node.kind, *map(_outline, node.args)
