"""Binds a checked call to the kernels chosen for it."""

from __future__ import annotations

from collections.abc import Sequence

from attnhub.dispatch import history
from attnhub.dispatch.backend import Backward, Forward
from attnhub.dispatch.choice import Choice, choose
from attnhub.dispatch.offers import eligible
from attnhub.spec.check import for_backward
from attnhub.spec.problem import Problem
from attnhub.spec.record import Array


def bind_forward(
    problem: Problem, name: str | None, *, training: bool, differentiated: tuple[int, ...] = ()
) -> Forward:
    if training:
        require_backward(problem, name, differentiated)
    choice = commit(problem, name)
    return choice.backend.forward(problem, choice.config)


def bind_backward(problem: Problem, name: str | None) -> Backward:
    choice = commit(problem, name)
    return choice.backend.backward(problem, choice.config)


def require_backward(problem: Problem, name: str | None, differentiated: tuple[int, ...]) -> None:
    """Refuses now, not after the rest of the model has run."""
    eligible(for_backward(problem, dlse=False, differentiated=differentiated), name)


def by_slot(problem: Problem, differentiated: Sequence[int], dsinks: Array, darrays: Sequence[Array]) -> list[Array]:
    """The gradient of each of the spec's arrays, or None."""
    found = dict(zip((problem.slots.sinks, *differentiated), (dsinks, *darrays), strict=True))
    return [found.get(slot) for slot in range(len(problem.arrays))]


def commit(problem: Problem, name: str | None) -> Choice:
    choice = choose(problem, name)
    history.record(problem, choice.label)
    return choice
