"""Checks a call before anything is sent, so that every rank raises and none waits for another."""

from __future__ import annotations

import functools
import operator

from attnhub.errors import SpecError, UnsupportedError
from attnhub.spec.arguments import FP8, dtype_name
from attnhub.spec.check import Context, check
from attnhub.spec.layouts import Dense, Paged, is_bhsd
from attnhub.spec.problem import ArrayInfo, Device
from attnhub.spec.record import Array, Key, brief, rebuild
from attnhub.spec.spec import Spec

RELATIVE = ("causal", "window", "sliding_window")  # masks that read only the distance between query and key
ABSOLUTE = ("prefix", "chunks", "neighborhood")
PER_TOKEN = ("segments", "key_padding")
_FIELDS = ("layout", "mask", "align", "scale", "softcap", "sinks", "out_dtype", "deterministic")


def checked(spec: Spec, framework: str, ranks: int, q: Array, k: Array, v: Array) -> tuple[Spec, bool]:
    """The spec in "bshd", and whether it was in "bhsd"."""
    if type(spec) is not Spec:
        raise SpecError(f"The first argument must be an attnhub.Spec, such as Spec(), got {brief(spec)}.")
    layout = spec.layout
    refused = [name for name, value in spec.fields().items() if value is not None and name not in _FIELDS]
    if FP8 in (spec.out_dtype, *(dtype_name(x.dtype) for x in (q, k, v))):
        refused.append("fp8")
    if isinstance(layout, Paged):
        refused.append("Paged")
    elif not isinstance(layout, str) and (not isinstance(layout, Dense) or layout.arrays):
        refused.append("Packed or lengths (use masks.segments or masks.key_padding)")
    if spec.mask is not None:
        names = spec.mask.fold(lambda term: {term.key[1]}, {"&": operator.or_, "|": operator.or_, "~": set})
        refused += [f"masks.{name}" for name in sorted(names.difference(RELATIVE, ABSOLUTE, PER_TOKEN))]
    if refused:
        raise UnsupportedError(f"Context parallelism does not take {', '.join(refused)}.")
    swapped = is_bhsd(layout)
    if not q.ndim == k.ndim == v.ndim == 4 or not q.shape[1 + swapped] == k.shape[1 + swapped] > 0:
        raise SpecError(
            f"q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}. Under context parallelism each "
            "needs one batch axis, and the same tokens: at least one."
        )
    infos = tuple(ArrayInfo.contiguous(tuple(x.shape), dtype_name(x.dtype)) for x in (q, k, v, *spec.arrays))
    _check_whole(spec.key, framework, infos, 1 + swapped, ranks)
    return spec.replace(layout="bshd", align=None), swapped


@functools.lru_cache(maxsize=256)
def _check_whole(key: Key, framework: str, infos: tuple[ArrayInfo, ...], axis: int, ranks: int) -> None:
    shapes = (tuple(size * (ranks if n == axis else 1) for n, size in enumerate(x.shape)) for x in infos[:3])
    q, k, v = (ArrayInfo.contiguous(shape, x.dtype) for shape, x in zip(shapes, infos, strict=False))
    try:
        check(rebuild(key, infos[3:]), q, k, v, infos[3:], Context(framework, Device("cpu")))
    except SpecError as error:
        raise SpecError(f"For the whole sequence, of {ranks} x {infos[0].shape[axis]} tokens: {error}") from None
