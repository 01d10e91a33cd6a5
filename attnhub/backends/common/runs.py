"""A bound program as a backend's forward or backward function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from attnhub.plugin import (
    Array,
    Backward,
    Forward,
    Gradients,
)

Run: TypeAlias = Callable[[Sequence[Array]], list[Array | None]]  # a program, from its inputs to its results


def as_forward(run: Run) -> Forward:
    """For a program from (q, k, v, *arrays) to (out, lse)."""

    def forward(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array | None]:
        out, lse = run((q, k, v, *arrays))
        return out, lse

    return forward


def as_backward(run: Run) -> Backward:
    """For one from (q, k, v, *arrays, out, lse, dout, dlse) to the fields of `Gradients`, flat."""

    def backward(
        q: Array, k: Array, v: Array, arrays: Sequence[Array], out: Array, lse: Array, dout: Array, dlse: Array | None
    ) -> Gradients:
        # lse stands in for a dlse that the program does not read.
        dq, dk, dv, dsinks, *darrays = run((q, k, v, *arrays, out, lse, dout, lse if dlse is None else dlse))
        return Gradients(dq, dk, dv, dsinks, tuple(darrays))

    return backward
