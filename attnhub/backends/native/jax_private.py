"""JAX's private cuDNN primitives. Its public attention rounds lse to 16 bits and cannot be handed one back."""

from __future__ import annotations

import inspect
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax._src.cudnn import fused_attention_stablehlo as fused

# JAX 0.12.2 requires these, and 0.11.2 refuses them.
_TAKEN = inspect.signature(fused._dot_product_attention_fwd_cuda_lowering).parameters
_NO_SCORE_MOD = {name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in _TAKEN}


def cudnn(q: Array, k: Array, v: Array, *, layout: str, causal: bool, scale: float) -> list[Array]:
    """out and lse."""
    primitive, options = fused._dot_product_attention_fwd_p, _options(layout, causal, scale)
    return list(primitive.bind(q, k, v, *_unused(q), **options, is_training=True))


def cudnn_backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, dout: Array, *, layout: str, causal: bool, scale: float
) -> list[Array]:
    """dq, dk and dv."""
    primitive, options = fused._dot_product_attention_bwd_p, _options(layout, causal, scale)
    return list(primitive.bind(q, k, v, *_unused(q), lse, out, dout, **options))


def _unused(q: Array) -> list[Array]:
    """The bias, two lengths, two offsets and two page tables."""
    return [jnp.zeros(0, q.dtype)] * 7


def _options(layout: str, causal: bool, scale: float) -> dict[str, Any]:
    return {
        "scale": scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (False, False),  # neither a bias nor its gradient
        "mask_type": fused.MaskType.CAUSAL if causal else fused.MaskType.NO_MASK,
        "layout": (fused.AttentionLayout.BTNH if layout == "bshd" else fused.AttentionLayout.BNTH).value,
        "sliding_window_length": None,
        **_NO_SCORE_MOD,
    }
