"""Every use of transformers' private API."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.utils.output_capturing import _active_collector


def collecting_attentions() -> bool:
    """Whether the running model was asked for its attention weights. GPT-2 and others do not tell the hook."""
    return "attentions" in (_active_collector.get() or ())  # type: ignore[no-untyped-call]


def has_own_attention(model: type) -> bool:
    """transformers tells by reading the source, in a way that is reliable only for its own models."""
    stock: Any = next((cls for cls in model.__mro__ if cls.__module__.startswith("transformers.models.")), None)
    return stock is not None and issubclass(stock, PreTrainedModel) and not stock._can_set_attn_implementation()


def check_when_chosen(name: str, check: Callable[[type], None]) -> None:
    """transformers asks whether a model suits its own implementations, and lets every model take a registered one."""
    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def checked(self: PreTrainedModel, requested_attention: str | None, *args: Any, **keywords: Any) -> str:
        if requested_attention == name:
            check(type(self))
        return original(self, requested_attention, *args, **keywords)

    PreTrainedModel.get_correct_attn_implementation = checked  # type: ignore[method-assign]
