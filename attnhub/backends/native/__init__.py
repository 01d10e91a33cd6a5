"""The frameworks' own fused attention, where it computes exactly this function."""

from __future__ import annotations

import dataclasses
import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from attnhub.backends.common.widths import costed_width
from attnhub.plugin import Backend, Backward, Candidate, Capabilities, Forward, Problem, estimate, hookimpl

_CPU = Capabilities(
    frameworks={"torch"},
    platforms={"cpu"},
    dtypes={"float16", "bfloat16", "float32", "float64"},
    features={
        *("packed", "lengths", "paged", "strided_pages", "grouped_heads", "lse", "deterministic"),
        *("causal", "window", "any_mask", "align_start", "align_end", "offsets", "bias", "nonpositive_scale"),
    },
)

# Batch and heads are axes of the grid. cuDNN refuses one key, and has separate kernels for one query.
_GRID = range(2**16)
_FROM_TWO = range(2, 2**30 + 1)
_CUDNN_FORWARD = Capabilities(
    passes={"forward"},
    platforms={"cuda"},
    archs=(80, 86, 89, 90, 100),
    dtypes={"float16", "bfloat16"},
    features={"causal", "align_start", "grouped_heads", "lse"},
    head_sizes=range(8, 129, 8),
    sizes={"b": _GRID, "hq": _GRID, "sq": _FROM_TWO, "sk": _FROM_TWO},
)
# The backward pass scores a last tile's padding as 0, which makes gradients NaN once a row's lse is below -88:
# https://github.com/pytorch/pytorch/issues/196678, https://github.com/NVIDIA/cudnn-frontend/issues/1072
_WHOLE_TILES = range(128, 2**30 + 1, 128)
_CUDNN_BACKWARD = dataclasses.replace(
    _CUDNN_FORWARD,
    passes={"backward"},
    features={"causal", "grouped_heads"},
    sizes={"b": _GRID, "hq": _GRID, "sq": _WHOLE_TILES, "sk": _WHOLE_TILES},
)


class Native(Backend):
    name = "native"
    api_version = 1
    capabilities = (_CPU, _CUDNN_FORWARD, _CUDNN_BACKWARD)

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        ideal = estimate(problem, efficiency=0.7)
        return [
            Candidate(None, (_cpu_estimate if problem.device.platform == "cpu" else _cudnn_estimate)(problem, ideal))
        ]

    def compiles_per_shape(self, problem: Problem, config: Any) -> bool:
        return problem.device.platform == "cuda"  # cuDNN builds a plan for each.

    def forward(self, problem: Problem, config: Any) -> Forward:
        forward: Forward = _kernels(problem).bind_forward(problem)
        return forward

    def backward(self, problem: Problem, config: Any) -> Backward:
        backward: Backward = _kernels(problem).bind_backward(problem)
        return backward


def _cpu_estimate(p: Problem, ideal: float) -> float:
    """Sequences with lengths of their own each take a call of the kernel."""
    return ideal + (20 * (p.b - 1) if p.features & {"packed", "lengths"} else 0)


def _cudnn_estimate(p: Problem, ideal: float) -> float:
    """Its blocks take 128 x 128 tiles of one query head, one to a multiprocessor. An H100 shows 70% of that."""
    waves, longest = p.b * p.hq * math.ceil(p.sq / 128) / p.device.cores, math.ceil(p.sk / 128) + 1
    causal = "causal" in p.features
    steps = max(waves * (longest + 2) / 2, longest) + longest / 4 if causal else math.ceil(waves) * longest
    step = 2 * 128 * 128 * costed_width(p) * (1 if p.which == "forward" else 2.5) / 6e6
    main = math.pow(ideal, 0.3) * math.pow((5 + steps * step) / 0.7, 0.7)
    if p.which == "forward":
        return main
    # Further kernels take delta, zero and narrow a float32 dq, and sum dk and dv over each group of heads.
    extra_bytes = p.b * p.hq * (14 * p.sq * p.d + 4 * p.sk * (p.d + p.d_v) * (p.group > 1))
    return main + 8 + extra_bytes / (2.3e4 * p.device.cores)


def _kernels(problem: Problem) -> ModuleType:
    library = "cpu" if problem.device.platform == "cpu" else "cudnn"
    return importlib.import_module(f"{__name__}.{problem.framework}_{library}")


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [Native()]
