"""A driver makes calls from one framework. Each is imported only when asked for."""

import functools

from attnhub_conformance.drivers.base import Driver


@functools.cache
def load_driver(framework: str, device: str) -> Driver:
    """Raises `Unavailable` where the framework cannot reach the device."""
    if framework == "torch":
        from attnhub_conformance.drivers.torch import TorchDriver

        return TorchDriver(device)
    from attnhub_conformance.drivers.jax import JaxDriver

    return JaxDriver(device)
