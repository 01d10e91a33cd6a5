"""Multipliers for quantised inputs and outputs."""

from __future__ import annotations

from attnhub.spec import arguments, expr
from attnhub.spec.arguments import FLOAT_DTYPES
from attnhub.spec.data import Data, Slot
from attnhub.spec.expr import Expr
from attnhub.spec.problem import Scaling
from attnhub.spec.record import Array, Field, Record, is_array


class Scales(Record):
    """What q, k and v are multiplied by as they are read, and out as it is written.

    Each is a number, or a float array that is 0-d, `[hk]` or `[b, hk]`. Those of q and out may count query heads.
    """

    __slots__ = ()
    q = Field[float | Array | None]()
    k = Field[float | Array | None]()
    v = Field[float | Array | None]()
    out = Field[float | Array | None]()

    def __init__(
        self,
        *,
        q: float | Array | None = None,
        k: float | Array | None = None,
        v: float | Array | None = None,
        out: float | Array | None = None,
    ) -> None:
        self._pack(_checked("q", q), _checked("k", k), _checked("v", v), _checked("out", out))


def _checked(name: str, value: float | Array | None) -> float | Array | None:
    """Dynamo cannot ask a symbolic number whether it is an array."""
    if value is None or (not isinstance(value, (int, float)) and is_array(value)):
        return value
    return arguments.finite(f"scales.{name}", value)


def lower(scales: Scales, data: Data) -> Scaling:
    q, k, v, out = (_factor(name, given, data) for name, given in scales.fields().items())
    return Scaling(q * k, v * out)


def _factor(name: str, given: float | Slot | None, data: Data) -> Expr:
    if not isinstance(given, Slot):
        return expr.ONE if given is None else data.exact(given)
    sizes, shape, label = data.sizes, data.arrays[given.position].shape, f"scales.{name}"
    if not shape:
        data.check(label, given, FLOAT_DTYPES, {"": ()})
        return data.load(given)
    heads = {"hq or hk": (sizes.hq, sizes.hk, 1)} if name in ("q", "out") else {"hk": (sizes.hk, 1)}
    return data.load(given, *data.per_batch(label, given, FLOAT_DTYPES, heads), data.head_among(shape[-1]))
