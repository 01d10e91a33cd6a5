"""A case's tensors, and the call that is timed on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from attnhub_bench.cases import Case

Attend = Callable[[], Tensor]
"""Computes a case's attention and returns `out` in q's layout."""

Step = Callable[[], tuple[Tensor, ...]]
"""Returns `out`, followed in training by the gradients of `Inputs.leaves`."""


@dataclass(frozen=True)
class Inputs:
    case: Case
    q: Tensor  # [b, sq, hq, d], or [sq, hq, d] when packed
    k: Tensor  # likewise, or [pages, page, hk, d] when paged
    v: Tensor
    dout: Tensor | None  # present in training
    lengths: list[int]  # keys in each sequence
    sinks: Tensor | None = None  # [hq]
    slopes: Tensor | None = None  # [hq]
    cu_seqlens: Tensor | None = None  # [sequences + 1], when ragged
    segment_ids: Tensor | None = None  # [sq], when ragged
    page_table: Tensor | None = None  # [b, pages a sequence]
    kv_lengths: Tensor | None = None  # [b], when paged

    @property
    def leaves(self) -> dict[str, Tensor]:
        """What training differentiates, by name."""
        leaves = {"q": self.q, "k": self.k, "v": self.v}
        return leaves if self.sinks is None else leaves | {"sinks": self.sinks}

    def step(self, attend: Attend) -> Step:
        """The forward pass, or in training the forward and backward passes."""
        leaves, dout = tuple(self.leaves.values()), self.dout
        if dout is None:
            return lambda: (attend(),)

        def train() -> tuple[Tensor, ...]:
            out = attend()
            return out.detach(), *torch.autograd.grad(out, leaves, dout)

        return train


def make_inputs(case: Case, device: str | torch.device = "cuda", *, train: bool = False, seed: int = 0) -> Inputs:
    """Random inputs, the same for one case, device and seed."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, dtype: str = case.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype), device=device)

    lengths = case.sequence_lengths()
    batch = () if case.packed else (case.b,)
    q_tokens, k_tokens = (*batch, case.sq), (*batch, case.sk)
    extras: dict[str, Tensor] = {}
    if case.ragged:
        extras["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        extras["segment_ids"] = torch.repeat_interleave(torch.tensor(lengths)).to(device, torch.int32)
    if case.page:
        page_table, pages = _shuffled_pages(case, lengths, seed)
        extras["page_table"] = page_table.to(device)
        extras["kv_lengths"] = torch.tensor(lengths, dtype=torch.int32, device=device)
        k_tokens = (pages, case.page)
    if case.alibi:
        extras["slopes"] = torch.exp2(torch.arange(1, case.hq + 1, device=device) * (-8 / case.hq))

    q, k, v = (
        normal(*q_tokens, case.hq, case.d),
        normal(*k_tokens, case.hk, case.d),
        normal(*k_tokens, case.hk, case.dv),
    )
    # With unit logits, a kernel that ignored the cap or the sinks would be within the check's tolerance.
    if case.softcap:
        q *= 4
    if case.sinks:
        extras["sinks"] = normal(case.hq, dtype="float32") + 3
    inputs = Inputs(case, q, k, v, normal(*q_tokens, case.hq, case.dv) if train else None, lengths, **extras)
    for leaf in inputs.leaves.values():
        leaf.requires_grad_(train)
    return inputs


def _shuffled_pages(case: Case, lengths: list[int], seed: int) -> tuple[Tensor, int]:
    """A page table, and the size of a pool that just holds its sequences. Unused entries are 0."""
    counts = torch.tensor([-(-length // case.page) for length in lengths])
    used = torch.arange(-(-case.sk // case.page)) < counts[:, None]
    pages = int(counts.sum())
    table = torch.zeros(used.shape, dtype=torch.int32)
    table[used] = torch.randperm(pages, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
    return table, pages
