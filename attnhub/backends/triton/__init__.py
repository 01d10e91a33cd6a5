"""Our Triton kernels. This file declares them, and imports Triton only once one is asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from attnhub.plugin import FEATURES, Backend, Backward, Candidate, Capabilities, Feature, Forward, Problem, hookimpl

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
_EITHER: tuple[Feature, ...] = ("scattered_gradients", "deterministic")


class Triton(Backend):
    name = "triton"
    api_version = 1
    symbolic_sizes = True
    # Scattered gradients are added with atomics, in no fixed order. All else is deterministic.
    capabilities = tuple(
        dataclasses.replace(declared, features=FEATURES - {left_out})
        for declared in (_FROM_TORCH, _FROM_JAX, _INTERPRETED)
        for left_out in _EITHER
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
