"""A case's tensors, and the call that is timed on them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from attnhub.plugin import FP8, FP8_LARGEST
from attnhub_bench.cases import Case

Attend = Callable[[], Tensor]
"""Computes a case's attention and returns `out` in q's layout."""

Step = Callable[[], tuple[Tensor, ...]]
"""Returns `out`, followed in training by the gradients of `Inputs.leaves`."""


LOCAL_BLOCKS = 2  # that NSA always selects: the query's own and the one before


@dataclass(frozen=True)
class Inputs:
    case: Case
    q: Tensor  # [b, sq, hq, d], or [tokens, hq, d] when packed. `case.storage` changes only the strides
    k: Tensor  # likewise, or [pages, page, hk, d] when paged
    v: Tensor
    dout: Tensor | None  # present in training
    lengths: list[int]  # keys in each sequence
    sinks: Tensor | None = None  # [hq]
    slopes: Tensor | None = None  # [hq]
    bias: Tensor | None = None  # [1, hq, sq, sk]
    keep: Tensor | None = None  # [b, sk], false on a padded case's padding
    selection: Tensor | None = None  # [b, hk, sq, blocks], -1 for none
    cu_seqlens: Tensor | None = None  # [sequences + 1], of the queries, when ragged or mixed
    segment_ids: Tensor | None = None  # [sq], when ragged
    page_table: Tensor | None = None  # [b, pages a sequence]
    kv_lengths: Tensor | None = None  # [b], when cached
    q_scale: Tensor | None = None  # [hk], when q is in fp8
    k_scale: Tensor | None = None  # likewise
    v_scale: Tensor | None = None

    @property
    def leaves(self) -> dict[str, Tensor]:
        """What training differentiates, by name."""
        leaves = {"q": self.q, "k": self.k, "v": self.v, "sinks": self.sinks, "bias": self.bias}
        return {name: leaf for name, leaf in leaves.items() if leaf is not None}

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

    def normal(*shape: int, dtype: str = case.out_dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=getattr(torch, dtype), device=device)

    def stored(name: str, x: Tensor, dtype: str) -> Tensor:
        if dtype != FP8:
            return x
        scale = extras[f"{name}_scale"] = (1 + torch.rand(case.hk, generator=generator, device=device)) / 64
        x /= scale.repeat_interleave(x.shape[-2] // case.hk)[:, None]
        return x.clamp_(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)

    def ordered(x: Tensor) -> Tensor:
        return x.transpose(1, 2).contiguous().transpose(1, 2) if case.storage == "bhsd" else x

    lengths, queries = case.sequence_lengths(), case.query_lengths()
    q_tokens, k_tokens = ((sum(queries),), (case.sk,)) if case.packed else ((case.b, case.sq), (case.b, case.sk))
    extras: dict[str, Tensor] = {}
    if case.ragged or case.mixed:
        extras["cu_seqlens"] = torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device)
    if case.cached:
        extras["kv_lengths"] = torch.tensor(lengths, dtype=torch.int32, device=device)
    if case.ragged:
        extras["segment_ids"] = torch.repeat_interleave(torch.tensor(lengths)).to(device, torch.int32)
    if case.page:
        page_table, pages = _shuffled_pages(case, lengths, seed)
        extras["page_table"] = page_table.to(device)
        k_tokens = (pages, case.page)
    if case.alibi:
        extras["slopes"] = torch.exp2(torch.arange(1, case.hq + 1, device=device) * (-8 / case.hq))
    if case.bias:
        extras["bias"] = normal(1, case.hq, case.sq, case.sk)
    if case.mask == "padded":
        extras["keep"] = (torch.arange(case.sk) >= case.sk - torch.tensor(lengths)[:, None]).to(device)
    if case.mask == "selected":
        extras["selection"] = _selection(case, generator)

    q, k = normal(*q_tokens, case.hq, case.d), normal(*k_tokens, case.hk, case.d)
    v = k[..., : case.dv] if case.latent else normal(*k_tokens, case.hk, case.dv)
    # With unit logits, a kernel that ignored the cap or the sinks would be within the check's tolerance.
    if case.softcap:
        q *= 4
    q, k, v = stored("q", q, case.dtype), stored("k", k, case.kv_dtype), stored("v", v, case.kv_dtype)
    if case.storage == "fused":
        q, k, v = (x.detach() for x in torch.split(torch.cat([q, k, v], -2), [case.hq, case.hk, case.hk], -2))
    q, k = ordered(q), ordered(k)
    v = k[..., : case.dv] if case.latent else ordered(v)
    if case.sinks:
        extras["sinks"] = normal(case.hq, dtype="float32") + 3
    dout = ordered(normal(*q_tokens, case.hq, case.dv)) if train else None
    inputs = Inputs(case, q, k, v, dout, lengths, **extras)
    for leaf in inputs.leaves.values():
        leaf.requires_grad_(train)
    return inputs


def _selection(case: Case, generator: torch.Generator) -> Tensor:
    """For each query the first block, the local ones and random earlier ones, in no order, as a top-k gives them."""
    device = generator.device
    block = torch.arange(max(-(-case.sk // case.block), case.blocks), device=device)
    own = torch.arange(case.sq, device=device)[:, None] // case.block
    importance = torch.rand(case.b, case.hk, case.sq, len(block), generator=generator, device=device)
    importance += (block == 0) | (block > own - LOCAL_BLOCKS)
    best = importance.masked_fill_(block > own, -1).topk(case.blocks)
    return torch.where(best.values < 0, -1, best.indices).to(torch.int32)


def _shuffled_pages(case: Case, lengths: list[int], seed: int) -> tuple[Tensor, int]:
    """A page table, and the size of a pool that just holds its sequences. Unused entries are 0."""
    counts = torch.tensor([-(-length // case.page) for length in lengths])
    used = torch.arange(-(-case.sk // case.page)) < counts[:, None]
    pages = int(counts.sum())
    table = torch.zeros(used.shape, dtype=torch.int32)
    table[used] = torch.randperm(pages, generator=torch.Generator().manual_seed(seed), dtype=torch.int32)
    return table, pages
