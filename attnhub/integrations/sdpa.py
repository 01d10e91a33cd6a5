"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

from typing import Any

from attnhub import Dropout, Spec, SpecError, attention, masks
from attnhub.integrations.extras import extra
from attnhub.integrations.parts import both, with_rank
from attnhub.integrations.templates import templated

with extra("torch"):
    import torch
    from torch import Tensor

    from attnhub.integrations.bhsd import broadcast, order_of

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes torch's arguments, `causal_lower_right` and `causal_upper_left` among them."""
    q, k, v = broadcast(query, key, value, enable_gqa)
    align, keep, bias = "start", None, None
    if attn_mask is not None:
        if hasattr(attn_mask, "variant"):  # Importing its class would load Dynamo.
            align, is_causal = _alignment(attn_mask, is_causal, q, k), True
        elif attn_mask.dtype is torch.bool:
            keep = with_rank(attn_mask, q.ndim)
        else:
            bias = with_rank(attn_mask, q.ndim)
    order = order_of(q)
    spec = _translate((order, align, is_causal, scale, dropout_p), (keep, bias))
    if order == "bshd":
        out = attention(spec, q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)).transpose(-3, -2)
    else:
        out = attention(spec, q, k, v)
    return out if q is query or max(query.ndim, key.ndim, value.ndim) > 2 else out.squeeze(0)


@templated(torch.compiler.is_compiling)
def _translate(
    order: str, align: str, causal: bool, scale: float | None, rate: float, keep: Tensor | None, bias: Tensor | None
) -> Spec:
    mask = both(masks.causal() if causal else None, None if keep is None else masks.array(keep))
    return Spec(layout=order, mask=mask, align=align, scale=scale, bias=bias, dropout=Dropout(rate))


def _alignment(bias: Any, is_causal: bool, q: Tensor, k: Tensor) -> str:
    if is_causal:
        raise SpecError("attn_mask is a CausalBias, which stands in place of is_causal=True. Give one of them.")
    if (bias.seq_len_q, bias.seq_len_kv) != (q.shape[-2], k.shape[-2]):
        raise SpecError(
            f"attn_mask was made for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but the call has "
            f"{q.shape[-2]} and {k.shape[-2]}."
        )
    return "end" if bias.variant.name == "LOWER_RIGHT" else "start"
