"""The host time that each drop-in adds to `attnhub.attention`: its own, with that call made to do nothing."""

from __future__ import annotations

import importlib.util
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import torch

from attnhub.integrations import flash_attn, flex, sdpa
from attnhub_bench.tables import render

TARGET_US = 5.0
_CALLERS = ("sdpa", "flex.call", "flash_attn.functions", "flash_attn.kvcache", "jax")

Calls = dict[tuple[str, str], Callable[[], object]]


class Added(NamedTuple):
    function: str
    call: str
    microseconds: float


def _torch_calls(device: str) -> Calls:
    q, keep = torch.zeros(2, 4, 16, 8, device=device), torch.ones(2, 1, 16, 16, dtype=torch.bool, device=device)
    view, one, tokens = q.transpose(1, 2).contiguous().transpose(1, 2), q[:, :1].clone(), q[0]
    slopes, angles, ids = q[0, :, 0, 0], q[0, 0, :, :2], torch.zeros(16, dtype=torch.int32, device=device)
    used, offsets = ids[:2], ids[:3]

    def same_document(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i >= j) & (ids[i] == ids[j])

    def alibi(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return s + slopes[h] * (j - i)

    layer = torch.nn.Module()
    layer.slopes = slopes
    lazy = flex.create_block_mask(same_document, None, None, 16, 16)
    listed = torch.nn.attention.flex_attention.create_block_mask(same_document, None, None, 16, 16, device)
    table = torch.arange(len(q), device=device)[:, None]
    attend, cached = sdpa.scaled_dot_product_attention, flash_attn.flash_attn_with_kvcache
    return {
        ("scaled_dot_product_attention", "causal"): lambda: attend(q, q, q, is_causal=True),
        ("scaled_dot_product_attention", "a mask"): lambda: attend(q, q, q, keep),
        ("scaled_dot_product_attention", "transposed views"): lambda: attend(view, view, view, is_causal=True),
        ("flex_attention", "a mask function"): lambda: flex.flex_attention(q, q, q, None, lazy),
        ("flex_attention", "a mask and a score function"): lambda: flex.flex_attention(q, q, q, alibi, lazy),
        ("flex_attention", "a function that reads an object"): lambda: flex.flex_attention(
            q,
            q,
            q,
            lambda s, b, h, i, j: s + layer.slopes[h] * (j - i),  # type: ignore[index]
        ),
        ("flex_attention", "torch's BlockMask"): lambda: flex.flex_attention(q, q, q, None, listed),
        ("flash_attn_func", "causal, ALiBi"): lambda: flash_attn.flash_attn_func(
            q, q, q, causal=True, alibi_slopes=slopes
        ),
        ("flash_attn_varlen_func", "causal"): lambda: flash_attn.flash_attn_varlen_func(
            tokens, tokens, tokens, offsets, offsets, 4, 4, causal=True
        ),
        ("flash_attn_with_kvcache", "reading"): lambda: cached(one, q, q, cache_seqlens=used, causal=True),
        ("flash_attn_with_kvcache", "reading pages"): lambda: cached(one, q, q, cache_seqlens=used, block_table=table),
        ("flash_attn_with_kvcache", "appending"): lambda: cached(one, q, q, one, one, cache_seqlens=used, causal=True),
        ("flash_attn_with_kvcache", "appending, rotary"): lambda: cached(one, q, q, one, one, angles, angles, used),
    }


def _jax_calls() -> Calls:
    import jax.numpy as jnp

    from attnhub.integrations.jax import dot_product_attention, mha

    q, keep, ids = jnp.zeros((2, 16, 4, 8)), jnp.ones((2, 1, 16, 16), bool), jnp.zeros((2, 16), jnp.int32)
    return {
        ("dot_product_attention", "causal, a mask"): lambda: dot_product_attention(q, q, q, mask=keep, is_causal=True),
        ("mha", "causal, segments"): lambda: mha(q, q, q, ids, 0.125, True),
    }


def _nothing(spec: object, q: object, k: object, v: object, *, return_lse: bool = False) -> object:
    return q


def measure_added(device: str, number: int) -> Iterator[Added]:
    """Each time is the CPU time of the quickest of 25 loops of `number` calls, which other processes disturb least."""
    has_jax = importlib.util.find_spec("jax") is not None
    calls = _torch_calls(device) | (_jax_calls() if has_jax else {})

    def microseconds(call: Callable[[], object]) -> float:
        return min(timeit.repeat(call, timer=time.process_time, number=number, repeat=25)) / number * 1e6

    with ExitStack() as patches:
        for module in _CALLERS[: None if has_jax else -1]:
            patches.enter_context(mock.patch(f"attnhub.integrations.{module}.attention", _nothing))
        direct = microseconds(lambda: _nothing(0, 0, 0, 0))
        for (function, label), call in calls.items():
            yield Added(function, label, microseconds(call) - direct)


def format_added(rows: list[Added], *, markdown: bool = False) -> str:
    lines = [
        [*row[:2], f"{row.microseconds:.1f}", "met" if row.microseconds <= TARGET_US else "missed"] for row in rows
    ]
    return render(["drop-in", "call", "added us", f"{TARGET_US:g} us"], lines, labels=2, markdown=markdown)
