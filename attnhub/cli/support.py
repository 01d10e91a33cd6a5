"""Backends' capabilities in words: one declaration as a line, and all the built-in ones as a table."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence, Set
from typing import get_args

from attnhub.dispatch.capabilities import Capabilities
from attnhub.dispatch.registry import BUILT_IN, registry
from attnhub.spec.arguments import FLOAT_DTYPES, FP8
from attnhub.spec.problem import FEATURES, INFERENCE_FEATURES, Feature, Pass
from attnhub.spec.sizes import MAX_HEAD_SIZE

_MEANINGS: dict[Feature, str] = {
    "packed": "sequences end to end",
    "lengths": "a length for each sequence",
    "grouped_heads": "fewer key heads than query heads",
    "unequal_head_sizes": "another head size for v",
    "causal": "the causal mask",
    "window": "sliding windows",
    "any_mask": "every other mask",
    "align_start": "a mask on unequal lengths, aligned at the start",
    "align_end": "a mask on unequal lengths, aligned at the end",
    "offsets": "a mask with `q_offset` or `kv_offset`",
    "nonpositive_scale": "a scale of 0 or less",
    "score": "score functions, such as ALiBi",
    "array_gradients": "the gradient of a `[..., sq, sk]` bias",
    "scattered_gradients": "that of any other bias, or of a score's arrays",
    "out_dtype": "a result in another dtype than q's",
    "lse": "returning the log-sum-exp",
    "lse_gradient": "a gradient through it",
    "paged": "a paged cache",
    "strided_pages": "one whose pools are not aligned to 16 bytes",
    "scales": "of quantised inputs",
    "fp8_cache": "fp8 k and v under a 16-bit q",
    "fp8_out": "a result in fp8",
}
_GRADIENTS = frozenset({"array_gradients", "scattered_gradients", "lse_gradient"})  # No forward problem has these.
_LEVELS = ("no", "forward", "both")


def table() -> str:
    """In Markdown. It is the same on every machine, whatever is installed."""
    rows = [(f"`{dtype}`", _cells(dtype=dtype)) for dtype in (*FLOAT_DTYPES, FP8)]
    rows += _head_size_rows()
    for feature in get_args(Feature):
        meaning = f": {_MEANINGS[feature]}" if feature in _MEANINGS else ""
        rows.append((f"`{feature}`{meaning}", _cells(feature=feature)))
    header = ["", *(f"`{name}`" for name in BUILT_IN)]
    lines = [header, ["---"] * len(header), *([label, *cells] for label, cells in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _head_size_rows() -> Iterator[tuple[str, tuple[str, ...]]]:
    """Sizes that fare alike share a row. The evenly spaced sets come first."""
    alike = collections.defaultdict(list)
    for size in range(1, MAX_HEAD_SIZE + 1):
        alike[_cells(head_size=size)].append(size)
    others = []
    for cells, sizes in alike.items():
        spaced = range(sizes[0], sizes[-1] + 1, sizes[1] - sizes[0] if len(sizes) > 1 else 1)
        if list(spaced) == sizes:
            yield f"head sizes {_numbers(spaced)}", cells
        else:
            others.append((f"other head sizes from {sizes[0]} to {sizes[-1]}", cells))
    yield from others


def _cells(dtype: str = "bfloat16", head_size: int = 64, feature: Feature | None = None) -> tuple[str, ...]:
    def runs(declared: Sequence[Capabilities], which: Pass) -> bool:
        absent = feature is None or (feature in _GRADIENTS if which == "forward" else feature == "lse")
        return any(
            which in one.passes
            and dtype in one.dtypes
            and head_size in one.head_sizes
            and (absent or feature in one.features)
            for one in declared
        )

    def level(name: str, platform: str) -> int:
        declared = [
            one
            for one in registry().backends[name].capabilities
            if not one.interpreted and (one.platforms is None or platform in one.platforms)
        ]
        if not runs(declared, "forward"):
            return 0
        if dtype != FP8 and feature not in INFERENCE_FEATURES and runs(declared, "backward"):
            return 2
        return 0 if feature in _GRADIENTS else 1

    def cell(on_gpu: int, on_cpu: int) -> str:
        if on_cpu <= on_gpu:
            return _LEVELS[on_gpu]
        return f"{_LEVELS[on_gpu]}; " * (on_gpu > 0) + f"{_LEVELS[on_cpu]} on a CPU"

    return tuple(cell(level(name, "cuda"), level(name, "cpu")) for name in BUILT_IN)


def summary(declared: Capabilities) -> str:
    place = "any device" if declared.platforms is None else "/".join(sorted(declared.platforms))
    if declared.archs is not None and "cuda" in (declared.platforms or {"cuda"}):
        place += f" (sm {_numbers(declared.archs)})"
    passes = " and ".join(sorted(declared.passes, reverse=True))
    parts = [
        f"{passes} from {'/'.join(sorted(declared.frameworks))} on {place}",
        ", ".join(sorted(declared.dtypes)),
        f"head sizes {_numbers(declared.head_sizes)}",
        *(f"{name} {_numbers(allowed)}" for name, allowed in declared.sizes.items()),
        _features(declared.features),
        *["interpreted"] * declared.interpreted,
        *["only when named"] * declared.named_only,
        *declared.missing_packages(),
    ]
    return "; ".join(parts)


def _features(features: Set[Feature]) -> str:
    missing = sorted((FEATURES | INFERENCE_FEATURES) - features)
    if len(missing) < len(features):
        return f"every feature but {', '.join(missing)}" if missing else "every feature"
    return ", ".join(sorted(features)) or "no features"


def _numbers(allowed: Sequence[int]) -> str:
    if isinstance(allowed, range) and len(allowed) > 2:
        return f"{allowed[0]} to {allowed[-1]}" + (f" by {allowed.step}" if allowed.step != 1 else "")
    return ", ".join(map(str, allowed))
