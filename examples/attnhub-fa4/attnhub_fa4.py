"""FlashAttention-4 on Hopper as the attnhub backend "fa4". It is imported only once a call is bound to it."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from typing import Any

from attnhub.plugin import (
    Array,
    Backend,
    Backward,
    Candidate,
    Capabilities,
    Forward,
    Gradients,
    Problem,
    estimate,
    hookimpl,
)

# Its masks put the last query at the last key, so "align_start" is absent. So are "packed" and "lengths": it trusts
# offsets and leaves unused rows unwritten, where attnhub promises NaN for a bad offset and 0 for padding. It takes each
# row's maximum before scaling, which rules out "nonpositive_scale".
_FORWARD = Capabilities(
    passes={"forward"},
    frameworks={"torch"},
    platforms={"cuda"},
    archs=[90],
    dtypes={"float16", "bfloat16"},
    features={"grouped_heads", "causal", "window", "align_end", "lse", "deterministic"},
    head_sizes=[64, 96, 128, 192, 256],
    sizes={"b": range(2**16), "hq": range(2**16)},  # axes of its grid
    packages={"flash_attn.cute": "pip install flash-attn-4"},
)
# dq is summed by atomic adds, in any order.
_BACKWARD = dataclasses.replace(
    _FORWARD, passes={"backward"}, features={"grouped_heads", "causal", "window", "align_end", "lse_gradient"}
)
_TILE = 128


class FlashAttention4(Backend):
    name = "fa4"
    api_version = 1
    capabilities = (_FORWARD, _BACKWARD)
    version = next((found.version for found in importlib.metadata.distributions(name="flash-attn-4")), "")

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        # A block pays for whole tiles, and for about two more in starting and ending.
        rows, keys = problem.sq * problem.group, problem.keys_per_query
        useful = min(rows / _TILE, 1) * keys / (keys + 2 * _TILE)
        return [Candidate(None, estimate(problem, efficiency=max(0.8 * useful, 0.1)))]

    def forward(self, problem: Problem, config: None) -> Forward:
        from flash_attn.cute import flash_attn_func

        window, lse_wanted = problem.window or (None, None), "lse" in problem.features

        def run(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array | None]:
            inputs = (_as_bshd(x, problem) for x in (q, k, v))
            out, lse = flash_attn_func(*inputs, softmax_scale=problem.scale, window_size=window, return_lse=lse_wanted)
            return _turn(out, problem).contiguous(), lse

        return run

    def backward(self, problem: Problem, config: None) -> Backward:
        from flash_attn.cute.interface import _flash_attn_bwd

        left, right = problem.window or (None, None)
        options: dict[str, Any] = {"softmax_scale": problem.scale, "window_size_left": left, "window_size_right": right}

        def run(
            q: Array, k: Array, v: Array, arrays: Sequence[Array], out: Array, lse: Array, dout: Array, dlse: Array
        ) -> Gradients:
            inputs = (_as_bshd(x, problem) for x in (q, k, v, out, dout))
            return Gradients(*(_turn(x, problem) for x in _flash_attn_bwd(*inputs, lse, dlse=dlse, **options)))

        return run


def _turn(x: Array, problem: Problem) -> Array:
    return x.transpose(1, 2) if problem.layout == "bhsd" else x


def _as_bshd(x: Array, problem: Problem) -> Array:
    """An expanded axis is copied, since the kernels' bulk loads need real strides."""
    x = _turn(x.detach(), problem)
    return x.contiguous() if 0 in x.stride() else x


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [FlashAttention4()]
