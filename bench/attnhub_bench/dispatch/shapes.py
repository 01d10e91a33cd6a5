"""The calls to measure: a few kernel structures, since each costs compiles, with many shapes in each."""

from __future__ import annotations

import functools
import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from attnhub.plugin import FP8
from attnhub_bench.cases import Case, load_cases
from attnhub_bench.sampling import between, model_length

Family = list[Case]
"""Cases that share their kernels, any workloads first. Only those with `train` set have a backward pass."""

MOST_FLOPS = 5e11  # in a drawn forward pass: about a millisecond of an H100
MOST_ELEMENTS = 2**27  # in a drawn q or k

_PAGED: dict[str, Any] = {"page": 64, "lengths": (1, 1), "train": False}
_IMAGE: dict[str, Any] = {"b": 16, "sq": 56 * 56, "width": 56, "hq": 8, "mask": "neighborhood"}
_SELECTED: dict[str, Any] = {"b": 4, "sq": 5000, "mask": "selected"}
# Common in models, and absent from the workloads.
_MORE: dict[str, dict[str, Any]] = {
    "causal-128": {"hq": 1, "d": 128, "mask": "causal"},
    "causal-64-grouped": {"hq": 4, "hk": 1, "d": 64, "mask": "causal"},
    "causal-256": {"hq": 2, "hk": 1, "d": 256, "mask": "causal"},
    "window-128": {"hq": 4, "hk": 1, "d": 128, "mask": "window"},
    "window-64": {"hq": 1, "d": 64, "mask": "window"},
    "documents-64": {"hq": 1, "d": 64, "mask": "documents", "lengths": (1, 1)},
    "padded-64": {"hq": 2, "hk": 1, "d": 64, "mask": "padded", "lengths": (1, 1)},
    "bias-128": {"hq": 4, "hk": 1, "d": 128, "bias": True},
    "packed-128": {"hq": 1, "d": 128, "packed": True, "lengths": (1, 1)},
    "float32-64": {"hq": 1, "d": 64, "dtype": "float32", "mask": "causal"},
    "decode-64": {"hq": 1, "d": 64, "train": False},
    "decode-256": {"hq": 2, "hk": 1, "d": 256, "train": False},
    "decode-128-ragged": {"hq": 4, "hk": 1, "d": 128, "lengths": (1, 1), "train": False},
    "paged-64": {"hq": 8, "hk": 1, "d": 64, **_PAGED, "page": 256},
    "paged-64-fp8": {"hq": 8, "hk": 1, "d": 64, **_PAGED, "fp8_cache": True},
    "mixed-128-fp8": {"hq": 4, "hk": 1, "d": 128, **_PAGED, "mask": "causal", "packed": True, "fp8_cache": True},
    "mixed-64": {"hq": 1, "d": 64, **_PAGED, "mask": "causal", "packed": True},
    "documents-32": {"hq": 1, "d": 32, "mask": "documents", "lengths": (1, 1)},
    "padded-48": {"hq": 5, "hk": 1, "d": 48, "mask": "padded", "lengths": (1, 1)},
    "full-80-grouped": {"hq": 4, "hk": 1, "d": 80},
    "packed-192": {"hq": 4, "hk": 1, "d": 192, "dv": 128, "packed": True, "lengths": (1, 1)},
    "selected-64-grouped": {**_SELECTED, "hq": 16, "hk": 4, "d": 64, "blocks": 16, "block": 64},
    "selected-128": {**_SELECTED, "hq": 8, "d": 128, "blocks": 8, "block": 32},
    **{
        f"image-{d}-radius-{radius}": {**_IMAGE, "d": d, "radius": radius}
        for d, radius in ((32, 3), (64, 1), (64, 4), (64, 8), (128, 2), (128, 3), (128, 6))
    },
}
# Only the check draws from these, to see how far the measurements carry to other kernels.
_HELD_OUT: dict[str, dict[str, Any]] = {
    "causal-96": {"hq": 1, "d": 96, "mask": "causal"},
    "causal-128-group-7": {"hq": 7, "hk": 1, "d": 128, "mask": "causal"},
    "decode-64-grouped": {"hq": 8, "hk": 1, "d": 64, "train": False},
}


def to_ship(shapes_each: int) -> list[Family]:
    """The workloads, and drawn shapes for each structure."""
    rng = random.Random("shipped")
    families = [family + _draw(family[0], shapes_each, rng) for family in _workloads()]
    return families + [_draw(model, shapes_each, rng) for model in _models(_MORE)]


def unmeasured(count: int, seed: int) -> list[Family]:
    """Random shapes, dealt over all the structures in a random order."""
    rng = random.Random(f"check {seed}")
    models = [family[0] for family in _workloads()] + _models(_MORE) + _models(_HELD_OUT)
    models = [model for model in models if not _has_one_length(model)]
    rng.shuffle(models)
    shares = [len(range(place, count, len(models))) for place in range(len(models))]
    return [_draw(model, share, rng) for model, share in zip(models, shares, strict=True) if share]


def _models(described: dict[str, dict[str, Any]]) -> list[Case]:
    return [Case.of(name, **{"sq": 1, "train": True} | fields) for name, fields in described.items()]


