"""Random realistic calls, to find where attnhub is slow away from the workloads."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

from attnhub.plugin import FP8
from attnhub.spec.problem import ITEM_SIZES
from attnhub_bench.cases import MASKS, STORAGES, Case
from attnhub_bench.sampling import between, model_length

PREFIX = "drawn."
# Dealt in turn, so that a few draws cover them all. A mask's name stands for self-attention under it.
KINDS = (*MASKS, "packed", "cross", "chunk", "decode", "cached", "paged", "mixed")
LONGEST = 2**17
LARGEST_BATCH = 4096
LARGEST_SUMMED_BATCH = 256  # The check visits every sequence for sinks or a bias.
MOST_FLOPS = 1e13  # forward, in 16 bits: about 15 ms of an H100
MOST_BYTES = 2**28  # in q, in k, or in a bias
MOST_CHECKED_SCORES = LONGEST**2  # The check computes a key head's scores, hidden or not.
FEWEST_TRAINED_KEYS = 16  # With one key dq is zero, and has no relative error.

_HEAD_SIZES = {(d, d): 1 for d in (32, 40, 48, 72, 80, 96, 112, 160)}
_HEAD_SIZES |= {(64, 64): 5, (128, 128): 7, (192, 128): 1, (256, 256): 2}
_GROUPS = {1: 10, 2: 2, 3: 1, 4: 4, 5: 1, 6: 1, 7: 1, 8: 3, 12: 1, 16: 2}
_DTYPES = {"bfloat16": 13, "float16": 4, "float32": 2, FP8: 1}
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", FP8: "fp8"}
_FLAGS = ("softcap", "sinks", "alibi", "bias", "fp8_cache", "latent")


def draw_cases(count: int, seed: int) -> dict[str, Case]:
    """By name. A case depends only on its number and the seed."""
    cases = (_draw(n, KINDS[n % len(KINDS)], random.Random(f"{seed} {n}")) for n in range(count))
    return {case.name: case for case in cases}


def _draw(number: int, kind: str, rng: random.Random) -> Case:
    """Lengths and heads are drawn until the least batch fits the limits, and then a batch that does."""
    while True:
        fields = _shape(kind, rng) | _heads_and_dtype(rng)
        case = Case.of(kind, **fields | _variant(kind, fields["dtype"], rng))
        if (room := _room(case)) >= 1:
            break
    if not case.ragged:
        most = LARGEST_SUMMED_BATCH if case.sinks or case.bias else LARGEST_BATCH
        # The root favours large batches, which fill a GPU. One in ten is the largest that fits.
        fraction = min(1.05 * rng.random() ** 0.5, 1)
        case = replace(case, b=between(case.b, min(int(room) * case.b, most), fraction))
    trains = not (case.cached or case.scaled or kind == "decode") and case.sk >= FEWEST_TRAINED_KEYS
    case = replace(case, train=trains, storage=rng.choice([one for one in STORAGES if case.can_store(one)]))
    return replace(case, name=f"{PREFIX}{number}.{kind}-{_describe(case)}")


def _shape(kind: str, rng: random.Random) -> dict[str, Any]:
    """The lengths, layout and mask."""

    def length(low: int, high: int = LONGEST) -> int:
        return min(model_length(low, high, rng.random(), rng), high)

    def spread(median: float) -> dict[str, Any]:
        return {"lengths": (max(round(median), 1), round(rng.uniform(0.2, 1.2), 2))}

    def cache(sk: int) -> dict[str, Any]:
        page = 0 if kind == "cached" else rng.choice((16, 16, 32, 64, 128, 256))
        return {"sk": sk, "page": page, **spread(sk * rng.uniform(0.1, 0.8))}

    sq, few = length(64), rng.choice((1, 1, 1, 1, 2, 3, 4, 8))
    match kind:
        case "none" | "causal":
            return {"sq": length(1), "mask": kind}
        case "window":
            return {"sq": sq, "mask": kind, "window": length(16, sq // 2) - 1}
        case "dilated":
            return {"sq": sq, "mask": kind, "window": length(32, sq) - 1, "dilation": rng.choice((2, 3, 4, 8))}
        case "prefix":
            return {"sq": sq, "mask": kind, "prefix": length(4, sq // 2)}
        case "padded":
            return {"sq": sq, "mask": kind, **spread(sq * rng.uniform(0.3, 0.8))}
        case "selected":
            return {"sq": length(2048), "mask": kind, "blocks": rng.choice((8, 16)), "block": rng.choice((32, 64))}
        case "neighborhood":
            width = length(14, 256)
            return {"sq": width * length(14, 256), "mask": kind, "width": width, "radius": rng.randint(1, 6)}
        case "compressed":
            sq = length(1024)
            return {"sq": sq, "sk": sq // rng.choice((16, 32, 64)), "mask": kind}
        case "documents" | "packed":
            sq, mask = length(2048), kind if kind == "documents" else rng.choice(("none", "causal"))
            median = length(max(sq // LARGEST_BATCH, 16), sq // 4)
            return {"sq": sq, "mask": mask, "packed": kind == "packed", **spread(median)}
        case "cross":
            return {"sq": sq, "sk": length(16, 4096)}
        case "chunk":
            sq = length(16, 2048)
            return {"sq": sq, "sk": length(2 * sq), "mask": "causal"}
        case "decode":
            return {"sq": few, "sk": length(16), "mask": "causal" if few > 1 else "none"}
        case "cached" | "paged":
            return {"sq": few, **cache(length(128))}
    assert kind == "mixed", kind
    chunk, prefills = length(32, 2048), rng.randint(1, 4)
    sizes = {"b": prefills + 1, "sq": chunk, "prefills": prefills}
    return {**sizes, "mask": "causal", "packed": True, **cache(length(2 * prefills * chunk))}


def _heads_and_dtype(rng: random.Random) -> dict[str, Any]:
    (d, dv), group, dtype = (_weighted(table, rng) for table in (_HEAD_SIZES, _GROUPS, _DTYPES))
    hk = rng.choice((1, 2, 4, 8) if group > 2 else (1, 4, 8, 12, 16, 32))
    return {"hq": hk * group, "hk": hk, "d": d, "dv": dv, "dtype": dtype}


def _variant(kind: str, dtype: str, rng: random.Random) -> dict[str, Any]:
    """At most one further feature, of those that models use with this kind of call."""
    options: list[dict[str, Any]] = []
    if kind in ("causal", "window", "chunk", "decode", "paged", "mixed"):
        options += [{"softcap": rng.choice((30.0, 50.0))}, {"sinks": True}]
    if kind in ("causal", "chunk", "documents"):
        options.append({"alibi": True})
    if kind in ("none", "cross"):
        options.append({"bias": True})
    if kind in ("decode", "cached", "paged", "mixed") and ITEM_SIZES[dtype] == 2:
        options.append({"fp8_cache": True})
    if kind == "paged":
        options.append({"latent": True, "hq": 16, "hk": 1, "d": 256, "dv": 192})
    return rng.choice(options) if options and dtype != FP8 and rng.random() < 0.5 else {}


def _weighted(weights: dict[Any, int], rng: random.Random) -> Any:
    return rng.choices(list(weights), list(weights.values()))[0]


def _room(case: Case) -> float:
    """How many times the case's batch fits the limits. Every sequence counts as full, and most masks as dense."""
    size = ITEM_SIZES[case.out_dtype]  # fp8 inputs are rounded from such arrays
    keys = max(case.sequence_lengths()) if case.ragged else case.window + 1 if case.window else case.sk
    checked = max(case.query_lengths()) * (keys if case.ragged else case.sk) * case.hq // case.hk
    if checked > MOST_CHECKED_SCORES or case.bias * case.hq * case.sq * case.sk * size > MOST_BYTES:
        return 0
    flops = 2 * case.b * case.hq * case.sq * keys * (case.d + case.dv) * (30 if case.dtype == "float32" else 1)
    largest = case.b * max(case.sq * case.hq, case.sk * case.hk) * case.d * size
    return min(MOST_FLOPS / flops, MOST_BYTES / largest)


def _describe(case: Case) -> str:
    heads = f"h{case.hq}:{case.hk}-d{case.d}" + f":{case.dv}" * (case.dv != case.d)
    flags = [flag for flag in _FLAGS if getattr(case, flag)] + [case.storage] * (case.storage != "bshd")
    return "-".join([f"{case.b}x{case.sq}x{case.sk}", heads, _SHORT_DTYPES[case.dtype], *flags])
