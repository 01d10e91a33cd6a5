"""A case as an attnhub `Spec`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attnhub
from attnhub import masks, scores
from attnhub_bench.cases import Case, UsageError
from attnhub_bench.inputs import Inputs

# Cases that attnhub has no vocabulary for. To add one, delete its line here and give it a branch below.
NOT_BUILT: dict[str, Callable[[Case], bool]] = {
    "Paged": lambda case: case.page > 0,
}


def missing_feature(case: Case) -> str | None:
    """The name that attnhub lacks to describe this case, if any."""
    return next((name for name, needs in NOT_BUILT.items() if needs(case)), None)


def make_spec(inputs: Inputs) -> attnhub.Spec:
    case = inputs.case
    if feature := missing_feature(case):
        raise UsageError(f"case {case.name} needs {feature}, which attnhub does not have")
    return attnhub.Spec(
        layout=attnhub.Packed(inputs.cu_seqlens) if case.packed else "bshd",
        mask=_mask(inputs),
        align="end" if case.sq < case.sk else None,
        softcap=case.softcap or None,
        sinks=inputs.sinks,
        bias=inputs.bias,
        score=scores.alibi(inputs.slopes) if case.alibi else None,
    )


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
