"""FlashAttention's functions for dense batches and for packed sequences."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnhub import Spec, SpecError, UnsupportedError, attention
from attnhub.integrations.flash_attn.options import Window, check_others, either_table, translate
from attnhub.spec import arguments


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """q is `[b, sq, hq, d]`. Masks and ALiBi put the last query at the last key."""
    if others:
        check_others("flash_attn_func", others)
    left, right = window_size
    settings = (softmax_scale, causal, left, right, attention_chunk, softcap, dropout_p, deterministic)
    spec = translate(settings, (alibi_slopes, learnable_sink, q_descale, k_descale, v_descale))
    return _run(spec, q, k, v, return_attn_probs, return_lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Any:
    """q is `[total, hq, d]`. Given a table, k and v are `[pages, page_size, hk, d]`. No maximum length is needed."""
    if others:
        check_others("flash_attn_varlen_func", others)
    table = either_table(block_table, page_table)
    if cu_seqlens_q is None or (cu_seqlens_k is None and (table is None or seqused_k is None)):
        raise SpecError("flash_attn_varlen_func needs cu_seqlens_q, and cu_seqlens_k or a page table with seqused_k.")
    if seqused_k is None and (table is not None or seqused_q is not None):  # A layout's `lengths` would cut keys too.
        seqused_k = torch.diff(arguments.array("cu_seqlens_k", cu_seqlens_k))
    # Where queries and keys are known to share their offsets, short sequences can share tiles.
    own_offsets = None if cu_seqlens_k is cu_seqlens_q and q.shape[0] == k.shape[0] else cu_seqlens_k
    left, right = window_size
    settings = (softmax_scale, causal, left, right, attention_chunk, softcap, dropout_p, deterministic)
    layout = (table, seqused_k, seqused_q, cu_seqlens_q, own_offsets)
    spec = translate(settings, (alibi_slopes, learnable_sink, q_descale, k_descale, v_descale, *layout))
    return _run(spec, q, k, v, return_attn_probs, return_lse)


def _run(spec: Spec, q: Tensor, k: Tensor, v: Tensor, probs: bool, lse: bool) -> Any:
    if not probs:
        return attention(spec, q, k, v, return_lse=lse)
    if spec.dropout is not None:
        raise UnsupportedError(
            "With dropout, return_attn_probs asks for the attention weights, which are never stored. For the "
            "log-sum-exp alone, pass return_lse=True."
        )
    return *attention(spec, q, k, v, return_lse=True), q.new_empty(0)  # Without dropout, FlashAttention gives none.
