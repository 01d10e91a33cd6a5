"""Attention processors for diffusers' models.

Each architecture has a processor of its own, which projects, normalises and rotates around one call of torch's SDPA.
These are the same processors with that call redirected, so that none of their logic is repeated here.
"""

from __future__ import annotations

import functools
from typing import Any

from attnhub import SpecError, UnsupportedError
from attnhub.integrations.extras import extra

with extra("diffusers"):
    import torch
    from diffusers.models.attention_processor import AttnProcessor2_0

    from attnhub.integrations.sdpa import scaled_dot_product_attention

__all__ = ["enable", "processor"]


def enable(model: torch.nn.Module) -> None:
    """Gives every attention layer of a UNet, transformer or autoencoder the `processor` of the one that it has."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "set_processor")]
    if not layers:
        raise SpecError(f"{type(model).__name__} has no attention layer that takes a processor.")
    for layer in layers:
        layer.set_processor(processor(layer.processor))


def processor(original: Any = None) -> Any:
    """A copy of `original`, by default an `AttnProcessor2_0`, that attends through attnhub. Weights are shared."""
    original = AttnProcessor2_0() if original is None else original  # type: ignore[no-untyped-call]
    cls: Any = type(original)
    return original if isinstance(original, _Redirected) else _as(_redirected(cls), original)


class _Redirected:
    """Marks the subclasses. They are made on demand, so pickle reaches them through the original."""

    def __reduce__(self) -> tuple[Any, ...]:
        return processor, (_as(type(self).__bases__[0], self),)


def _as(cls: type, instance: Any) -> Any:
    result: Any = object.__new__(cls)
    vars(result).update(vars(instance))
    return result


@functools.cache
def _redirected(cls: type) -> type:
    """A subclass, since diffusers tests a processor's class, and passes only the keywords that its signature names."""
    original = cls.__call__

    @functools.wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        redirect = _Redirect()
        with redirect:
            result = original(*args, **keywords)
        if not redirect.used:
            raise UnsupportedError(
                f"{cls.__name__} did not call torch's scaled_dot_product_attention, so attnhub did not run. Wrap a "
                "processor that does, such as AttnProcessor2_0, and use diffusers' native attention backend."
            )
        return result

    return type(f"Attnhub{cls.__name__}", (cls, _Redirected), {"__call__": call})


class _Redirect(torch.overrides.TorchFunctionMode):
    used = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.used, func = True, scaled_dot_product_attention
        return func(*args, **(kwargs or {}))
