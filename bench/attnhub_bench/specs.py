"""A case as an attnhub `Spec`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import attnhub
from attnhub import masks, scores
from attnhub_bench.inputs import Attend, Inputs


def make_spec(inputs: Inputs) -> attnhub.Spec:
    case = inputs.case
    return attnhub.Spec(
        layout=_layout(inputs),
        mask=_mask(inputs),
        align="end" if case.sq < case.sk else None,
        softcap=case.softcap or None,
        sinks=inputs.sinks,
        bias=inputs.bias,
        score=scores.alibi(inputs.slopes) if case.alibi else None,
        scales=attnhub.Scales(q=inputs.q_scale, k=inputs.k_scale, v=inputs.v_scale) if case.scaled else None,
    )


def arguments(inputs: Inputs) -> list[Tensor]:
    """q, k and v with their axes in the Spec's order."""
    return [x.transpose(1, 2) if inputs.case.storage == "bhsd" else x for x in (inputs.q, inputs.k, inputs.v)]


def restored(inputs: Inputs, attend: Attend) -> Attend:
    """A call on the `arguments`, with its result's axes put back in q's order."""
    return (lambda: attend().transpose(1, 2)) if inputs.case.storage == "bhsd" else attend


def _layout(inputs: Inputs) -> Any:
    case, order = inputs.case, "bhsd" if inputs.case.storage == "bhsd" else "bshd"
    if case.page:
        return attnhub.Paged(inputs.page_table, inputs.kv_lengths, inputs.cu_seqlens, order=order)
    if case.cached:
        return attnhub.Dense(order, kv_lengths=inputs.kv_lengths)
    return attnhub.Packed(inputs.cu_seqlens) if case.packed else order


def _mask(inputs: Inputs) -> Any:
    case = inputs.case
    match case.mask:
        case "causal":
            return masks.causal()
        case "window":
            return masks.sliding_window(case.window + 1)
        case "documents":
            return masks.causal() & masks.segments(inputs.segment_ids)
        case "prefix":
            return masks.causal() | masks.prefix(case.prefix)
        case "dilated":
            return masks.custom(lambda b, h, i, j: (j <= i) & (i - j <= case.window) & ((i - j) % case.dilation == 0))
        case "padded":
            return masks.causal() & masks.key_padding(inputs.keep)
        case "selected":
            return masks.causal() & masks.selected(inputs.selection, case.block)
        case "neighborhood":
            return masks.neighborhood(case.grid, case.radius)
        case "compressed":
            return masks.compressed()
    assert case.mask == "none", case.mask
    return None
