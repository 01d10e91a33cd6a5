"""The `attention_fn` of flax's `MultiHeadDotProductAttention` (linen) and `MultiHeadAttention` (nnx)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from attnhub import Dropout, Spec, SpecError, UnsupportedError, attention, masks
from attnhub.integrations.extras import extra
from attnhub.integrations.parts import both, with_rank
from attnhub.spec.record import Array, brief

with extra("jax"):
    import jax
    import jax.numpy as jnp

__all__ = ["attention_fn"]

_PLAIN = Spec()


# linen passes only the keywords that this signature names, so it names them all.
def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: object = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: object = None,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
    spec: Spec = _PLAIN,
) -> Array:
    """Takes the arguments of linen's and nnx's `dot_product_attention`. The softmax is never below float32.

    `spec`, bound with `functools.partial`, adds what flax has no argument for: a window, sinks or a softcap.
    """
    if module is not None:
        raise UnsupportedError("sow_weights needs the attention weights, which are never stored. Use flax's function.")
    if einsum_dot_general or qk_attn_weights_einsum or attn_weights_value_einsum:
        raise UnsupportedError("attnhub's kernels do their own products, and cannot call an einsum or a dot_general.")
    if getattr(spec.layout, "order", spec.layout) != "bshd":
        raise SpecError(f"flax's layout is 'bshd', and spec's is {brief(spec.layout)}.")
    q, k, v = (promote_dtype or _promote)((query, key, value), dtype=dtype)
    if is_causal:
        placed = spec.align is not None or spec.q_offset is not None or spec.kv_offset is not None
        spec = spec.replace(mask=both(spec.mask, masks.causal()), align=spec.align if placed else "start")
    if mask is not None:
        spec = _keeping(spec, with_rank(mask.astype(bool), q.ndim))
    if bias is not None:
        bias = with_rank(bias, q.ndim)
        spec = spec.replace(bias=bias if spec.bias is None else bias + spec.bias)
    with _matmul_precision(precision):
        if deterministic or not dropout_rate:
            return attention(spec, q, k, v)
        if dropout_rng is None:
            raise SpecError(f"dropout_rate is {dropout_rate} and deterministic is False, so dropout_rng is required.")
        dropout = Dropout(dropout_rate, dropout_rng)
        if broadcast_dropout:
            return _with_shared_dropout(spec, dropout.rate, dropout_rng, q, k, v)
        return attention(spec.replace(dropout=dropout), q, k, v)


def _with_shared_dropout(spec: Spec, rate: float, rng: Array, q: Array, k: Array, v: Array) -> Array:
    """Every sequence and head drops the same weights: attention over the rest, times their share of the softmax."""
    kept = jax.random.bernoulli(rng, 1 - rate, (q.shape[-3], k.shape[-3]))
    _, whole = attention(spec, q, k, v, return_lse=True)
    out, part = attention(_keeping(spec, kept), q, k, v, return_lse=True)
    share = jnp.exp(part - jnp.where(jnp.isneginf(whole), 0, whole))
    return (out * (share.mT[..., None] / (1 - rate))).astype(out.dtype)


def _keeping(spec: Spec, keep: Array) -> Spec:
    return spec.replace(mask=both(spec.mask, masks.array(keep)))


def _promote(arrays: tuple[Array, ...], dtype: Any) -> list[Array]:
    dtype = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [jnp.asarray(x, dtype) for x in arrays]


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    try:
        name = jax.lax.Precision(precision).name.lower()
    except ValueError as error:
        raise UnsupportedError(
            f"precision must be one jax.lax.Precision or its name, got {brief(precision)}."
        ) from error
    context: contextlib.AbstractContextManager[Any] = jax.default_matmul_precision(name)
    return context
