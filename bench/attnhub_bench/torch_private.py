"""Every use that the benchmarks make of torch's private API."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor


def spin(cycles: int) -> None:
    """Queue a kernel that keeps the current stream busy, and the rest of the GPU idle."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def allocation_changes(profile: Any) -> list[tuple[int, int]]:
    """The address and bytes of each allocation (positive) and release (negative) in a finished profile, in order."""
    events = list(profile.kineto_results.experimental_event_tree())
    for event in events:
        events.extend(event.children)
    changes = [event for event in events if event.tag == torch._C._profiler._EventType.Allocation]
    changes.sort(key=lambda event: event.start_time_ns)
    return [(event.extra_fields.ptr, event.extra_fields.alloc_size) for event in changes]


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, sq: int, sk: int, causal: bool, window: int | None
) -> Tensor:
    """FlashAttention-2 on bshd or packed tensors. Unlike SDPA it takes windows, and aligns causal masks at the end."""
    right = None if window is None else 0
    out: Tensor = torch.ops.aten._flash_attention_forward.default(
        q, k, v, cu_seqlens, cu_seqlens, sq, sk, 0.0, causal, False, window_size_left=window, window_size_right=right
    )[0]
    return out


@contextmanager
def approximate_tanh() -> Iterator[None]:
    """Make Inductor emit the hardware's one-instruction tanh, as the other kernels use, in place of libdevice's."""
    from torch._inductor.codegen.triton import TritonKernelOverrides

    def tanh(x: object) -> str:
        return (
            f"tl.inline_asm_elementwise('tanh.approx.f32 $0, $1;', '=f,f', [({x}).to(tl.float32)], tl.float32, True, 1)"
        )

    with mock.patch.object(TritonKernelOverrides, "tanh", staticmethod(tanh)):
        yield


@contextmanager
def flex_backward_tile(queries: int, keys: int, stages: int, warps: int) -> Iterator[None]:
    """Set FlexAttention's backward tiles.

    `kernel_options` cannot: torch 2.11 rejects a block mask finer than its default tiles before it reads them.
    """
    from torch._inductor.choices import InductorChoices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig

    configs = [
        FlexBwDConfig(queries, keys, queries, min(queries, keys), stages, warps)
    ]  # dq's keys must divide its queries
    with mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", lambda *_: configs):
        yield
