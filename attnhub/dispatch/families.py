"""Binds calls that differ only in their numbers once for a whole bucket of them, and not once each.

A family is the calls of one structure. Once it has had many members, the check and the backend's host code run with
symbols in place of the numbers that vary. A later member costs a replay of their guards and arithmetic. One that fails
a guard is bound as any first call is, so it meets every error, and every decision that depends on its sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.call import commit
from attnhub.dispatch.capabilities import reasons_against
from attnhub.dispatch.choice import Choice
from attnhub.dispatch.history import MANY_SHAPES
from attnhub.dispatch.pattern import Pattern, skeleton
from attnhub.dispatch.profile import round_up
from attnhub.spec.problem import Problem
from attnhub.spec.symbolic import Bounds, Trace, current, typical

_T = TypeVar("_T")
Run = Callable[..., Any]
Bound = tuple[Run, _T, Problem]  # with the facts, and the problem of this call or of another in its family

_FAMILIES = 64  # that `find` tries, at under a microsecond each
_CASES = 8  # in one bucket. Where guards split it further, the rest are bound one by one.


class _Case(NamedTuple):
    replay: Callable[..., Any]
    run: Run
    facts: Any
    problem: Problem


class _Members(NamedTuple):
    """Replaced whole when the pattern changes, so that another thread never pairs one's values with another's cases."""

    match: Callable[[Hashable], tuple[Any, ...] | None]
    buckets: BoundedCache[list[_Case]]


class _Family:
    def __init__(self, key: Hashable) -> None:
        self.pattern, self.calls, self.traceable = Pattern(key), 0, True
        self.members: _Members | None = None


class Families(Generic[_T]):
    """`describe` checks a key, and gives its problem, with any facts of it that the caller wants back from `find`."""

    def __init__(self, describe: Callable[[Any], tuple[Problem, _T]], bind: Callable[[Problem, Choice], Run]) -> None:
        self._describe, self._bind = describe, bind
        self._families: BoundedCache[_Family] = BoundedCache(4 * _FAMILIES)
        self._recent: tuple[_Members, ...] = ()
        self._lock = threading.RLock()

    def find(self, key: Hashable) -> Bound[_T] | None:
        for match, buckets in self._recent:
            if (values := match(key)) is not None:
                for replay, run, facts, problem in buckets.get(tuple(map(_bucket, values)), ()):
                    if (found := replay(*values)) is not None:
                        return functools.partial(_run_with, found, run), facts, problem
        return None

    def bind(self, key: Hashable, name: str | None) -> Bound[_T]:
        """For a key that `find` did not know."""
        problem, facts = self._describe(key)
        choice = commit(problem, name)
        run = self._bind(problem, choice)
        # A deterministic call's kernels and splits may not depend on which of its neighbours came first.
        if "deterministic" not in problem.features and not problem.empty:
            with self._lock:
                self._learn(key, problem, facts, choice)
        return run, facts, problem

    def clear(self) -> None:
        with self._lock:
            self._families.clear()
            self._recent = ()

    def _learn(self, key: Hashable, problem: Problem, facts: _T, choice: Choice) -> None:
        name = skeleton(key), problem.hq, problem.hk, problem.d, problem.d_v
        family = self._families.get(name) or self._families.add(name, _Family(key))
        family.calls += 1
        stale = family.members
        if family.pattern.widen(key):
            family.members = None
        if family.calls < MANY_SHAPES or not (family.traceable and choice.backend.symbolic_sizes):
            return
        members = family.members = family.members or _Members(family.pattern.matcher(), BoundedCache())
        self._recent = (members, *(other for other in self._recent if other is not stale))[:_FAMILIES]
        if (values := members.match(key)) is None:  # NaN equals nothing.
            return
        bucket = tuple(map(_bucket, values))
        cases = members.buckets.get(bucket)
        if cases is None:  # A trace costs several bindings, so it waits for a sign that the bucket is used again.
            members.buckets.add(bucket, [])
        elif len(cases) < _CASES:
            try:
                cases.append(self._trace(family.pattern, values, problem, facts, choice))
            except Exception as error:  # The call itself is bound already, and needs none of this.
                family.traceable = False
                message = f"attnhub must bind each new size of this call anew, since '{choice.label}' raised {error!r}."
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _trace(self, pattern: Pattern, values: tuple[Any, ...], problem: Problem, facts: _T, choice: Choice) -> _Case:
        trace = Trace()
        traced, traced_facts = self._describe(pattern.fill([trace.parameter(x, _bounds(x)) for x in values]))
        with trace.estimating():
            offered = [config for config, _ in choice.backend.candidates(traced)]
        covered = not reasons_against(choice.backend.capabilities, traced) and choice.config in offered
        if not covered or typical((_fields(traced), traced_facts)) != (_fields(problem), facts):
            raise TypeError("symbolic sizes gave another problem, or other candidates, than their values")
        run = self._bind(traced, choice)
        return _Case(trace.finish(), run, facts, problem)


def _run_with(values: Any, run: Run, *operands: Any) -> Any:
    current.values = values
    return run(*operands)


def _bucket(value: float) -> int | None:
    return round_up(value) if type(value) is int else None


def _bounds(value: float) -> Bounds:
    """They hold all of the value's bucket."""
    if (top := _bucket(value)) is None:
        return None
    return top + 1 - (1 << max((top - 1).bit_length() - 3, 0)), top


def _fields(problem: Problem) -> tuple[Any, ...]:
    return tuple(getattr(problem, field.name) for field in dataclasses.fields(problem))
