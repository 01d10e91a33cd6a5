"""A padded batch through a kernel for packed sequences: its tokens are gathered, and the result is padded again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhub_bench.inputs import Attend, Inputs


def on_unpadded(inputs: Inputs, kernel: Callable[..., Tensor]) -> Attend:
    """Run `kernel(q, k, v, cu_seqlens=)`. The count of tokens is known, so nothing is read back from the device."""
    keep, total = inputs.keep, sum(inputs.lengths)
    assert keep is not None
    index, gather = (torch.compile(function, dynamic=False, fullgraph=True) for function in (_index, _gather))

    def attend() -> Tensor:
        cu_seqlens, packed_at, padded_at = index(keep, total)
        rows = (x.flatten(0, 1) for x in (inputs.q, inputs.k, inputs.v))
        out = kernel(*_move(gather, padded_at, packed_at, *rows), cu_seqlens=cu_seqlens)
        padded: Tensor = _move(gather, packed_at, padded_at, out)[0]
        return padded.view(*keep.shape, *out.shape[1:])

    return attend


def _index(keep: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """For left padding: cu_seqlens, each padded row's place among the packed ones or -1, and the reverse."""
    ends = keep.sum(1).cumsum(0)
    batch, length = keep.shape
    packed_at = torch.where(keep, ends[:, None] + torch.arange(-length, 0, device=keep.device), -1).flatten()
    token = torch.arange(total, device=keep.device)
    sequence = (token[:, None] >= ends).sum(1).clamp(max=batch - 1)
    return pad(ends, (1, 0)).to(torch.int32), packed_at, (sequence + 1) * length + token - ends[sequence]


def _gather(rows: Tensor, *arrays: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.where(rows[:, None, None] >= 0, array[rows.clamp(min=0)], 0) for array in arrays)


class _Move(torch.autograd.Function):
    """Gathers rows. Its gradient is the gather back, where autograd's own would zero an array and add into it."""

    @staticmethod
    def forward(ctx: Any, gather: Callable[..., Any], there: Tensor, back: Tensor, *arrays: Tensor) -> Any:
        ctx.gather, ctx.back = gather, back
        return gather(there, *(array.detach() for array in arrays))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, None, *ctx.gather(ctx.back, *gradients)


_move: Callable[..., Any] = _Move.apply
