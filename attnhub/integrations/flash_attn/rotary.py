"""The rotary embedding of a decoding step."""

from __future__ import annotations

import torch
from torch import Tensor

from attnhub import SpecError
from attnhub.spec.arguments import FP8_LARGEST
from attnhub.spec.record import brief


def checked_tables(q: Tensor, cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None or cos.shape != sin.shape or cos.ndim != 2 or 2 * cos.shape[1] > q.shape[3]:
        raise SpecError(
            f"rotary_cos and rotary_sin are {brief(cos)} and {brief(sin)}. Both must be [positions, n], with n at "
            f"most half of the head size, {q.shape[3]}."
        )
    if torch.float8_e4m3fn in (cos.dtype, sin.dtype):
        raise SpecError("rotary_cos and rotary_sin must have 16 bits or more, also beside an fp8 cache.")
    return cos, sin


def rotate(
    q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor], at: Tensor, q_count: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """q's tokens stand at the first `q_count` of the positions `at`, `[b, n]`, and k's at as many as it has."""
    at, count = at.unsqueeze(-1), k.shape[1]
    cos, sin = tables[0][at], tables[1][at]
    if q.shape[1] == q_count == count and q.dtype is k.dtype and q.shape[3] == k.shape[3]:  # half as many kernels
        q, k = _rotate(torch.cat([q, k], 2), cos, sin, interleaved).split_with_sizes([q.shape[2], k.shape[2]], 2)
        return q, k
    q = _rotate(q, cos[:, :q_count], sin[:, :q_count], interleaved)
    return q, _rotate(k, cos[:, :count], sin[:, :count], interleaved)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first n pairs of each head: neighbours, or entries n apart."""
    if x.dtype is torch.float8_e4m3fn:  # A turned pair may pass the largest value, which a cast would make NaN.
        return _rotate(x.float(), cos, sin, interleaved).clamp(-FP8_LARGEST, FP8_LARGEST).to(x.dtype)
    n = cos.shape[-1]
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(0, n), slice(n, 2 * n))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    real, imaginary, turned = wide[..., first], wide[..., second], x.clone()
    turned[..., first] = torch.addcmul(real * cos, imaginary, sin, value=-1)
    turned[..., second] = torch.addcmul(real * sin, imaginary, cos)
    return turned
