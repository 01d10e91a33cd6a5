"""The one place that checks a call and turns it into a Problem."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnhub.errors import SpecError
from attnhub.spec import dropout, expr, scales, sequences
from attnhub.spec.arguments import FLOAT_DTYPES, FP8
from attnhub.spec.data import Data, Sizes, Slot
from attnhub.spec.lowering import MaskLowering
from attnhub.spec.positions import Positions
from attnhub.spec.problem import ArrayInfo, Device, Feature, Problem, Slots, pools_readable
from attnhub.spec.scoring import fit_scale, lower_score
from attnhub.spec.sizes import sizes_of
from attnhub.spec.spec import Spec
from attnhub.spec.windows import as_window


class Context(NamedTuple):
    """What the framework and the caller add to a Spec."""

    framework: str
    device: Device
    lse: bool = True
    deterministic: bool = False
    tf32: bool = False
    batch: tuple[int, ...] | None = None  # a Dense call's leading axes, if the caller flattened other than one
    has_float64: bool = True  # Unless it is enabled, JAX makes float32 of it.


def check(
    spec: Spec, q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, arrays: Sequence[ArrayInfo], context: Context
) -> Problem:
    """`arrays` describes `spec.arrays`."""
    given = spec.with_arrays(map(Slot, range(len(arrays)))).fields()
    layout: dict[str, Any] = (
        {"order": given["layout"]} if isinstance(given["layout"], str) else given["layout"].fields()
    )
    sizes = _sizes(layout, q, k, v, arrays)
    sizes = sizes._replace(batch=sizes.batch if context.batch is None else context.batch)
    usual_dtype = _out_dtype(q, k, v)
    if sizes.pages and (given["align"], given["q_offset"], given["kv_offset"]) == (None, None, None):
        given["align"] = "end"

    data = Data(sizes, arrays)
    slots = sequences.resolve(layout, data) | {"sinks": given["sinks"], "bias": given["bias"]}
    bounds = sequences.lower(slots, data)
    if given["sinks"] is not None:
        data.check("sinks", given["sinks"], FLOAT_DTYPES, {"[hq]": (sizes.hq,)})
    own_keys = layout.get("cu_seqlens_k") is not None or layout.get("kv_lengths") is not None
    at = Positions(data, given["align"], given["q_offset"], given["kv_offset"], own_keys)
    last_query_only = sizes.sq == 1 and given["align"] == "end" and bounds.faulty is expr.FALSE
    if last_query_only and given["mask"] is not None and as_window(given["mask"]) == (None, 0):
        given["mask"] = None  # It hides nothing, and more backends take a call without one.
    mask, most_keys, grid = MaskLowering(data, at).lower(given["mask"])
    score = lower_score(given["score"], given["bias"], data, at)
    scored = (*(given["score"].arrays if given["score"] else ()), given["bias"])
    dropping = given["dropout"] and dropout.lower(given["dropout"], data, at.p_if_stated, at.r)
    scaling = given["scales"] and scales.lower(given["scales"], data)
    at.require_32_bits()
    conditions = () if mask is expr.TRUE and score is None and dropping is None else tuple(data.conditions)
    for condition in conditions:
        bounds = bounds._replace(faulty=bounds.faulty | ~condition.holds)
    window = None if mask is expr.TRUE else as_window(given["mask"])
    scale = 1 / math.sqrt(sizes.d) if given["scale"] is None else given["scale"]
    scale, softcap = fit_scale(scale, given["softcap"], q.dtype)
    out_dtype = given["out_dtype"] or usual_dtype
    if out_dtype == "float64" and not context.has_float64:
        out_dtype = "float32"

    uses: dict[Feature, bool] = {
        "packed": sizes.layout == "packed",
        "lengths": slots["lengths"] is not None or slots["kv_lengths"] is not None,
        "grouped_heads": sizes.hq != sizes.hk,
        "unequal_head_sizes": sizes.d != sizes.d_v,
        "causal": window == (None, 0),
        "window": window not in (None, (None, 0)),
        "any_mask": mask is not expr.TRUE and window is None,
        "nonpositive_scale": scale <= 0,
        "softcap": softcap is not None,
        "sinks": given["sinks"] is not None,
        "score": given["score"] is not None,
        "bias": given["bias"] is not None,
        "dropout": dropping is not None,
        "out_dtype": out_dtype != usual_dtype,
        "lse": context.lse,
        "deterministic": given["deterministic"] or context.deterministic,
        "paged": sizes.pages is not None,
        "strided_pages": sizes.pages is not None and not pools_readable(context.device, k, v),
        "scales": scaling is not None,
        "fp8_cache": k.dtype != q.dtype,
        "fp8_out": out_dtype == FP8,
    }
    return Problem(
        framework=context.framework,
        device=context.device,
        **sizes._asdict(),
        q=q.canonical(),
        k=k.canonical(),
        v=v.canonical(),
        out_dtype=out_dtype,
        tf32=context.tf32 and q.dtype == "float32",
        scale=scale,
        softcap=softcap,
        sequences=bounds,
        mask=None if mask is expr.TRUE else mask,
        window=window,
        grid=grid,
        most_keys=most_keys,
        score=score,
        dropout=dropping,
        arrays=tuple(array.canonical() for array in arrays),
        array_names=tuple(data.names),
        numbers=tuple(data.numbers),
        slots=Slots(**{name: None if slot is None else slot.position for name, slot in slots.items()}),
        features=frozenset(at.features | {feature for feature, used in uses.items() if used}),
        scales=scaling,
        conditions=conditions,
        differentiable=tuple(slot.position for slot in scored if slot and arrays[slot.position].dtype in FLOAT_DTYPES),
    )


def for_backward(
    problem: Problem,
    dout: ArrayInfo | None = None,
    *,
    dlse: bool,
    differentiated: Sequence[int] = (),
    own_residuals: bool = False,
) -> Problem:
    """The problem of the backward pass. dout is contiguous unless described."""
    bias = problem.slots.bias
    tiled = bias is not None and problem.arrays[bias].shape[-2:] == (problem.sq, problem.sk)
    uses: dict[Feature, bool] = {
        "lse_gradient": dlse,
        "array_gradients": bool(differentiated),
        "scattered_gradients": any(slot != bias or not tiled for slot in differentiated),
    }
    features = problem.features - {"lse"} | {feature for feature, used in uses.items() if used}
    return dataclasses.replace(
        problem,
        dout=(dout or problem.out).canonical(),
        features=features,
        differentiated=tuple(differentiated),
        own_residuals=own_residuals,
    )


def check_residuals(problem: Problem, given: dict[str, ArrayInfo]) -> None:
    """Checks the out, lse, dout and dlse that a caller hands to the backward pass."""
    for name, info in given.items():
        wanted = problem.lse if name.endswith("lse") else problem.out
        if info[:2] != wanted[:2]:
            raise SpecError(
                f"{name} is {info.dtype}{list(info.shape)}, but this call's is {wanted.dtype}{list(wanted.shape)}."
            )


def differentiated(problem: Problem, wanted: Sequence[bool]) -> tuple[int, ...]:
    """`Problem.differentiated`, given which of the spec's arrays the caller differentiates. Raises if one has none."""
    slots = [slot for slot, asked in enumerate(wanted) if asked and slot != problem.slots.sinks]
    for slot in slots:
        if slot not in problem.differentiable:
            name = problem.array_names[slot] or "An array that the custom function does not read"
            raise SpecError(f"{name} has no gradient. Detach it, or stop its gradient.")
    return tuple(slots)


