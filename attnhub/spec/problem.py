"""A checked call, without its arrays: all that a backend is told."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from attnhub.spec import expr
from attnhub.spec.arguments import FP8
from attnhub.spec.expr import Expr
from attnhub.spec.ranges import key_ranges
from attnhub.spec.symbolic import typical

Pass: TypeAlias = Literal["forward", "backward"]
Feature: TypeAlias = Literal[
    "packed",  # the Packed layout
    "lengths",  # lengths or kv_lengths
    "grouped_heads",  # hq != hk
    "unequal_head_sizes",  # d != d_v
    "causal",  # the mask is `Problem.window`, and that is (None, 0)
    "window",  # the mask is any other `Problem.window`
    "any_mask",  # any other mask
    "align_start",  # the mask reads query positions, the two alignments could differ, and the spec chose this one
    "align_end",
    "offsets",  # the mask reads q_offset or kv_offset
    "nonpositive_scale",
    "score",  # a score function
    "bias",
    "dropout",
    "array_gradients",  # `Problem.differentiated` is not empty
    "scattered_gradients",  # and holds more than a bias with an entry for each (i, j)
    "softcap",
    "sinks",
    "out_dtype",  # other than q's, or for an fp8 q other than bfloat16
    "lse",  # the forward pass must return lse, for the caller or for the backward pass
    "lse_gradient",  # the backward pass may be given dlse
    "deterministic",
    "paged",  # the Paged layout, which has "lengths" too, and "packed" if its queries are
    "strided_pages",  # and a pool that does not keep `Problem`'s promise of strides and alignment
    "scales",
    "fp8_cache",  # k and v are fp8 under a 16-bit q
    "fp8_out",  # which saturates
]
# These have no backward pass, and nor has an fp8 q.
INFERENCE_FEATURES: frozenset[Feature] = frozenset({"paged", "strided_pages", "scales", "fp8_cache", "fp8_out"})
FEATURES: frozenset[Feature] = frozenset(get_args(Feature)) - INFERENCE_FEATURES

ITEM_SIZES = {"bool": 1, "int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8}
ITEM_SIZES |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, FP8: 1}


class ArrayInfo(NamedTuple):
    """An array's shape, dtype name, strides in elements, and whether its data starts on a multiple of 16 bytes."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    aligned: bool = True

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: str) -> ArrayInfo:
        return cls(shape, dtype, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def canonical(self) -> ArrayInfo:
        """With stride 0 for an axis of size 1, to which frameworks give any stride at all."""
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self._replace(strides=strides)

    def readable(self, *, on_gpu: bool) -> bool:
        """Whether q, k, v or dout keeps the promise that `Problem` makes of strides and alignment."""
        if 0 in self.shape or not self.shape:
            return True
        if self.strides[-1] != 1 and self.shape[-1] != 1:
            return False
        if not on_gpu:
            return True
        unit = math.gcd(self.shape[-1], 16 // ITEM_SIZES.get(self.dtype, 1))
        strides = (stride for size, stride in zip(self.shape[:-1], self.strides, strict=False) if size > 1)
        return self.aligned and all(stride % unit == 0 for stride in strides)


class Device(NamedTuple):
    platform: str  # "cpu", "cuda", "rocm", "mps", "tpu", ...
    name: str = ""  # the model, such as "NVIDIA H100 80GB HBM3"
    arch: str = ""  # "sm90", "gfx942", ...
    cores: int = 1  # multiprocessors
    ordinal: int = 0

    @property
    def is_gpu(self) -> bool:
        """One of NVIDIA's or AMD's."""
        return self.platform in ("cuda", "rocm")


def pools_readable(device: Device, *pools: ArrayInfo) -> bool:
    return all(pool.readable(on_gpu=device.is_gpu) for pool in pools)


class Sequences(NamedTuple):
    """Each sequence's place in storage, as expressions of b. They stay in bounds whatever the arrays hold."""

    q_start: Expr
    q_len: Expr
    kv_start: Expr
    kv_len: Expr
    faulty: Expr  # an offset, length or size was out of range: the sequence's out and lse must be NaN
    q_room: Expr = expr.lift(-1)  # the packed queries up to the next offset; -1 if the offsets are wrong, or absent

    @property
    def owns(self) -> Expr:
        """Whether query i counts as the sequence's, to be made NaN. Those before the first or after the last do not."""
        return expr.TRUE if self.q_room.op == "const" else (self.q_room < 0) | (expr.i >= 0) & (expr.i < self.q_room)


class Condition(NamedTuple):
    """What each sequence's array contents must meet. `Sequences.faulty` includes it, so backends need not read it."""

    holds: Expr
    message: str  # for when it does not, with a `{}` for each of `values`
    values: tuple[Expr, ...]


class Slots(NamedTuple):
    """Where the spec's own arrays stand in `Problem.arrays`. The keys' are the queries' where those serve both."""

    cu_seqlens: int | None
    cu_seqlens_k: int | None
    lengths: int | None
    kv_lengths: int | None
    sinks: int | None
    bias: int | None
    page_table: int | None


class Pages(NamedTuple):
    """k and v are pools of `total` pages, of `size` tokens each, stored in `order` with the pages in place of b.

    Only the table's entries for `keys_in_use` may be followed. A sequence with one of those outside the pool must come
    out NaN, which `Sequences.faulty` does not include.
    """

    order: str
    total: int
    size: int


class Scaling(NamedTuple):
    """Floats of any sign, which read b and h. Either may be `expr.ONE`."""

    products: Expr  # multiplies q . k, as `Problem.scale` does
    out: Expr


class Grid(NamedTuple):
    """The mask keeps only pairs that are near each other on a grid of tokens, so tiles may be blocks of the grid."""

    sizes: tuple[int, ...]
    radius: tuple[int, ...]
    queries: tuple[Expr, ...]  # the nodes of the mask that give a query's coordinates
    keys: tuple[Expr, ...]
    implied: Expr  # conditions of the mask that its others make true of any two tokens on the grid
    near: Expr  # all of its conditions that come from the grid


class Dropping(NamedTuple):
    keep: Expr  # reads what the mask may. The weights that it keeps are divided by 1 - rate
    rate: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """One call, checked.

    q, k, v and dout reach a backend with the strides given here. The last is always 1, and on a GPU the data starts on
    a multiple of 16 bytes and every other stride is a multiple of gcd(head size, 16 bytes). An axis of size 1 has
    stride 0. The spec's arrays have any strides, as do "strided_pages". In the backward pass, out, lse and dlse are
    contiguous.
    """

    framework: str  # "torch" or "jax"
    device: Device
    layout: str  # "bshd", "bhsd" or "packed". Under Paged, that of q alone
    batch: tuple[int, ...]  # the leading axes that the caller gave, which q, k and v have lost by now
    b: int
    sq: int  # under Packed, sq and sk count the tokens of all sequences
    sk: int  # under Paged, the keys that a row of the table has room for
    hq: int
    hk: int
    d: int
    d_v: int
    q: ArrayInfo
    k: ArrayInfo
    v: ArrayInfo
    out_dtype: str
    tf32: bool  # float32 products may round their operands to 10 bits of mantissa
    scale: float
    softcap: float | None
    sequences: Sequences
    mask: Expr | None  # reads b, h, i, j and the fields of `sequences`; padding is not part of it
    window: tuple[int | None, int | None] | None  # (left, right), if that is all the mask is
    grid: Grid | None
    most_keys: int | None  # that one query sees, where the mask says so and its ranges do not
    score: Expr | None  # reads s and what the mask may, and has the bias added. `expr.HIDDEN` hides the key
    dropout: Dropping | None
    arrays: tuple[ArrayInfo, ...]
    array_names: tuple[str, ...]
    numbers: tuple[int | float, ...]
    slots: Slots
    features: frozenset[Feature]
    pages: Pages | None = None
    scales: Scaling | None = None
    conditions: tuple[Condition, ...] = ()
    differentiable: tuple[int, ...] = ()  # the slots of the score's float arrays, read or not, then of the bias
    dout: ArrayInfo | None = None  # set for the backward pass
    differentiated: tuple[int, ...] = ()  # the arrays of `score` whose gradients that pass must return
    own_residuals: bool = False  # that pass's out and lse are this call's own, so cover no other keys

    @property
    def dtype(self) -> str:
        return self.q.dtype

    def with_strides(self, q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, arrays: Sequence[ArrayInfo]) -> Problem:
        """The same call on arrays that are stored another way."""
        stored = tuple(array.canonical() for array in arrays)
        features = self.features - {"strided_pages"}
        if self.pages and not pools_readable(self.device, k, v):
            features |= {"strided_pages"}
        return dataclasses.replace(
            self, q=q.canonical(), k=k.canonical(), v=v.canonical(), arrays=stored, features=features
        )

    @property
    def which(self) -> Pass:
        return "forward" if self.dout is None else "backward"

    @property
    def without_gradients(self) -> str:
        """What the call uses that has no backward pass, in words; empty if nothing."""
        uses = {"Paged": self.pages, "scales": self.scales, "fp8": FP8 in (self.k.dtype, self.out_dtype)}
        return " or ".join(name for name, used in uses.items() if used)

    @property
    def page_size(self) -> int:
        """0 unless it is paged."""
        return 0 if self.pages is None else self.pages.size

    @property
    def group(self) -> int:
        return self.hq // self.hk

    @property
    def out(self) -> ArrayInfo:
        return ArrayInfo.contiguous((*self.q.shape[:-1], self.d_v), self.out_dtype)

    @property
    def lse(self) -> ArrayInfo:
        shape = (self.hq, self.sq) if self.layout == "packed" else (self.b, self.hq, self.sq)
        return ArrayInfo.contiguous(shape, "float64" if self.dtype == "float64" else "float32")

    @property
    def empty(self) -> bool:
        return 0 in (self.b, self.sq, self.sk)

    @property
    def typical_lengths(self) -> tuple[int, int]:
        """The mean sequence's queries and keys, as far as shapes tell."""
        sequences = max(typical(self.b), 1) if self.layout == "packed" else 1
        keys = typical(self.sk) // sequences
        if self.pages is not None:
            keys = min(typical(self.sk), typical(self.pages.total * self.pages.size) // max(typical(self.b), 1))
        return max(typical(self.sq) // sequences, 1), max(keys, 1)

    @functools.cached_property
    def keys_per_query(self) -> float:
        """`keys_in_range`, or fewer if the mask has a limit of its own."""
        return min(self.keys_in_range, typical(self.most_keys) or self.keys_in_range)

    @functools.cached_property
    def keys_in_range(self) -> float:
        """An estimate of the mean number of keys in a query's range, from shapes and numbers alone."""
        q_len, kv_len = self.typical_lengths
        guesses = {"q_offset": kv_len - q_len, "kv_offset": 0, "prefix's n": 0}
        table: dict[str, Any] = expr.PYTHON | {
            "number": typical(self.numbers).__getitem__,
            "load": lambda slot, *_: guesses.get(self.array_names[slot], kv_len),
        }
        known = {"b": 0, "h": 0, "q_start": 0, "kv_start": 0, "q_len": q_len, "kv_len": kv_len}
        rows = {q_len * eighth // 8 for eighth in (1, 3, 5, 7)}
        bounds = key_ranges(self.mask)[:2]
        keys = float(kv_len)
        if all(part.op in table or part.op == "var" for part in expr.ordered(bounds)):
            ranges = [expr.evaluate(bounds, table, known | {"i": row}) for row in rows]
            keys = sum(max(stop - start, 0) for start, stop in ranges) / len(rows)
        return keys

    @property
    def flops(self) -> float:
        """An estimate of the matmul work that the pass cannot avoid."""
        queries = typical(self.sq * self.hq * (1 if self.layout == "packed" else self.b))
        width = self.d + self.d_v if self.which == "forward" else 3 * self.d + 2 * self.d_v
        return 2 * queries * self.keys_per_query * width

    @property
    def bytes_moved(self) -> int:
        """The bytes of the pass's large inputs and outputs."""
        q, k, v, out = (typical(math.prod(x.shape)) * ITEM_SIZES[x.dtype] for x in (self.q, self.k, self.v, self.out))
        if self.pages is not None:  # Of the pools, only the keys in sight are read.
            q_len, kv_len = self.typical_lengths
            share = typical(self.b) * min(int(self.keys_per_query) + q_len, kv_len)
            k, v = (x * share // max(typical(self.pages.total * self.pages.size), 1) for x in (k, v))
        return (q + k + v + out) * (1 if self.which == "forward" else 2)
