"""For array code that is written once: torch and `jax.numpy` share the names of most functions."""

from __future__ import annotations

import sys
from typing import Any

from attnhub.errors import SpecError
from attnhub.spec.record import Array


def namespace_of(**arrays: Array) -> Any:
    """torch or `jax.numpy`, whichever all the arrays belong to."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    found = None
    for name, x in arrays.items():
        if torch is not None and isinstance(x, torch.Tensor) and found in (None, torch):
            found = torch
        elif jax is not None and isinstance(x, jax.Array) and found in (None, jax.numpy):
            found = jax.numpy
        else:
            wanted = "a torch tensor or a JAX array" if found is None else f"of the same kind as {next(iter(arrays))}"
            raise SpecError(f"{name} must be {wanted}, got {type(x).__module__}.{type(x).__qualname__}.")
    return found


def cast(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if hasattr(x, "astype") else x.to(dtype)


def arange(size: int, like: Array) -> Array:
    """In 32 bits, on the device of `like`."""
    xp = namespace_of(like=like)
    return xp.arange(size, dtype=xp.int32, device=None if hasattr(like, "astype") else like.device)


def cummax(x: Array, axis: int) -> Array:
    return sys.modules["jax"].lax.cummax(x, axis) if hasattr(x, "astype") else x.cummax(axis).values
