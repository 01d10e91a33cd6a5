"""Runs a function of JAX arrays around a Pallas kernel from either framework, on a GPU or in Mosaic's interpreter."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from attnhub.spec.problem import Device


def bind(function: Callable[..., Any], framework: str, device: Device) -> Callable[..., Any]:
    """The same function, on that framework's arrays. Arguments and results may nest."""
    bridge = importlib.import_module(f"attnhub.frameworks.pallas.from_{framework}")
    bound: Callable[..., Any] = bridge.bind(function, device)
    return bound
