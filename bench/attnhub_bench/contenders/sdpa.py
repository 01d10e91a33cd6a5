"""torch's SDPA, with a dense mask where it needs one. With whichever kernel it picks, it is the peer on a CPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnhub_bench.cases import Case
from attnhub_bench.contenders import mods
from attnhub_bench.contenders.base import Contender, Refused, refuse_features
from attnhub_bench.contenders.layouts import on_bhsd
from attnhub_bench.inputs import Attend, Inputs

LARGEST_DENSE_MASK = 1 << 28


def _is_causal(case: Case) -> bool:
    return case.mask == "causal" and case.sq == case.sk and not case.packed


def _arguments(inputs: Inputs) -> dict[str, Any]:
    """SDPA's keywords for a case. A mask is made additive here, which SDPA would otherwise do in every call."""
    case = inputs.case
    is_causal = _is_causal(case)
    keep, bias = mods.row_mask(inputs), inputs.bias
    if keep is not None and not is_causal:
        bias = torch.where(mods.evaluate(keep, inputs, 0, case.sq), 0.0, -math.inf).to(inputs.q.dtype)
    return {"attn_mask": bias, "is_causal": is_causal, "enable_gqa": case.hq != case.hk}


class Sdpa(Contender):
    def require(self, case: Case) -> None:
        refuse_features(case, "softcap", "sinks", "alibi", "cached", "scaled")
        masks = (case.b if case.changing else 1) * (case.hq if case.mask == "selected" else 1)
        dense = (case.ragged or case.mask != "none") and not _is_causal(case)
        if dense and masks * case.sq * case.sk > LARGEST_DENSE_MASK:
            raise Refused(f"needs a dense mask of {masks} x {case.sq} x {case.sk}")

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        if inputs.case.changing:
            yield on_bhsd(inputs, lambda q, k, v: scaled_dot_product_attention(q, k, v, **_arguments(inputs)))
        else:
            yield on_bhsd(inputs, partial(scaled_dot_product_attention, **_arguments(inputs)))


class MemoryEfficient(Sdpa):
    """SDPA held to its memory-efficient kernel, the only fused one that gives a bias its gradient or takes float32."""

    needs_gpu = True

    def require(self, case: Case) -> None:
        if not case.bias and case.dtype != "float32":
            raise Refused("is timed only where there is a bias, or in float32")
        if case.hq != case.hk:
            raise Refused("does not take grouped heads")
        super().require(case)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), super().prepare(inputs, variant) as attend:
            yield attend