def structure(case: Case) -> Hashable:
    """Equal for cases that share their kernels."""
    sizes = (case.dtype, case.kv_dtype, case.d, case.dv, case.hq // case.hk, case.page, case.radius)
    return *sizes, case.mask, case.packed, case.cached, case.softcap, case.sinks, case.alibi, case.bias, case.train


def stages(family: Family) -> list[Family]:
    """The workloads with the smallest shape, on which answers are checked, and then each other shape alone."""
    smallest = min(range(len(family)), key=lambda n: scores_in(family[n]))
    first = [n for n, case in enumerate(family) if n == smallest or case in _workload_cases()]
    return [[family[n] for n in first], *([case] for n, case in enumerate(family) if n not in first)]


def scores_in(case: Case) -> int:
    return case.b * case.hq * case.sq * case.sk


@functools.cache
def _workload_cases() -> list[Case]:
    return list(load_cases().values())


def _workloads() -> list[Family]:
    families: dict[Hashable, Family] = {}
    for case in _workload_cases():
        families.setdefault(structure(case), []).append(case)
    return list(families.values())


def _draw(model: Case, count: int, rng: random.Random) -> Family:
    """A Latin hypercube over length and amount of work, so that few shapes leave no large gap."""
    if _has_one_length(model):
        return [_smaller_batch(model, amount) for amount in _strata(min(count, 3), rng)]
    lengths, amounts = (_strata(count, rng) for _ in range(2))
    draw = _prefill_shape if model.train or model.dtype == FP8 else _mixed_shape if model.mixed else _decode_shape
    return [draw(model, length, amount, rng) for length, amount in zip(lengths, amounts, strict=True)]


def _has_one_length(model: Case) -> bool:
    """Its grid, blocks or window are sized for the workload's length, so only its batch and heads are drawn."""
    return model.mask in ("neighborhood", "selected", "dilated")


def _smaller_batch(model: Case, amount: float) -> Case:
    hk = between(1, model.hk, amount)
    return replace(model, b=between(1, model.b, amount), hq=hk * (model.hq // model.hk), hk=hk)


def _strata(count: int, rng: random.Random) -> Sequence[float]:
    return [(stratum + rng.random()) / count for stratum in rng.sample(range(count), count)]


def _prefill_shape(model: Case, length: float, amount: float, rng: random.Random) -> Case:
    group, width = model.hq // model.hk, model.d + model.dv
    longest = 2048 if model.bias else 16384
    sq = sk = model_length(16, 4096, length, rng) if model.ragged else model_length(32, longest, length, rng)
    if model.mask == "compressed":
        sk = max(sq // 16, 2)
    elif model.mask == "none" and not model.ragged and rng.random() < 0.3:
        sk = model_length(32, min(longest, 4096), rng.random(), rng)
    window = model_length(16, max(sq, 16), rng.random(), rng) - 1 if model.mask == "window" else 0
    keys = min(sk, window + 1) if window else sk / (1 if model.mask == "none" else 2)
    flops = MOST_FLOPS / (30 if model.dtype == "float32" else 1)
    most_pairs = min(flops / (2 * width * group * sq * keys), MOST_ELEMENTS / (model.d * max(group * sq, sk)))
    pairs = between(max(most_pairs / 256, 1), most_pairs, amount)
    hk = min(rng.choice((1, 2, 4, 8) if group > 2 else (4, 8, 12, 16, 32)), pairs)
    sizes: dict[str, Any] = {"b": pairs // hk, "sq": sq, "sk": sk}
    if model.ragged:
        tokens = sq * max(pairs // hk, 2)
        sizes = {"b": 1, "sq": tokens, "sk": tokens, "lengths": (sq, rng.uniform(0.2, 1.0))}
    elif model.mask == "padded":
        sizes["lengths"] = (sq * rng.uniform(0.3, 0.8), rng.uniform(0.2, 1.0))
    prefix = max(int(sq * rng.uniform(0.05, 0.5)), 1) if model.mask == "prefix" else 0
    return replace(model, **sizes, hq=hk * group, hk=hk, window=window, prefix=prefix)


def _decode_shape(model: Case, length: float, amount: float, rng: random.Random) -> Case:
    sk, sq = model_length(128, 65536, length, rng), rng.choice((1, 1, 1, 1, 2, 4, 8, 32))
    pairs = between(2, min(2 * MOST_ELEMENTS / (sk * model.d), 2048), amount)
    hk = min(rng.choice((2, 4, 8, 16)), pairs)
    if model.latent:  # Its one key head has so many queries that a step brings few tokens.
        sq, hk = min(sq, 2), 1
    lengths = (sk * rng.uniform(0.2, 0.8), rng.uniform(0.2, 1.0)) if model.cached else None
    return replace(model, b=pairs // hk, sq=sq, sk=sk, hq=hk * (model.hq // model.hk), hk=hk, lengths=lengths)


def _mixed_shape(model: Case, length: float, amount: float, rng: random.Random) -> Case:
    chunk, prefills, hk = model_length(32, 2048, length, rng), rng.choice((0, 1, 1, 2, 4)), rng.choice((2, 4, 8))
    sizes: dict[str, Any] = {"b": prefills + between(1, 128, amount), "sq": chunk, "sk": 8192, "prefills": prefills}
    lengths = between(128, 1024, rng.random()), rng.uniform(0.2, 1.0)
    return replace(model, **sizes, hq=hk * (model.hq // model.hk), hk=hk, lengths=lengths)
