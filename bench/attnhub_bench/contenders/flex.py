"""FlexAttention: compiled for static shapes, with its block mask made ahead.

Inductor's own autotuning takes minutes a case and compiles in one process. A few likely tilings are tried in its place.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from attnhub_bench import torch_private
from attnhub_bench.cases import Case
from attnhub_bench.contenders import mods
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender
from attnhub_bench.contenders.layouts import Kernel, on_bhsd
from attnhub_bench.inputs import Attend, Inputs

SMALL_TILES = "tiles-64"  # wastes less on short sequences and narrow masks
WIDE_TILES = "tiles-128"  # forward only: two warpgroups, and the most keys that fit in 227 KB
PIPELINED = "pipelined"  # torch 2.11's decoding kernel defaults to one stage
PAGED_SPLITS = 16  # its own choice, made from the batch size, leaves one block to walk the longest sequence
ENDLESS_BLOCK = 1 << 30


class Flex(Contender):
    needs_gpu = True
    compile_cost = 10

    def variants(self, case: Case) -> tuple[str, ...]:
        if case.sq < case.sk:
            return PIPELINED, DEFAULT_VARIANT
        narrow = case.sk < 512 or case.ragged or case.mask == "neighborhood" or 0 < case.window < 512
        # torch's tiles are 64 x 64 already, except at these head sizes, and when it treats few queries as decoding.
        if narrow and (case.d in (64, 128) or case.sq < 128):
            return DEFAULT_VARIANT, SMALL_TILES
        return (DEFAULT_VARIANT, WIDE_TILES) if case.d > 64 else (DEFAULT_VARIANT,)

    @contextmanager
    def prepare(self, inputs: Inputs, variant: str) -> Iterator[Attend]:
        with ExitStack() as stack:
            stack.callback(torch.compiler.reset)  # or a worker's later cases would reach the recompile limit
            stack.enter_context(torch_private.approximate_tanh())
            if variant == SMALL_TILES:
                stack.enter_context(torch_private.flex_backward_tile(64, stages=3, warps=4))
            yield on_bhsd(inputs, torch.compile(flex_kernel(inputs, variant), dynamic=False, fullgraph=True))


def flex_kernel(inputs: Inputs, variant: str) -> Kernel:
    """The function to compile."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    case, sinks = inputs.case, inputs.sinks
    options: dict[str, Any] = {
        "score_mod": _score_mod(inputs),
        "block_mask": _block_mask(inputs, 64 if variant == SMALL_TILES else 128),
        "enable_gqa": case.hq != case.hk,
        "kernel_options": _kernel_options(case, variant),
    }

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if sinks is None:
            return cast(Tensor, flex_attention(q, k, v, **options))
        out, aux = cast(tuple[Tensor, Any], flex_attention(q, k, v, **options, return_aux=AuxRequest(lse=True)))
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)

    return kernel


def _kernel_options(case: Case, variant: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if variant == SMALL_TILES:
        options = {"BACKEND": "TRITON", "fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 4}
    if variant == WIDE_TILES:
        keys = 128 if case.d <= 128 else 64
        options = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": keys, "fwd_num_stages": 2, "fwd_num_warps": 8}
    if variant == PIPELINED:
        options = {"num_stages": 3}
    return options | ({"SPLIT_KV": PAGED_SPLITS} if case.page else {})


def _score_mod(inputs: Inputs) -> Any:
    case, slopes = inputs.case, inputs.slopes
    softcap, shift, causal = case.softcap, case.sk - case.sq, case.causal

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap:
            s = softcap * torch.tanh(s * (1 / softcap))
        if slopes is not None:
            distance = i + shift - j
            s = s - slopes[h] * (distance if causal else distance.abs())
        return s

    return score if softcap or case.alibi else None


def _block_mask(inputs: Inputs, block: int) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    case, keep = inputs.case, mods.row_mask(inputs)
    _, sq, sk = mods.row_shape(inputs)
    # Given no block mask, it would make this one in every call. Decoding needs real blocks, to divide among the SMs.
    if keep is None and case.sq >= case.sk:
        one_block = mods.block_list(inputs.q.new_ones(1, 1, 1, 1))
        return BlockMask.from_kv_blocks(*one_block, BLOCK_SIZE=ENDLESS_BLOCK, seq_lengths=(sq, sk))
    size = (block, case.page or block)
    partial, full = mods.classify_blocks(keep, inputs, *size)
    # With a list of full blocks it would split the whole pool, not each sequence's own pages.
    counts, columns = mods.block_list(partial | full if case.page else partial)
    full_counts, full_columns = (None, None) if case.page else mods.block_list(full)
    return BlockMask.from_kv_blocks(
        counts, columns, full_counts, full_columns, BLOCK_SIZE=size, mask_mod=keep, seq_lengths=(sq, sk)
    )
