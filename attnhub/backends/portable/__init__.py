"""All of the spec in blockwise array operations, linear in memory, on any device that torch or JAX drives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attnhub.backends.common.graphs import spread_of
from attnhub.backends.portable.ops import Ops
from attnhub.backends.portable.paged import PagedPass
from attnhub.backends.portable.passes import Passes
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
    estimate,
    hookimpl,
)


class Portable(Backend):
    name = "portable"
    api_version = 1
    capabilities = (
        Capabilities(dtypes={FP8, "float16", "bfloat16", "float32", "float64"}, features=FEATURES | INFERENCE_FEATURES),
    )

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        if problem.device.platform != "cpu":
            return [Candidate(None, estimate(problem, efficiency=0.02) * spread_of(problem))]
        # However short packed sequences are, each query meets a whole tile of keys.
        tiles = problem.sq * (1 + problem.hq * problem.d / 64) if problem.layout == "packed" else 0
        return [Candidate(None, estimate(problem, efficiency=0.3) + tiles)]

    def forward(self, problem: Problem, config: Any) -> Forward:
        return (PagedPass if problem.pages else Passes)(problem, _ops(problem)).forward

    def backward(self, problem: Problem, config: Any) -> Backward:
        return Passes(problem, _ops(problem)).backward


def _ops(problem: Problem) -> Ops:
    deterministic = "deterministic" in problem.features
    if problem.framework == "torch":
        from attnhub.backends.portable.torch_ops import TorchOps

        return TorchOps(problem.device, deterministic)
    from attnhub.backends.portable.jax_ops import JaxOps

    return JaxOps(problem.tf32, deterministic and problem.device.is_gpu)


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [Portable()]
