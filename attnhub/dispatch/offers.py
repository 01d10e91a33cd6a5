"""Which backends may run a pass, and the candidates that they offer."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from attnhub.dispatch.backend import Backend
from attnhub.dispatch.capabilities import reasons_against
from attnhub.dispatch.naming import find
from attnhub.dispatch.registry import registry
from attnhub.errors import UnsupportedError
from attnhub.spec.problem import Problem

_LEAST_US, _MOST_US = 1e-3, 1e12  # Times are compared as ratios, and an estimate may be 0 or infinite.


class Offer(NamedTuple):
    backend: Backend
    config: Hashable
    estimate: float

    def bind(self, problem: Problem) -> Any:
        return (self.backend.forward if problem.which == "forward" else self.backend.backward)(problem, self.config)


def label_of(backend: Backend, config: Hashable) -> str:
    """What measurements call a candidate."""
    return backend.name if config is None else f"{backend.name} {config}"


def rejections(problem: Problem, name: str | None) -> dict[str, list[str]]:
    """For every backend, the reasons why it cannot be chosen: none if it can."""
    return {backend.name: _reasons(backend, problem, name) for backend in registry().backends.values()}


def eligible(problem: Problem, name: str | None) -> list[Backend]:
    """The backends that may run the pass. Raises if there are none."""
    if problem.which == "backward" and problem.without_gradients:
        advice = "Call it under torch.no_grad()" if problem.framework == "torch" else "Stop its inputs' gradients"
        raise UnsupportedError(f"attention has no gradients through {problem.without_gradients}. {advice}.")
    asked = registry().backends.values() if name is None else [find(name)]
    reasons = {backend.name: _reasons(backend, problem, name) for backend in asked}
    if able := [backend for backend in asked if not reasons[backend.name]]:
        return able
    listed = " ".join(f"{backend.name} {'; '.join(reasons[backend.name])}." for backend in asked)
    who = "No backend can" if name is None else f"Backend {name!r} cannot"
    raise UnsupportedError(f"{who} run this call's {problem.which} pass: {listed}")


def offers(problem: Problem, backends: Iterable[Backend]) -> dict[str, Offer]:
    """Every candidate, by its label."""
    return {
        label_of(backend, config): Offer(backend, config, min(_MOST_US, max(microseconds, _LEAST_US)))
        for backend in backends
        for config, microseconds in backend.candidates(problem)
    }


def _reasons(backend: Backend, problem: Problem, name: str | None) -> list[str]:
    named = backend.name == name
    reasons = reasons_against(backend.capabilities, problem, named=named)
    return [*reasons, "is approximate, so runs only when named"] if backend.approximate and not named else reasons
