"""Turns any number of leading batch axes into the one that backends see, and back."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from attnhub.errors import SpecError
from attnhub.spec.layouts import Packed, is_paged
from attnhub.spec.record import Array, is_array
from attnhub.spec.spec import Spec

Batch = tuple[int, ...] | None  # the caller's leading axes; None for one, and under Packed and Paged


class Flat(NamedTuple):
    spec: Spec
    q: Array
    k: Array
    v: Array


def batch_of(spec: Spec, q: Array) -> Batch:
    if q.ndim == 4 or spec.key[1][0] is Packed or is_paged(spec.key) or q.ndim < 3:
        return None
    return tuple(q.shape[:-3])


def flatten_call(batch: Batch, spec: Spec, q: Array, k: Array, v: Array) -> Flat:
    if batch is None:
        return Flat(spec, q, k, v)
    lengths = spec.key[1].count(...) if type(spec.key[1]) is tuple else 0  # The layout's arrays come first.
    arrays = [x.reshape(-1) if slot < lengths and x.shape == batch else x for slot, x in enumerate(spec.arrays)]
    return Flat(spec.with_arrays(arrays), flatten(batch, "q", q), flatten(batch, "k", k), flatten(batch, "v", v))


def flatten(batch: Batch, name: str, x: Array, trailing: int = 3) -> Array:
    if batch is None or not is_array(x):
        return x
    if x.ndim != len(batch) + trailing or x.shape[:-trailing] != batch:
        raise SpecError(f"{name} has shape {list(x.shape)}. Use q's batch axes, {list(batch)}, and {trailing} more.")
    return x.reshape((math.prod(batch), *x.shape[-trailing:]))


def copied_by_flattening(batch: Batch, **inputs: Array) -> tuple[str, ...]:
    """Those whose batch axes have no common stride. JAX's arrays have none at all."""

    def is_view(x: Array) -> bool:
        axes = [(size, stride) for size, stride in zip(batch or (), x.stride(), strict=False) if size > 1]
        return 0 in x.shape or all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))

    return tuple(name for name, x in inputs.items() if hasattr(x, "stride") and not is_view(x))


def restore(batch: Batch, x: Array | None) -> Array:
    return x if batch is None or x is None else x.reshape((*batch, *x.shape[1:]))
