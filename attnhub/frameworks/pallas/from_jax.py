"""On a GPU the function is traced into the caller's program. On a CPU it runs in a callback."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from attnhub.frameworks.pallas.interpreter import exclusive
from attnhub.spec.problem import Device


def bind(function: Callable[..., Any], device: Device) -> Callable[..., Any]:
    if device.platform != "cpu":
        return function
    on_host = exclusive(function)
    return lambda *arguments: jax.pure_callback(on_host, jax.eval_shape(function, *arguments), *arguments)
