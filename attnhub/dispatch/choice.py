"""Picks the backend and configuration for one pass."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from attnhub.dispatch.backend import Backend
from attnhub.dispatch.capabilities import reasons_against
from attnhub.dispatch.naming import find
from attnhub.dispatch.registry import registry
from attnhub.errors import UnsupportedError
from attnhub.spec.problem import Problem


class Choice(NamedTuple):
    backend: Backend
    config: Hashable
    microseconds: float
    basis: str  # where that time comes from


def rejections(problem: Problem, name: str | None) -> dict[str, list[str]]:
    """For every backend, the reasons why it cannot be chosen: none if it can."""
    found = {}
    for backend in registry().backends.values():
        is_named = backend.name == name
        found[backend.name] = reasons_against(backend.capabilities, problem, named=is_named)
        if backend.approximate and not is_named:
            found[backend.name].append("is approximate, so runs only when named")
    return found


def eligible(problem: Problem, name: str | None) -> list[Backend]:
    """The backends that may run the pass. Raises if there are none."""
    asked = registry().backends.values() if name is None else [find(name)]
    reasons = rejections(problem, name)
    if able := [backend for backend in asked if not reasons[backend.name]]:
        return able
    listed = " ".join(f"{backend.name} {'; '.join(reasons[backend.name])}." for backend in asked)
    who = "No backend can" if name is None else f"Backend {name!r} cannot"
    raise UnsupportedError(f"{who} run this call's {problem.which} pass: {listed}")


def choose(problem: Problem, name: str | None) -> Choice:
    able = eligible(problem, name)
    if problem.empty:  # There is no product to take, so no kernel need cope with it.
        able = [find("portable")]
    choices = (Choice(backend, *candidate, "estimate") for backend in able for candidate in backend.candidates(problem))
    return min(choices, key=lambda choice: choice.microseconds)
