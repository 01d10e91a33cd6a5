"""Measures what a mask keeps in each cell of a picture, on the host and in bounded time and memory."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from attnhub.errors import SpecError
from attnhub.spec import arguments
from attnhub.spec.check import Context, check
from attnhub.spec.host import Host
from attnhub.spec.mask import Mask, Term
from attnhub.spec.picture import Picture
from attnhub.spec.problem import ArrayInfo, Device
from attnhub.spec.ranges import Ranges, key_ranges
from attnhub.spec.record import Array, is_array
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec

_SAMPLES = 1024  # on each axis
# How many of an array's axes follow the batch's. The first of three counts heads.
_TRAILING = {"segments": 1, "key_padding": 1, "blocks": 3, "selected": 3, "array": 3}


def show(mask: Mask, sq: int, sk: int, b: int, h: int, hq: int | None, **positions: Any) -> Picture:
    spec = Spec(mask=mask, **positions)
    sq, sk, b, h = (
        arguments.python_integer(f"show's {name}", value, least)
        for name, value, least in (("sq", sq, 1), ("sk", sk, 1), ("b", b, 0), ("h", h, 0))
    )
    batch, heads = _axes(spec, mask)
    batch = batch if math.prod(batch) != 1 else (*batch[:-1], b + 1)
    hq = max(heads, default=h + 1) if hq is None else arguments.python_integer("show's hq", hq, 1)
    for name, index, size in (("b", b, math.prod(batch)), ("h", h, hq)):
        if index >= size:
            raise SpecError(f"show's {name} is {index}. It must lie in [0, {size - 1}].")

    q, k = (
        ArrayInfo.contiguous((math.prod(batch), tokens, count, 1), "float32")
        for tokens, count in ((sq, hq), (sk, min(heads, default=hq)))
    )
    infos = [ArrayInfo.contiguous(tuple(x.shape), arguments.dtype_name(x.dtype)) for x in spec.arrays]
    problem = check(spec, q, k, k, infos, Context("numpy", Device("cpu"), batch=batch))
    read = [_to_numpy(x) for x in spec.arrays].__getitem__
    check_contents(problem, read)
    return Picture(sq, sk, functools.partial(_shares, Host(problem, read, b), key_ranges(problem.mask), h, sq, sk))


def _axes(spec: Spec, mask: Mask) -> tuple[tuple[int, ...], set[int]]:
    """The batch's shape and the counts of heads, as far as the arrays tell."""
    arrays: list[tuple[Array, int]] = [(x, 0) for x in (spec.q_offset, spec.kv_offset)]
    for term in mask.values():
        if isinstance(term, Term) and term.key[1] != "custom":
            arrays += [(x, _TRAILING.get(term.key[1], 0)) for x in term.arrays]
    shapes = [(tuple(x.shape), trailing) for x, trailing in arrays if is_array(x)]
    leading = [shape[: len(shape) - trailing] for shape, trailing in shapes if len(shape) > trailing]
    rank = max(map(len, leading), default=1)
    batch = tuple(max((shape[axis] for shape in leading if len(shape) == rank), default=1) for axis in range(rank))
    return batch, {shape[-3] for shape, trailing in shapes if len(shape) > trailing == 3} - {1}


def _to_numpy(x: Array) -> Any:
    if hasattr(x, "detach"):  # torch, whose bfloat16 numpy cannot read
        x = x.detach().cpu()
        x = x.float() if arguments.dtype_name(x.dtype) == "bfloat16" else x
    try:
        return np.asarray(x)
    except TypeError as error:
        raise SpecError("show cannot read an array that is being traced. Call it outside jit.") from error


def _shares(host: Host, ranges: Ranges, h: int, sq: int, sk: int, rows: int, columns: int) -> Any:
    """Each sampled query's range of keys is exact, so no window is too thin to show. The rest is sampled within it."""
    random = np.random.default_rng(0)
    firsts = np.arange(0, sk, columns)
    widths = np.minimum(sk - firsts, columns)
    per_row, per_column = (max(min(cell, _SAMPLES * cell // size), 1) for cell, size in ((rows, sq), (columns, sk)))
    shares = []
    for first in range(0, sq, rows):
        i, heights = _sample(np.array(first), np.array(min(sq - first, rows)), per_row, random)
        start, stop = host(ranges[:2], {"i": i[:, None]})
        start, stop = (
            np.broadcast_to(np.clip(x, firsts, firsts + widths), (len(i), len(firsts))) for x in (start, stop)
        )
        kept = np.maximum(stop - start, 0)
        if ranges.rest is not None:
            j, weights = _sample(start, kept, per_column, random)
            kept = (weights * host([ranges.rest], {"h": h, "i": i[:, None, None], "j": j})[0]).sum(-1)
        shares.append(heights @ kept / (heights.sum() * widths))
    return np.array(shares)


def _sample(start: Any, length: Any, count: int, random: np.random.Generator) -> tuple[Any, Any]:
    """Cuts each run into `count` parts, and gives a token from each with its size. Even steps would alias a stride."""
    edges = start[..., None] + length[..., None] * np.arange(count + 1) // count
    sizes = np.diff(edges)
    return (edges[..., :-1] + random.integers(np.maximum(sizes, 1))).astype(np.int32), sizes
