"""The least time that an H100 needs for a case's forward pass."""

from __future__ import annotations

import functools

from attnhub.plugin import FP8
from attnhub.spec.problem import ITEM_SIZES
from attnhub_bench.cases import Case

FLOPS_A_US = {"bfloat16": 8e8, "float16": 8e8, FP8: 1.6e9}
BYTES_A_US = 3e6


@functools.cache
def floor_us(case: Case) -> float | None:
    """The longer of the time for its products and that for its bytes. None for masks other than causal."""
    if case.mask not in ("none", "causal") or case.dtype not in FLOPS_A_US:
        return None
    queries, keys = case.query_lengths(), case.sequence_lengths()
    scores = sum(sq * sk - case.causal * sq * (sq - 1) // 2 for sq, sk in zip(queries, keys, strict=True))
    query_bytes = case.d * ITEM_SIZES[case.dtype] + case.dv * ITEM_SIZES[case.out_dtype]
    key_bytes = (case.d + (0 if case.latent else case.dv)) * ITEM_SIZES[case.kv_dtype]
    moved = sum(queries) * case.hq * query_bytes + sum(keys) * case.hk * key_bytes
    return max(2 * scores * case.hq * (case.d + case.dv) / FLOPS_A_US[case.dtype], moved / BYTES_A_US)
