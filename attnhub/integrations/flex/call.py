"""`flex_attention` and its block masks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, noop_mask

from attnhub import Spec, SpecError, UnsupportedError, attention, masks
from attnhub.integrations.bhsd import broadcast, order_of
from attnhub.integrations.flex.mods import key_and_arrays
from attnhub.integrations.flex.windows import simplified
from attnhub.integrations.parts import both, with_rank
from attnhub.masks import Mask
from attnhub.spec.record import Key, brief, count_arrays, rebuild

Mod = Callable[..., Any]


@dataclasses.dataclass(slots=True)
class LazyBlockMask:
    """A mask function and the lengths that it is for. attnhub finds the hidden tiles by itself, in each call."""

    mask_mod: Mod
    seq_lengths: tuple[int, int]


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: object = None,
    BLOCK_SIZE: object = None,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> LazyBlockMask:
    """Takes torch's arguments, and computes nothing."""
    return LazyBlockMask(mask_mod, (Q_LEN, KV_LEN))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: LazyBlockMask | BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: Mod | None = None,
) -> Any:
    """Takes torch's arguments, or `mask_mod` in place of a block mask. attnhub sets its own `kernel_options`."""
    if return_aux is not None:
        if return_lse:
            raise SpecError("Give return_lse or return_aux, not both.")
        if return_aux.max_scores:
            raise UnsupportedError("return_aux asks for max_scores, which attnhub does not compute.")
        return_lse = return_aux.lse
    q, k, v = broadcast(query, key, value, enable_gqa)
    if query.ndim != 4 or q.ndim != 4:
        raise SpecError(f"query, key and value must be [b, h, s, d], got {', '.join(map(brief, (query, key, value)))}.")
    blocks = None
    if block_mask is not None:
        if mask_mod is not None:
            raise SpecError("Give block_mask or mask_mod, not both.")
        if block_mask.seq_lengths != (lengths := (q.shape[2], k.shape[2])):
            raise SpecError(f"block_mask is for the lengths {block_mask.seq_lengths}, but the call has {lengths}.")
        mask_mod = block_mask.mask_mod
        blocks = None if type(block_mask) is LazyBlockMask else _listed_blocks(block_mask)  # type: ignore[arg-type]
    order = order_of(q)
    spec = _translate(q, order, scale, mask_mod, blocks, score_mod)
    if order == "bshd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = attention(spec, q, k, v, return_lse=True) if return_lse else (attention(spec, q, k, v), None)
    if order == "bshd":
        out = out.transpose(1, 2)
    return (out, AuxOutput(lse)) if return_aux is not None else (out, lse) if return_lse else out


def _translate(
    q: Tensor, order: str, scale: float | None, mask_mod: Mod | None, blocks: Mask | None, score_mod: Mod | None
) -> Spec:
    mask, mask_arrays = (None, ()) if mask_mod is None or mask_mod is noop_mask else key_and_arrays(mask_mod, False)
    score, score_arrays = (None, ()) if score_mod is None else key_and_arrays(score_mod, True)
    listed, listed_arrays = (None, ()) if blocks is None else (blocks.key, blocks.arrays)
    arrays = mask_arrays + listed_arrays + score_arrays
    if compiling := is_dynamo_compiling():  # A CPU's 0-d tensor may join those of any device, and cannot be read here.
        arrays = tuple([x if x.ndim else x.to(q.device) for x in arrays])
    spec: Spec = rebuild((_key if compiling else _known_key)(order, scale, mask, listed, score), arrays)
    return spec


def _key(order: str, scale: float | None, *keys: Key | None) -> Key:
    mask, listed, score = [None if key is None else rebuild(key, [None] * count_arrays(key)) for key in keys]
    if mask is not None and not mask.arrays:
        mask = simplified(mask)
    return Spec(layout=order, align="start", scale=scale, mask=both(mask, listed), score=score).key


_known_key = functools.lru_cache(256, typed=True)(_key)


def _listed_blocks(block_mask: BlockMask) -> Mask:
    """`from_kv_blocks` can hide blocks that the mask function keeps."""
    columns = -(-block_mask.seq_lengths[1] // block_mask.BLOCK_SIZE[1])
    rows = block_mask.kv_num_blocks.shape
    keep = block_mask.kv_indices.new_zeros((*rows, columns + 1), dtype=torch.bool)  # The last column takes the unused.
    for counts, indices in (
        (block_mask.kv_num_blocks, block_mask.kv_indices),
        (block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
            keep.scatter_(-1, torch.where(used, indices, columns).clamp(0, columns).long(), True)
    return masks.blocks(with_rank(keep.narrow(-1, 0, columns), 4), block_mask.BLOCK_SIZE)
