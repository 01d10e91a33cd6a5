"""What is particular to torch and to JAX: reading arrays, autograd, and launching kernels."""

from __future__ import annotations

import importlib
import sys
from typing import Protocol

from attnhub.dispatch.backend import Gradients
from attnhub.errors import SpecError
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import Array
from attnhub.spec.spec import Spec


class Framework(Protocol):
    """A framework's module. `name` is the backend named, if any."""

    def attention(self, spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None) -> tuple[Array, Array]:
        """out and lse; the second only if asked for."""

    def backward(
        self, spec: Spec, q: Array, k: Array, v: Array, residuals: dict[str, Array], name: str | None
    ) -> Gradients:
        """`residuals` holds out, lse, dout and perhaps dlse."""

    def describe(self, spec: Spec, q: Array, k: Array, v: Array, lse: bool) -> tuple[Problem, tuple[str, ...]]:
        """The checked call, and the names of the inputs that it would copy."""

    def tune(self, spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None, backward: bool) -> None:
        """Measures the call's candidates, and forgets the choices made so far."""

    def devices(self) -> list[Device]:
        """Those that the framework can use here."""


_by_type: dict[type, Framework] = {}


def framework_of(q: Array) -> Framework:
    found = _by_type.get(type(q))
    if found is None:
        for name, array_type in (("torch", "Tensor"), ("jax", "Array")):
            if name in sys.modules and isinstance(q, getattr(sys.modules[name], array_type)):
                found = _by_type[type(q)] = importlib.import_module(f"attnhub.frameworks.{name}")
                return found
        raise SpecError(f"q must be a torch tensor or a JAX array, got {type(q).__module__}.{type(q).__qualname__}.")
    return found
