"""How alike two profiles are, as far as the choice of a kernel goes.

A profile is a point. One unit is about as much as it takes to change the best tile: a doubling of the rows in a short
sequence, say. Once tiles are full and every core is busy, further doublings count for little.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from attnhub.dispatch.profile import Profile

_TILE = 128
_FEATURE_WEIGHTS = {
    "paged": 3.0,
    "fp8_cache": 3.0,
    "packed": 1.5,
    "bias": 1.2,  # Its tiles take shared memory from the pipeline's stages.
    "scattered_gradients": 1.0,
    "array_gradients": 0.8,
    "softcap": 0.8,
    "score": 0.8,
    "dropout": 0.8,
    "window": 0.5,
    "any_mask": 0.4,
    "deterministic": 0.3,
    "lengths": 0.3,
    "lse": 0.1,
    "sinks": 0.1,
}


def family(profile: Profile) -> Hashable:
    """Profiles of different families say nothing about each other."""
    return profile.which, "float16" if profile.dtype == "bfloat16" else profile.dtype


def point(profile: Profile, cores: int) -> tuple[float, ...]:
    features, backward = profile.features, profile.which == "backward"
    rows, pairs = profile.q_len * profile.group, profile.b * profile.hk
    dense = "packed" not in features  # Packed sequences share tiles.
    query_waves, key_waves = (pairs * math.ceil(size / _TILE) / cores for size in (rows, profile.kv_len))
    return (
        2.0 * math.log2(profile.d),
        1.0 * math.log2(profile.d_v),
        0.8 * (profile.d.bit_count() > 1),
        0.25 * math.log2(profile.group),
        1.0 * any(mask in features for mask in ("causal", "window", "any_mask")),
        1.5 * profile.irregular,
        *(weight * (feature in features) for feature, weight in _FEATURE_WEIGHTS.items()),
        0.9 * _doublings(rows, 16, 512),
        0.8 * _doublings(profile.keys, 32, 2048),
        (0.6 if backward else 0.2) * _doublings(profile.kv_len, 32, 512),
        (0.6 if backward else 0.9) * _doublings(query_waves, 1 / 8, 8),
        0.6 * backward * _doublings(key_waves, 1 / 8, 8),
        1.0 * dense * _waste(rows),
        1.0 * dense * _waste(profile.kv_len),
    )


def _doublings(size: float, low: float, high: float) -> float:
    """log2, with a fifth of the slope outside [low, high]."""
    return 0.8 * math.log2(min(max(size, low), high)) + 0.2 * math.log2(size)


def _waste(size: int) -> float:
    """In doublings, how much more large tiles cover than half-sized ones."""
    half_tiles = math.ceil(size / (_TILE / 2))
    return math.log2((half_tiles + half_tiles % 2) / half_tiles) if half_tiles > 1 else 0.0
