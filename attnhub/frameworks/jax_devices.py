"""JAX's devices, as the dispatcher knows them."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax

from attnhub.spec.problem import Device
from attnhub.spec.record import Array


def placement(q: Array) -> Any:
    """Where q lies. A traced q lies nowhere yet, and most likely ends up on the default device."""
    if not isinstance(q, jax.core.Tracer):
        return min(q.devices(), key=lambda device: (device.process_index != jax.process_index(), device.id))
    default = jax.config.jax_default_device
    return jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default


@functools.cache
def described(device: Any) -> Device:
    if device.platform == "cpu":
        return Device("cpu", cores=os.cpu_count() or 1)
    if device.platform != "gpu":
        return Device(device.platform, device.device_kind)
    version = str(device.compute_capability)
    platform, arch = ("rocm", version) if version.startswith("gfx") else ("cuda", f"sm{version.replace('.', '')}")
    return Device(platform, device.device_kind, arch, device.core_count, device.local_hardware_id or 0)


def target(platform: str, assigned: Any) -> Device:
    """The device that a program is lowered for: the one assigned to it, unless it is lowered for another platform."""
    if described(assigned).platform == platform:
        return described(assigned)
    try:
        return described(jax.local_devices(backend=platform)[0])
    except RuntimeError:  # This machine has none. No kernel is declared for a GPU of no known model.
        return Device(platform, arch="sm0" if platform == "cuda" else "")
