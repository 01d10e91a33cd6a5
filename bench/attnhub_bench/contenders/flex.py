"""FlexAttention: compiled for static shapes, with its block mask made ahead unless it changes on every step.

Inductor's own autotuning takes minutes a case and compiles in one process. A few likely tilings are tried in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from attnhub_bench import torch_private
from attnhub_bench.cases import Case
from attnhub_bench.contenders import mods
from attnhub_bench.contenders.base import DEFAULT_VARIANT, Contender, Refused
from attnhub_bench.contenders.blocks import block_list, classify_blocks, compiled_lists
from attnhub_bench.contenders.layouts import on_bhsd
from attnhub_bench.inputs import Attend, Inputs

SMALL_TILES = "tiles-64"  # wastes less on short sequences and narrow masks
WIDE_TILES = "tiles-128"  # forward only: two warpgroups, and the most keys that fit in 227 KB
PIPELINED = "pipelined"  # torch 2.11's decoding kernel defaults to one stage
# A selected case's head groups as rows of one key head, in tiles of so many rows: few queries then share a tile's keys.
FOLDED_ROWS = {"folded-16": 16, "folded-64": 64}
PAGED_SPLITS = 16  # its own choice, made from the batch size, leaves one block to walk the longest sequence
ENDLESS_BLOCK = 1 << 30
LARGEST_POOL_MASK = 1 << 30


class Flex(Contender):
    needs_gpu = True
    compile_cost = 10

    def require(self, case: Case) -> None:
        if case.mixed or (case.cached and not case.page):
            raise Refused("is given a cache only as pages, under a dense q")
        if case.d > 256:
            raise Refused("is not tried on heads above 256: padded to a power of two, its tiles overflow shared memory")
        if case.page and case.storage == "bhsd":
            raise Refused("cannot view a pool with heads before tokens as one row")
        if case.page and case.b * case.sq * sum(case.sequence_lengths()) > LARGEST_POOL_MASK:
            raise Refused("its block mask would be built from too large a mask of every sequence over the whole pool")

    def variants(self, case: Case) -> tuple[str, ...]:
        if case.sq < case.sk:
            return PIPELINED, DEFAULT_VARIANT
        if case.mask == "selected":
            return *(name for name, rows in FOLDED_ROWS.items() if rows % (case.hq // case.hk) == 0), DEFAULT_VARIANT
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
                stack.enter_context(torch_private.flex_backward_tile(64, 64, stages=3, warps=4))
            if variant in FOLDED_ROWS:
                stack.enter_context(torch_private.flex_backward_tile(FOLDED_ROWS[variant], 64, stages=3, warps=4))
            kernel = torch.compile(_kernel(inputs, variant), dynamic=False, fullgraph=True)
            block_mask = _block_masks(inputs, variant)
            yield on_bhsd(inputs, lambda q, k, v: kernel(q, k, v, block_mask()))


def _kernel(inputs: Inputs, variant: str) -> Callable[[Tensor, Tensor, Tensor, Any], Tensor]:
    """The function to compile. It takes q, k, v and a block mask."""
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    case, sinks = inputs.case, inputs.sinks
    v_scale, out_dtype = mods.for_each_head(case, inputs.v_scale), getattr(torch, case.out_dtype)
    options: dict[str, Any] = {
        "score_mod": mods.score_mod(inputs),
        "enable_gqa": case.hq != case.hk and variant not in FOLDED_ROWS,
        "kernel_options": _kernel_options(case, variant),
    }

    def kernel(q: Tensor, k: Tensor, v: Tensor, block_mask: Any) -> Tensor:
        if sinks is None:
            return cast(Tensor, flex_attention(q, k, v, block_mask=block_mask, **options))
        results = flex_attention(q, k, v, block_mask=block_mask, **options, return_aux=AuxRequest(lse=True))
        out, aux = cast(tuple[Tensor, Any], results)
        return (out.float() * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)

    def folded(q: Tensor, k: Tensor, v: Tensor, block_mask: Any) -> Tensor:
        rows = q.reshape(case.b, case.hk, -1, case.sq, case.d).transpose(2, 3).flatten(2, 3)
        out = kernel(rows, k, v, block_mask).reshape(case.b, case.hk, case.sq, -1, case.dv)
        return out.transpose(1, 2).flatten(2, 3).transpose(1, 2)

    def scaled(q: Tensor, k: Tensor, v: Tensor, block_mask: Any) -> Tensor:
        assert v_scale is not None
        return (kernel(q, k, v, block_mask).float() * v_scale[:, None, None]).to(out_dtype)

    return scaled if case.scaled else folded if variant in FOLDED_ROWS else kernel


def _kernel_options(case: Case, variant: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if variant == SMALL_TILES or variant in FOLDED_ROWS:
        rows = FOLDED_ROWS.get(variant, 64)
        options = {"BACKEND": "TRITON", "fwd_BLOCK_M": rows, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 4}
    if variant == WIDE_TILES:
        keys = 128 if case.d <= 128 else 64
        options = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": keys, "fwd_num_stages": 2, "fwd_num_warps": 8}
    if variant == PIPELINED:
        options = {"num_stages": 3}
    return options | ({"SPLIT_KV": PAGED_SPLITS} if case.page else {})


def _block_masks(inputs: Inputs, variant: str) -> Callable[[], Any]:
    """Gives each step its block mask."""
    from torch.nn.attention.flex_attention import BlockMask

    case, block = inputs.case, 64 if variant == SMALL_TILES else 128
    if not case.changing:
        fixed = _block_mask(inputs, block)
        return lambda: fixed
    folded = variant in FOLDED_ROWS
    size, fold = ((FOLDED_ROWS[variant], 64), case.hq // case.hk) if folded else ((block, block), 1)
    build = compiled_lists(inputs, size[0] // fold, size[1], each_head=folded)

    def block_mask() -> Any:
        table, lists = build()
        keep = mods.table_mask(case, table)
        mask_mod = (lambda b, h, i, j: keep(b, h * fold, i // fold, j)) if folded else keep
        arguments: list[Any] = [*lists, *[None] * (8 - len(lists)), size, mask_mod]  # no lists by key unless training
        return BlockMask((case.sq * fold, case.sk), *arguments)

    return block_mask


def _block_mask(inputs: Inputs, block: int) -> Any:
    from torch.nn.attention.flex_attention import BlockMask

    case, keep = inputs.case, mods.row_mask(inputs)
    _, sq, sk = mods.row_shape(inputs)
    # Given no block mask, it would make this one in every call. Decoding needs real blocks, to divide among the SMs.
    if keep is None and case.sq >= case.sk:
        one_block = block_list(inputs.q.new_ones(1, 1, 1, 1))
        return BlockMask.from_kv_blocks(*one_block, BLOCK_SIZE=ENDLESS_BLOCK, seq_lengths=(sq, sk))
    size = (block, case.page or block)
    partial, full = classify_blocks(keep, inputs, *size)
    # With a list of full blocks it would split the whole pool, not each sequence's own pages.
    counts, columns = block_list(partial | full if case.page else partial)
    full_counts, full_columns = (None, None) if case.page else block_list(full)
    return BlockMask.from_kv_blocks(
        counts, columns, full_counts, full_columns, BLOCK_SIZE=size, mask_mod=keep, seq_lengths=(sq, sk)
    )
