"""Joins the results of attention over disjoint sets of keys."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, TypeVar

from attnhub.errors import SpecError
from attnhub.frameworks.arrays import cast, namespace_of
from attnhub.spec.arguments import FLOAT_DTYPES, choice, dtype_name
from attnhub.spec.layouts import ORDERS, Dense, Layout, Packed, Paged, is_bhsd
from attnhub.spec.record import Array

A = TypeVar("A")


def merge(outs: Iterable[A], lses: Iterable[A], *, layout: Layout = "bshd") -> tuple[A, A]:
    """The out and lse of attention over all the keys, from those of the same queries over disjoint parts of them.

    It is differentiable in every out and lse. Sinks belong in one part only.

    Args:
        outs: each part's out. The result has the dtype that they promote to.
        lses: each part's lse.
        layout: that of the parts' Spec.
    """
    if not isinstance(layout, (Dense, Packed, Paged)):
        choice("layout", layout, ORDERS)
    heads_first = is_bhsd(layout)
    parts: list[Any] = list(outs)
    logs: list[Any] = list(lses)
    xp = _check(parts, logs, heads_first)

    top, dtype = logs[0], parts[0].dtype
    for out, lse in zip(parts[1:], logs[1:], strict=True):
        top, dtype = xp.maximum(top, lse), xp.promote_types(dtype, out.dtype)
    empty = top == -math.inf
    shift = xp.where(empty, 0, top)  # No part sees a key: -inf minus -inf is NaN, and so would the gradients be.
    weights = [xp.exp(lse - shift) for lse in logs]
    total = xp.where(empty, 1, sum(weights[1:], weights[0]))
    shares = [weight / total for weight in weights]
    terms = [out * (x if heads_first else x.swapaxes(-1, -2))[..., None] for out, x in zip(parts, shares, strict=True)]
    return cast(sum(terms[1:], terms[0]), dtype), xp.where(empty, -math.inf, shift + xp.log(total))


def _check(outs: list[Array], lses: list[Array], heads_first: bool) -> Any:
    if not outs or len(outs) != len(lses):
        raise SpecError(f"merge needs at least one out, and an lse for each: got {len(outs)} and {len(lses)}.")
    named = {f"{name}[{n}]": x for name, arrays in (("outs", outs), ("lses", lses)) for n, x in enumerate(arrays)}
    xp, shape = namespace_of(**named), list(outs[0].shape)
    if len(shape) < 3:
        raise SpecError(f"outs[0] has shape {shape}. It needs axes for tokens, heads and the head size.")
    rows = shape[:-1] if heads_first else [*shape[:-3], shape[-2], shape[-3]]
    for name, x in named.items():
        wanted, dtypes = (shape, FLOAT_DTYPES) if name.startswith("outs") else (rows, ("float32", "float64"))
        if list(x.shape) != wanted:
            raise SpecError(f"{name} has shape {list(x.shape)}. With this layout and outs[0] of {shape}, use {wanted}.")
        if dtype_name(x.dtype) not in dtypes:
            raise SpecError(f"{name} has dtype {dtype_name(x.dtype)}. Use {' or '.join(dtypes)}.")
    return xp
