"""What the arguments that FlashAttention's functions share mean in a Spec."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

from attnhub import Dense, Dropout, Packed, Paged, Scales, Spec, SpecError, UnsupportedError, masks, scores
from attnhub.integrations.parts import both, window
from attnhub.integrations.templates import templated
from attnhub.spec import arguments
from attnhub.spec.layouts import Layout

Window: TypeAlias = tuple[int | None, int | None]

# They set up FlashAttention's kernels, and change no result.
_HINTS = {"num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "config"}
_LACKING = {
    "use for FlashAttention-4's scale objects: pass q_descale, k_descale and v_descale": ("scales",),
    "second query for the values": ("qv",),
    "way to run CuTe functions: write them for attnhub.masks.custom or attnhub.scores.custom": (
        *("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars"),
    ),
    "use for FlashAttention's index lists: see attnhub.masks.blocks and attnhub.masks.selected": (
        *("block_sparse_tensors", "block_sparse_tensors_bwd", "gather_kv_indices"),
    ),
    "drop-in that appends packed tokens or takes separate rotary positions. flash_attn_varlen_func reads a cache": (
        *("cu_seqlens_q", "cu_seqlens_k_new", "max_seqlen_q", "rotary_seqlens"),
    ),
}
_REASONS = {name: reason for reason, names in _LACKING.items() for name in names}


def check_others(function: str, others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _HINTS and name not in _REASONS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if name in _REASONS and value is not None:
            raise UnsupportedError(f"{function} cannot take {name}. attnhub has no {_REASONS[name]}.")


def either_table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise SpecError("block_table and page_table are two names for one argument. Give one of them.")
    return page_table if block_table is None else block_table


@templated(torch.compiler.is_compiling)
def translate(
    scale: float | None,
    causal: bool,
    left: int | None,
    right: int | None,
    chunk: int,
    softcap: float | None,
    rate: float,
    deterministic: bool,
    slopes: Tensor | None,
    sinks: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    table: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Spec:
    layout: Layout = "bshd"
    if table is not None:
        layout = Paged(table, kv_lengths, cu_seqlens, lengths)
    elif cu_seqlens is not None:
        layout = Packed(cu_seqlens, cu_seqlens_k, lengths, kv_lengths)
    elif kv_lengths is not None:
        layout = Dense(kv_lengths=kv_lengths)
    unscaled = q_descale is None and k_descale is None and v_descale is None
    return Spec(
        layout=layout,
        mask=both(window(side(left), 0 if causal else side(right)), masks.chunks(chunk) if chunk else None),
        align="end",
        scale=scale,
        softcap=None if softcap is None else max(arguments.finite("softcap", softcap), 0.0),
        sinks=sinks,
        score=None if slopes is None else scores.alibi(slopes),
        scales=None if unscaled else Scales(q=q_descale, k=k_descale, v=v_descale),
        dropout=Dropout(rate),
        deterministic=bool(deterministic),
    )


def side(size: int | None) -> int | None:
    """A negative side is unbounded."""
    if isinstance(size, Tensor):
        raise UnsupportedError("window_size must hold Python integers or None, got a tensor.")
    return None if size is None or size < 0 else size
