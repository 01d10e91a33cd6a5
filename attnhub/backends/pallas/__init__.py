"""Our Mosaic GPU kernels. This file declares them, and imports JAX only once one is asked for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from attnhub.backends.pallas import configs
from attnhub.frameworks.pallas import bind
from attnhub.plugin import Backend, Backward, Candidate, Capabilities, Feature, Forward, Pass, Problem, hookimpl

_FEATURES: frozenset[Feature] = frozenset(
    {
        *("packed", "lengths", "grouped_heads", "unequal_head_sizes", "out_dtype", "lse", "lse_gradient"),
        *("causal", "window", "any_mask", "align_start", "align_end", "offsets"),
        *("nonpositive_scale", "softcap", "sinks", "score", "bias", "array_gradients", "dropout"),
    }
)
# dq's pieces are added in the order in which blocks happen to finish them.
_BY_PASS: dict[Pass, frozenset[Feature]] = {"forward": _FEATURES | {"deterministic"}, "backward": _FEATURES}
_FROM_JAX = Capabilities(
    frameworks={"jax"},
    platforms={"cuda"},
    archs=[90],
    dtypes={"float16", "bfloat16"},
    head_sizes=range(1, 257),
    packages={"jax": "pip install 'attnhub[jax]'"},
)
_FROM_TORCH = dataclasses.replace(
    _FROM_JAX,
    frameworks={"torch"},
    packages={**_FROM_JAX.packages, "jax_plugins": "pip install 'jax[cuda13]'"},
    named_only=True,
    capturable=False,
)
_INTERPRETED = dataclasses.replace(_FROM_JAX, frameworks={"torch", "jax"}, platforms={"cpu"}, interpreted=True)


class Pallas(Backend):
    name = "pallas"
    api_version = 1
    capabilities = tuple(
        dataclasses.replace(declared, passes={which}, features=features)
        for declared in (_FROM_JAX, _FROM_TORCH, _INTERPRETED)
        for which, features in _BY_PASS.items()
    )

    def candidates(self, problem: Problem) -> Sequence[Candidate]:
        return configs.candidates(problem)

    def compiles_per_shape(self, problem: Problem, config: Any) -> bool:
        return problem.framework == "torch"  # From JAX, every backend does.

    def forward(self, problem: Problem, config: Any) -> Forward:
        from attnhub.backends.pallas import launcher

        return bind(functools.partial(launcher.run_forward, problem, config), problem.framework, problem.device)

    def backward(self, problem: Problem, config: Any) -> Backward:
        from attnhub.backends.pallas import launcher

        return bind(functools.partial(launcher.run_backward, problem, config), problem.framework, problem.device)


@hookimpl
def attnhub_backends() -> list[Backend]:
    return [Pallas()]
