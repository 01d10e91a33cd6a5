"""The transformers models whose training steps are timed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import attnhub
from attnhub_bench.cases import UsageError

STOCK = ("sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention", "eager")


@dataclass(frozen=True)
class Model:
    """A published model's layers, but fewer, with a small vocabulary so that the head weighs no more than in all."""

    kind: str
    config: dict[str, Any]
    batch: int
    tokens: int = 0  # 0 for images
    packed: bool = False
    stock: tuple[str, ...] = STOCK

    def tiny(self) -> Model:
        config = {name: _TINY.get(name, value) for name, value in self.config.items()}
        return replace(self, config=config, batch=min(self.batch, 2), tokens=min(self.tokens, 48))


def _decoder(layers: int, width: int, inner: int, hq: int, hk: int, d: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": 8192}
    return sizes | {"num_attention_heads": hq, "num_key_value_heads": hk, "head_dim": d, "use_cache": False} | more


_WITHOUT_SDPA = STOCK[1:]  # It has no sinks, and transformers drops the softcap for it.
_VIT = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
MODELS = {
    "gpt-oss-20b": Model(
        "gpt_oss",
        _decoder(2, 2880, 2880, 64, 8, 64, sliding_window=128, num_local_experts=8),
        1,
        4096,
        stock=_WITHOUT_SDPA,
    ),
    "gemma-2-2b": Model(
        "gemma2", _decoder(2, 2304, 9216, 8, 4, 256, sliding_window=4096), 1, 8192, stock=_WITHOUT_SDPA
    ),
    "vit-base": Model("vit", _VIT | {"image_size": 224}, 64),
    "llama-3.2-1b-packed": Model("llama", _decoder(2, 2048, 8192, 32, 8, 64), 1, 8192, packed=True),
}
_TINY = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "image_size": 32}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8}


def load_transformers() -> Any:
    """The library, with attnhub registered."""
    try:
        attnhub.integrations.transformers.register()
    except ImportError as error:
        raise UsageError(str(error)) from error
    return import_module("transformers")
