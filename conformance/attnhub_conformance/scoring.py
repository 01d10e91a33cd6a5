"""The score function, the bias and dropout: the contract's formulas, written out in numpy."""

import math
from typing import Any

import numpy as np

from attnhub_conformance.arithmetic import Bounded, Ops, Real, real
from attnhub_conformance.arrays import contents
from attnhub_conformance.call import Array, Key
from attnhub_conformance.dtypes import Floats
from attnhub_conformance.grid import Grid

CAPPED = "s"  # names the input of a score function among its slopes


def scored(grid: Grid, capped: Bounded, ops: Ops) -> Real:
    """The scores after the score function and the bias. A hidden one is -inf."""
    call, s = grid.call, Real.input(CAPPED, capped)
    with np.errstate(all="ignore"):
        if call.score:
            first: Any = call.score.args[0]
            if call.score.kind == "alibi":
                s -= grid.read(first, grid.h, name="score.0") * abs(grid.p - grid.r)
            else:
                s = real(grid.custom(ops, first, call.score.args[1:], s))
        if call.bias:
            bias = grid.per_pair(call.bias, "bias")
            hides = (bias <= -1e8) | ((bias == np.finfo(np.float16).min) & (call.bias.dtype == "float16"))
            s = ops.where(hides, -math.inf, s + bias)
    return s


def dropout_factors(grid: Grid) -> Floats:
    """What multiplies each weight: 0, or 1 / (1 - rate)."""
    if not (dropout := grid.call.dropout):
        return np.ones(())
    given = dropout.seed
    assert given is not None
    seed = int(contents(given)) if isinstance(given, Array) else given.seed if isinstance(given, Key) else given
    state: Any = np.ones(1, np.uint32)
    for word in (seed % 2**32, (seed >> 32) % 2**32, grid.b, grid.h, grid.p, grid.r):
        state = state ^ np.atleast_1d(word).astype(np.uint32) * np.uint32(0x9E3779B9)
        state = (state ^ state >> 16) * np.uint32(0x7FEB352D)
        state = (state ^ state >> 15) * np.uint32(0x846CA68B)
        state ^= state >> 16
    kept = state.view(np.int32).astype(np.int64) + 2**31 >= round(dropout.rate * 2**32)
    return np.asarray(kept / (1 - dropout.rate))