def _sizes(layout: dict[str, Any], q: ArrayInfo, k: ArrayInfo, v: ArrayInfo, arrays: Sequence[ArrayInfo]) -> Sizes:
    paging = None
    if "page_table" in layout:
        table = arrays[layout["page_table"].position].shape
        if len(table) != 2:
            raise SpecError(f"page_table has shape {list(table)}. Use [b, pages]: each sequence's pages, in order.")
        paging = layout["order"], table[1]
    if layout.get("cu_seqlens") is None:
        return sizes_of(layout["order"], q, k, v, paging=paging)
    offsets = arrays[layout["cu_seqlens"].position].shape
    if len(offsets) != 1 or offsets[0] == 0:
        raise SpecError(f"cu_seqlens has shape {list(offsets)}. Use [b + 1]: each sequence's start, then the end.")
    return sizes_of("packed", q, k, v, offsets[0] - 1, paging)


def _out_dtype(q: ArrayInfo, k: ArrayInfo, v: ArrayInfo) -> str:
    """The default one."""
    if k.dtype != v.dtype or (q.dtype != k.dtype and (k.dtype != FP8 or q.dtype not in ("float16", "bfloat16"))):
        cache = f" Only a 16-bit q may differ, over k and v of {FP8}." * ("float8" in k.dtype + v.dtype + q.dtype)
        raise SpecError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}.{cache}")
    if q.dtype not in (*FLOAT_DTYPES, FP8):
        raise SpecError(f"q, k and v have dtype {q.dtype}. Use {' or '.join((*FLOAT_DTYPES, FP8))}.")
    return "bfloat16" if q.dtype == FP8 else q.dtype
