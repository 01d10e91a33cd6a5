"""Scenarios that only JAX has. Every other one builds its spec inside jit."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from attnhub_conformance.call import Call
from attnhub_conformance.case import Case
from attnhub_conformance.drivers.base import Arrays, Form, Function, Unavailable, attend
from attnhub_conformance.drivers.jax import without_jit
from attnhub_conformance.reference import reference
from attnhub_conformance.scenarios.common import stacked
from attnhub_conformance.specs import build_spec
from attnhub_conformance.trial import Trial


def eager(trial: Trial, case: Case) -> None:
    for call, arrays, form in trial.accepted(case.calls):
        trial.judge(trial.get(without_jit(call, trial.backend, form)(arrays)), reference(call))


def spec_argument(trial: Trial, case: Case) -> None:
    """The spec crosses jit as a pytree."""
    for call, arrays, form in trial.accepted(case.calls):
        function = jax.jit(functools.partial(attend, backend=trial.backend, form=form))
        trial.judge(trial.get(function(build_spec(call, arrays), arrays)), reference(call))


def _stacked(trial: Trial, call: Call, shared: bool, over: Callable[[Function], Function]) -> None:
    def run(form: Form, examples: list[Arrays]) -> Arrays:
        function: Function = jax.jit(over(without_jit(call, trial.backend, form)))
        return function(jax.tree.map(lambda *x: jnp.stack(x), *examples))

    stacked(trial, call, shared, run)


def vmap(trial: Trial, case: Case) -> None:
    """Of the gradients too: over every array, and then over an inner axis of q alone."""

    def over_q(function: Function) -> Function:
        def mapped(arrays: Arrays) -> Arrays:
            first = {name: x[0] for name, x in arrays.items()}
            return jax.vmap(lambda q: function(first | {"q": q}), 2)(jnp.moveaxis(arrays["q"], 0, 2))

        return mapped

    for call in case.calls:
        _stacked(trial, call, False, jax.vmap)
        _stacked(trial, call, True, over_q)


def scan(trial: Trial, case: Case) -> None:
    for call in case.calls:
        _stacked(trial, call, False, lambda function: functools.partial(jax.lax.map, jax.remat(function)))


def sharded(trial: Trial, case: Case) -> None:
    """q, k and v are split over two devices by batch. dout and the spec's arrays are replicated."""
    devices = jax.devices("gpu" if trial.driver.gpus else "cpu")[:2]
    if len(devices) < 2:
        raise Unavailable("needs 2 devices")
    mesh = jax.sharding.Mesh(np.array(devices), ("b",))
    split, whole = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in (["b"], []))  # type: ignore[no-untyped-call]
    for call, arrays, form in trial.accepted(case.calls):
        placed = {name: jax.device_put(x, split if name in ("q", "k", "v") else whole) for name, x in arrays.items()}
        trial.judge(trial.get(trial.driver.bind(call, trial.backend, form)(placed)), reference(call))
