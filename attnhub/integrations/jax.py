"""Drop-ins for `jax.nn.dot_product_attention` and for Pallas's `mha`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from attnhub import Dense, Spec, SpecError, attention, masks
from attnhub.integrations.extras import extra
from attnhub.integrations.parts import both, window, with_rank
from attnhub.integrations.templates import templated
from attnhub.spec import arguments
from attnhub.spec.record import Array, brief, is_array

with extra("jax"):
    import jax
    import jax.numpy as jnp

__all__ = ["dot_product_attention", "mha"]


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Takes JAX's arguments. Whichever `implementation` is named, attnhub chooses the kernel."""
    if implementation is not None:
        arguments.choice("implementation", implementation, ("xla", "cudnn"))
    q = query if isinstance(query, jax.Array) else jnp.asarray(query)
    if scale is not None and is_array(scale):
        q, scale = (q * scale).astype(q.dtype), 1.0
    lengths, kv_lengths = _lengths(query_seq_lengths), _lengths(key_value_seq_lengths)
    if lengths is not None and kv_lengths is None:  # A layout's `lengths` would cut the keys too.
        kv_lengths = np.full(lengths.shape, key.shape[-3], np.int32)
    spec = _translate(
        (scale, is_causal, *_sides(local_window_size)),
        (lengths, kv_lengths, _pairs(mask, q), _pairs(bias, q), None),
    )
    if not return_residual:
        return attention(spec, q, key, value)
    out, lse = attention(spec, q, key, value, return_lse=True)
    return out, jax.lax.stop_gradient(lse).mT.astype(out.dtype)


def mha(
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    sm_scale: float = 1.0,
    causal: bool = False,
    block_sizes: object = None,
    backward_pass_impl: str = "triton",
    num_warps: int | None = None,
    num_stages: int = 2,
    grid: tuple[int, ...] | None = None,
    interpret: bool = False,
    debug: bool = False,
    return_residuals: bool = False,
) -> Any:
    """Takes Pallas's arguments. Those from `block_sizes` to `debug` set up its kernel, and attnhub chooses its own."""
    spec = _translate((sm_scale, causal, None, None), (None, None, None, None, segment_ids))
    if not return_residuals:
        return attention(spec, q, k, v)
    out, lse = attention(spec, q, k, v, return_lse=True)
    return [out, lse * math.log2(math.e)]


@templated()
def _translate(scale: float | None, causal: bool, left: int | None, right: int | None, *arrays: Array | None) -> Spec:
    lengths, kv_lengths, keep, bias, ids = arrays
    mask = window(left, 0 if causal else right)
    mask = both(both(mask, None if keep is None else masks.array(keep)), None if ids is None else masks.segments(ids))
    return Spec(layout=Dense("bshd", lengths, kv_lengths), mask=mask, align="start", scale=scale, bias=bias)


def _lengths(given: Any) -> Array | None:
    return np.asarray(given, np.int32) if isinstance(given, list | tuple) else given


def _sides(size: Any) -> tuple[Any, ...]:
    if size is None:
        return None, None
    sides = arguments.integers("local_window_size", size, 0, (1, 2))
    return sides[0], sides[-1]


def _pairs(given: Array | None, q: Array) -> Array | None:
    if given is None:
        return None
    if not is_array(given):
        raise SpecError(f"mask and bias must be arrays, got {brief(given)}.")
    return given[0] if given.ndim == 4 and q.ndim == 3 and given.shape[0] == 1 else with_rank(given, q.ndim)
