"""The frameworks' own fused attention, where it computes exactly this function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attnhub.plugin import Backend, Backward, Candidate, Capabilities, Forward, Problem, estimate, hookimpl

_TORCH_CPU = Capabilities(
    frameworks={"torch"},
    platforms={"cpu"},
    dtypes={"float16", "bfloat16", "float32", "float64"},
    features={"causal", "align_start", "grouped_heads", "lse", "deterministic"},
)


class Native(Backend):
    name = "native"
    api_version = 1
    capabilities = (_TORCH_CPU,)

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        return [Candidate(None, estimate(problem, efficiency=0.7))]

    def forward(self, problem: Problem, config: Any) -> Forward:
        from attnhub.backends.native import torch_cpu

        return torch_cpu.bind_forward(problem)

    def backward(self, problem: Problem, config: Any) -> Backward:
        from attnhub.backends.native import torch_cpu

        return torch_cpu.bind_backward(problem)


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [Native()]
