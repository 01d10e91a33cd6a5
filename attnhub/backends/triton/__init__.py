"""Our Triton kernels. This file declares them, and imports Triton only once one is asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from attnhub.plugin import (
    FEATURES,
    FP8,
    INFERENCE_FEATURES,
    Backend,
    Backward,
    Candidate,
    Capabilities,
    Forward,
    Problem,
    hookimpl,
)

_FROM_TORCH = Capabilities(
    frameworks={"torch"},
    platforms={"cuda", "rocm"},
    archs=range(80, 1000),
    dtypes={"float16", "bfloat16", "float32"},
    head_sizes=range(1, 257),
    packages={"triton": "pip install 'attnhub[triton]'"},
)
_FROM_JAX = dataclasses.replace(
    _FROM_TORCH,
    frameworks={"jax"},
    packages={**_FROM_TORCH.packages, "jax_triton": "pip install 'attnhub[jax-triton]'"},
)
_INTERPRETED = dataclasses.replace(_FROM_TORCH, frameworks={"torch", "jax"}, platforms={"cpu"}, interpreted=True)
_ALL = FEATURES | INFERENCE_FEATURES
_WITHOUT_FP8 = _ALL - {"fp8_cache", "fp8_out"}
_FORWARD = {"passes": {"forward"}, "head_sizes": range(1, 577)}
_KINDS: tuple[dict[str, Any], ...] = (
    # Scattered gradients are added with atomics, in no fixed order. All else is deterministic.
    {"features": _WITHOUT_FP8 - {"scattered_gradients"}},
    {"features": _WITHOUT_FP8 - {"deterministic"}},
    {**_FORWARD, "features": _WITHOUT_FP8, "dtypes": {"float16", "bfloat16"}},
    {**_FORWARD, "features": _ALL, "dtypes": {FP8, "float16", "bfloat16"}, "archs": range(89, 1000)},
    {"passes": {"forward"}, "features": _ALL, "dtypes": {"float32"}, "archs": range(89, 1000)},
)


class Triton(Backend):
    name = "triton"
    api_version = 1
    symbolic_sizes = True
    capabilities = tuple(
        dataclasses.replace(declared, **changes)
        for declared in (_FROM_TORCH, _FROM_JAX, _INTERPRETED)
        for changes in _KINDS
    )

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        from attnhub.backends.triton import configs

        return configs.candidates(problem)

    def forward(self, problem: Problem, config: Any) -> Forward:
        from attnhub.backends.triton import launcher

        return launcher.bind_forward(problem, config)

    def backward(self, problem: Problem, config: Any) -> Backward:
        from attnhub.backends.triton import launcher

        return launcher.bind_backward(problem, config)


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [Triton()]
