"""Scenarios that only JAX has. Every other one builds its spec inside jit."""

import functools

import jax

from attnhub_conformance.case import Case
from attnhub_conformance.drivers.base import attend
from attnhub_conformance.drivers.jax import without_jit
from attnhub_conformance.reference import reference
from attnhub_conformance.specs import build_spec
from attnhub_conformance.trial import Trial


def eager(trial: Trial, case: Case) -> None:
    for call in case.calls:
        arrays = trial.put(call)
        if form := trial.form(call, arrays):
            trial.judge(trial.get(without_jit(call, trial.backend, form)(arrays)), reference(call))


def spec_argument(trial: Trial, case: Case) -> None:
    """The spec crosses jit as a pytree."""
    for call in case.calls:
        arrays = trial.put(call)
        if form := trial.form(call, arrays):
            function = jax.jit(functools.partial(attend, backend=trial.backend, form=form))
            trial.judge(trial.get(function(build_spec(call, arrays), arrays)), reference(call))
