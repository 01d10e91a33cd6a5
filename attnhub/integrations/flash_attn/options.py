"""What the arguments that FlashAttention's functions share mean in a Spec."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

from attnhub import Dense, Dropout, Packed, Spec, UnsupportedError, masks, scores
from attnhub.integrations.parts import both, window
from attnhub.integrations.templates import templated
from attnhub.spec import arguments

Window: TypeAlias = tuple[int | None, int | None]

# They set up FlashAttention's kernels, and change no result.
_HINTS = {"num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "config"}
_LACKING = {
    "paged caches": ("block_table", "page_table"),
    "fp8 scales": ("q_descale", "k_descale", "v_descale", "scales"),
    "second query for the values": ("qv",),
    "way to run CuTe functions: write them for attnhub.masks.custom or attnhub.scores.custom": (
        *("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars"),
    ),
    "use for FlashAttention's index lists: see attnhub.masks.blocks and attnhub.masks.selected": (
        *("block_sparse_tensors", "block_sparse_tensors_bwd", "gather_kv_indices"),
    ),
    "drop-in for packed queries or separate rotary positions beside a cache": (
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
    kv_lengths: Tensor | None = None,
    lengths: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Spec:
    dense = "bshd" if kv_lengths is None else Dense(kv_lengths=kv_lengths)
    return Spec(
        layout=dense if cu_seqlens is None else Packed(cu_seqlens, cu_seqlens_k, lengths, kv_lengths),
        mask=both(window(side(left), 0 if causal else side(right)), masks.chunks(chunk) if chunk else None),
        align="end",
        scale=scale,
        softcap=None if softcap is None else max(arguments.finite("softcap", softcap), 0.0),
        sinks=sinks,
        score=None if slopes is None else scores.alibi(slopes),
        dropout=Dropout(rate),
        deterministic=bool(deterministic),
    )


def side(size: int | None) -> int | None:
    """A negative side is unbounded."""
    if isinstance(size, Tensor):
        raise UnsupportedError("window_size must hold Python integers or None, got a tensor.")
    return None if size is None or size < 0 else size
