"""What is particular to torch and to JAX: reading arrays, autograd, and launching kernels."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

from attnhub.dispatch.backend import Gradients
from attnhub.errors import SpecError
from attnhub.frameworks.batch import Batch
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import Array
from attnhub.spec.spec import Spec


class Framework(Protocol):
    """A framework's module. `name` is the backend named, if any. `batch` is what the arrays were flattened from."""

    def attention(
        self, spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None, batch: Batch
    ) -> tuple[Array, Array]:
        """out and lse; the second only if asked for."""

    def attention_into(
        self, out: Array, attend: Callable[[], tuple[Array, Array]], spec: Spec, q: Array, k: Array, v: Array
    ) -> tuple[Array, Array]:
        """What `attend` gives, but with `out` for its first result."""

    def plan(
        self, attend: Callable[..., Any], spec: Spec, q: Array, k: Array, v: Array, lse: bool, backend: str | None
    ) -> Callable[..., Any]:
        """Compiles the call, and gives a function like `attend`, which is `attnhub.attention`."""

    def backward(
        self, spec: Spec, q: Array, k: Array, v: Array, residuals: dict[str, Array], name: str | None, batch: Batch
    ) -> Gradients:
        """`residuals` holds out, lse, dout and perhaps dlse."""

    def describe(
        self, spec: Spec, q: Array, k: Array, v: Array, lse: bool, batch: Batch
    ) -> tuple[Problem, tuple[str, ...]]:
        """The checked call, and the names of the inputs that it would copy."""

    def learned(self, spec: Spec, problem: Problem) -> tuple[int, ...]:
        """Those of `problem.differentiable` that training would differentiate, as far as the arrays tell."""

    def tune(
        self, spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None, backward: bool, batch: Batch
    ) -> None:
        """Measures the call's candidates, and forgets the choices made so far."""

    def devices(self) -> list[Device]:
        """Those that the framework can use here."""


_by_type: dict[type, Framework] = {}


def framework_of(q: Array) -> Framework:
    found = _by_type.get(type(q))
    if found is None:
        for name, array_type in (("torch", "Tensor"), ("jax", "Array"), ("jax", "ShapeDtypeStruct")):
            if isinstance(q, getattr(sys.modules.get(name), array_type, ())):
                found = _by_type[type(q)] = importlib.import_module(f"attnhub.frameworks.{name}")
                return found
        raise SpecError(f"q must be a torch tensor or a JAX array, got {type(q).__module__}.{type(q).__qualname__}.")
    return found
