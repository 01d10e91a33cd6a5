"""The tensors of torch's own attention functions: `[..., heads, tokens, head size]`, with axes that broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

from attnhub.errors import SpecError


def order_of(q: Tensor) -> str:
    """How q is stored: a model's projections give a transposed view of "bshd".

    torch lays out the result and the gradients as q is. Models rely on it: their next `view` is legal, and their
    `reshape` copies nothing.
    """
    strides = q.stride()
    return "bhsd" if strides[-3] >= strides[-2] or q.is_contiguous() else "bshd"


def broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views that agree in their batch axes and have a head axis."""
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    if (
        len(of_q) == len(of_k) == len(of_v) == 4
        and of_q[0] == of_k[0] == of_v[0]
        and of_k[1] == of_v[1]
        and (enable_gqa or of_q[1] == of_k[1])
    ):
        return q, k, v
    if len(of_q) > 2 and of_q[:-2] == of_k[:-2] == of_v[:-2]:
        return q, k, v
    shapes = f"query is {list(of_q)}, key is {list(of_k)} and value is {list(of_v)}"
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise SpecError(f"Each input needs the axes [tokens, head size]: {shapes}.")
    try:
        *kv_batch, hk = torch.broadcast_shapes(of_k[:-2], of_v[:-2], (1,))  # type: ignore[no-untyped-call]
        *batch, hq = torch.broadcast_shapes(of_q[:-2], (*kv_batch, 1 if enable_gqa else hk))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        advice = "" if enable_gqa else " For grouped heads, pass enable_gqa=True."
        raise SpecError(f"The batch and head axes do not broadcast: {shapes}.{advice}") from error
    return q.expand(*batch, hq, -1, -1), k.expand(*batch, hk, -1, -1), v.expand(*batch, hk, -1, -1)
