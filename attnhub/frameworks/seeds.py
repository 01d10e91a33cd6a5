"""Puts an array in the place of a spec's dropout seed, so that a new seed is never a new call."""

from __future__ import annotations

from collections.abc import Callable

from attnhub.spec.record import Array, rebuild
from attnhub.spec.spec import Spec

DROPOUT = 1 + list(Spec().fields()).index("dropout")  # its place in `Spec.key`. No later field holds an array.


def seeded(spec: Spec, to_array: Callable[[int | Array | None], Array]) -> Spec:
    if spec.key[DROPOUT] is None:
        return spec
    kind, rate, seed = spec.key[DROPOUT]
    *others, seed = spec.arrays if seed is ... else (*spec.arrays, seed)
    key = (*spec.key[:DROPOUT], (kind, rate, ...), *spec.key[DROPOUT + 1 :])
    result: Spec = rebuild(key, (*others, to_array(seed)))
    return result
