"""Our kernels for Hopper, in CuTe DSL. This file declares them, and imports the DSL only once one is asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from attnhub.backends.common.runs import as_backward, as_forward
from attnhub.plugin import FEATURES, FP8, Backend, Backward, Candidate, Capabilities, Forward, Problem, hookimpl

_FORWARD = Capabilities(
    passes={"forward"},
    platforms={"cuda"},
    archs=[90],
    dtypes={"float16", "bfloat16"},
    features=FEATURES | {"paged", "scales", "fp8_out"},
    head_sizes=range(8, 257, 8),
    sizes={"page_size": range(0, 2**30 + 1, 8)},
    packages=dict.fromkeys(("cutlass", "tvm_ffi"), "pip install 'attnhub[cute]'"),
)
_FP8 = dataclasses.replace(_FORWARD, dtypes={FP8}, head_sizes=range(16, 129, 16))
_FP8_CACHE = dataclasses.replace(_FORWARD, features={*_FORWARD.features, "fp8_cache"}, head_sizes=range(16, 257, 16))
_TRAINED = FEATURES - {"scattered_gradients", "out_dtype"}
_BACKWARD = dataclasses.replace(_FORWARD, passes={"backward"}, sizes={}, features=_TRAINED - {"array_gradients"})
_LEARNED_BIAS = dataclasses.replace(_BACKWARD, features=_TRAINED - {"deterministic"})


class Cute(Backend):
    name = "cute"
    api_version = 1
    version = "4"
    capabilities = (_FORWARD, _FP8, _FP8_CACHE, _BACKWARD, _LEARNED_BIAS)
    symbolic_sizes = True

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        from attnhub.backends.cute import configs

        return configs.candidates(problem)

    def compiles_per_shape(self, problem: Problem, config: Any) -> bool:
        return problem.framework == "jax"

    def forward(self, problem: Problem, config: Any) -> Forward:
        from attnhub.backends.cute.launcher import forward_program
        from attnhub.frameworks.cute import bind

        return as_forward(bind(forward_program(problem, config), problem.framework, problem.device))

    def backward(self, problem: Problem, config: Any) -> Backward:
        from attnhub.backends.cute.launcher import backward_program
        from attnhub.frameworks.cute import bind

        return as_backward(bind(backward_program(problem, config), problem.framework, problem.device))


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [Cute()]
