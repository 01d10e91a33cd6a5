"""FlashAttention's function for decoding: it rotates the new tokens, appends them to a cache and attends to that."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnhub import SpecError, UnsupportedError, attention
from attnhub.integrations.flash_attn.options import Window, check_others, either_table, side, translate
from attnhub.integrations.flash_attn.rotary import checked_tables, rotate
from attnhub.integrations.flash_attn.step import Step, capacity
from attnhub.spec.record import brief


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    attention_chunk: int = 0,
    learnable_sink: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    **others: Any,
) -> Any:
    """k and v, if given, are written into the caches from slot `cache_seqlens` on.

    The caches are `[rows, slots, hk, d]`, or with a table `[pages, page_size, hk, d]`.
    """
    if others:
        check_others("flash_attn_with_kvcache", others)
    table = either_table(block_table, page_table)
    arrays = (alibi_slopes, learnable_sink, q_descale, k_descale, v_descale)
    left, right = window_size
    settings = (softmax_scale, causal, left, right, attention_chunk, softcap, 0.0, False)
    only_reads = k is None and v is None and rotary_cos is None and rotary_sin is None
    in_order = (
        cache_batch_idx is None and cache_leftpad is None and _has_rows_for(q, k_cache if table is None else table)
    )
    if only_reads and in_order and (isinstance(cache_seqlens, Tensor) or (cache_seqlens is None and table is None)):
        spec = translate(settings, (*arrays, table, cache_seqlens))
        return attention(spec, q, k_cache, v_cache, return_lse=return_softmax_lse)

    translate(settings, arrays)  # A wrong option raises before the cache changes.
    _check_shapes(q, k_cache, v_cache, table, cache_batch_idx)
    if table is not None and cache_leftpad is not None:
        raise UnsupportedError("flash_attn_with_kvcache cannot take cache_leftpad together with a page table.")
    new = None if only_reads else _new_tokens(q, (k_cache, v_cache), k, v, cache_seqlens)
    tables = None if rotary_cos is None and rotary_sin is None else checked_tables(q, rotary_cos, rotary_sin)
    count = 0 if new is None else new[0].shape[1]
    advancing = causal or attention_chunk or side(left) is not None or side(right) is not None
    q_count = q.shape[1] if advancing else 1  # Without a mask, every query stands at the first new position.
    most = capacity(k_cache, table) - count
    most = most if tables is None else min(most, len(tables[0]) - max(count, q_count))
    with torch.no_grad():  # as in FlashAttention: a cache must not keep every step's graph
        step = Step(q, (k_cache, v_cache), table, cache_seqlens, most, cache_batch_idx, cache_leftpad)
        if new is not None:
            k, v = new
            at = step.positions(count if tables is None else max(count, q_count))
            if tables is not None:
                (q, k), at = rotate(q, k, tables, at, q_count, rotary_interleaved), at[:, :count]
            step.append(at, k, v)
        keys, values, layout = step.contents()
        spec = translate(settings, (*arrays, *layout))
        if cache_leftpad is None:
            return attention(spec, q, keys, values, return_lse=return_softmax_lse)
        out, lse = attention(spec, q.flatten(0, 1), keys, values, return_lse=True)
        out, lse = torch.unflatten(out, 0, q.shape[:2]), torch.unflatten(lse, 1, q.shape[:2]).transpose(0, 1)
        return (out, lse.contiguous()) if return_softmax_lse else out


def _has_rows_for(q: Tensor, rows: object) -> bool:
    return isinstance(rows, Tensor) and rows.shape[:1] == q.shape[:1]


def _check_shapes(q: Tensor, keys: Tensor, values: Tensor, table: Tensor | None, rows: Tensor | None) -> None:
    if table is not None and not (isinstance(table, Tensor) and table.ndim == 2 and table.device == q.device):
        raise SpecError(f"The page table must be a tensor `[rows, pages a row]` on {q.device}, got {brief(table)}.")
    if q.ndim != 4 or keys.ndim != 4 or keys.shape[:-1] != values.shape[:-1]:
        raise SpecError(
            f"q is {list(q.shape)}, k_cache is {list(keys.shape)} and v_cache is {list(values.shape)}. Use "
            "[b, sq, hq, d], and [rows, slots, hk, d] or [pages, page_size, hk, d]."
        )
    name, count = ("k_cache", keys.shape[0]) if table is None else ("The page table", table.shape[0])
    if rows is None and count < q.shape[0]:
        raise SpecError(f"{name} has {count} rows, and needs one for each of q's {len(q)} sequences.")


def _new_tokens(
    q: Tensor, caches: tuple[Tensor, Tensor], k: Tensor | None, v: Tensor | None, used: object
) -> tuple[Tensor, Tensor]:
    if k is None or v is None or used is None:
        raise SpecError("Appending to the cache, and so the rotary embedding, needs all of k, v and cache_seqlens.")
    for name, x, cache in zip("kv", (k, v), caches, strict=True):
        wanted = [q.shape[0], *k.shape[1:2], *cache.shape[2:]]
        if list(x.shape) != wanted or x.dtype != cache.dtype or x.device != cache.device:
            raise SpecError(
                f"{name} is {x.dtype}{list(x.shape)} on {x.device}, but its cache takes {cache.dtype}{wanted} on "
                f"{cache.device}."
            )
    return k, v
