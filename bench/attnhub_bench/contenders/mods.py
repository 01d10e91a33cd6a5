"""Masks as index functions and as block lists, for the peers that take them so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhub_bench.cases import Case
from attnhub_bench.inputs import Inputs

MaskMod = Callable[[Any, Any, Any, Any], Any]
"""`keep(b, h, i, j)`, on torch tensors or CuTe values."""

CHUNK_ENTRIES = 1 << 26


def position_mask(case: Case) -> MaskMod | None:
    """The part of a mask that positions alone decide. It uses only operators, so every language can trace it."""
    shift, window, prefix, radius = case.sk - case.sq, case.window, case.prefix, case.radius
    width, block, dilation = case.width, case.sq // case.sk, case.dilation

    def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j <= i + shift

    def sliding(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (j <= i + shift) & (j >= i + (shift - window))

    def dilated(b: Any, h: Any, i: Any, j: Any) -> Any:
        return sliding(b, h, i, j) & (i % dilation == j % dilation)

    def prefixed(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (j <= i + shift) | (j < prefix)

    def neighborhood(b: Any, h: Any, i: Any, j: Any) -> Any:
        row, column, key_row, key_column = i // width, i % width, j // width, j % width
        near_row = (key_row >= row - radius) & (key_row <= row + radius)
        return near_row & (key_column >= column - radius) & (key_column <= column + radius)

    def compressed(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j * block + (block - 1) <= i

    return {
        "none": None,
        "causal": causal,
        "documents": causal,
        "padded": causal,
        "selected": causal,
        "window": sliding,
        "dilated": dilated,
        "prefix": prefixed,
        "neighborhood": neighborhood,
        "compressed": compressed,
    }[case.mask]


def row_mask(inputs: Inputs) -> MaskMod | None:
    """The whole mask, over the rows of `layouts.on_bhsd`."""
    by_position, ids = position_mask(inputs.case), inputs.segment_ids
    if inputs.case.changing:
        return table_mask(inputs.case, key_table(inputs))
    if inputs.page_table is not None:
        owners = _slot_owners(inputs, inputs.page_table)
        return lambda b, h, i, j: owners[j] == b
    if ids is None:
        return by_position
    if by_position is None:
        return lambda b, h, i, j: ids[i] == ids[j]
    return lambda b, h, i, j: (ids[i] == ids[j]) & by_position(b, h, i, j)


def key_table(inputs: Inputs) -> Tensor:
    """What a changing mask keeps besides being causal: booleans `[b, hk or 1, sq or 1, blocks of case.block keys]`."""
    if inputs.keep is not None:
        return inputs.keep[:, None, None]
    assert inputs.selection is not None
    blocks = torch.arange(-(-inputs.case.sk // inputs.case.block), dtype=torch.int32, device=inputs.q.device)
    return (inputs.selection[..., None, :] == blocks[:, None]).any(-1)


def table_mask(case: Case, table: Tensor) -> MaskMod:
    group, block = case.hq // case.hk, case.block
    if case.mask == "padded":
        keep = table[:, 0, 0]  # torch 2.11's flex cannot compile a literal index beside traced ones
        return lambda b, h, i, j: keep[b, j] & (j <= i)
    return lambda b, h, i, j: table[b, h // group, i, j // block] & (j <= i)


def table_blocks(case: Case, table: Tensor, block_q: int, block_k: int, *, each_head: bool) -> tuple[Tensor, Tensor]:
    """As `classify_blocks`, but from a `key_table`, without visiting every entry."""
    rows, columns = min(block_q, table.shape[2]), block_k // case.block
    table = pad(table, (0, -table.shape[3] % columns, 0, -table.shape[2] % rows))
    blocks = table.reshape(*table.shape[:2], table.shape[2] // rows, rows, -1, columns)
    some, every = blocks.any(dim=(3, 5)), blocks.all(dim=(3, 5))
    if not each_head:
        some, every = some.any(1, keepdim=True), every.all(1, keepdim=True)
    i, j = (torch.arange(0, case.sq, step, device=table.device) for step in (block_q, block_k))
    full = every & (j + block_k - 1 <= i[:, None])
    return some & (j < i[:, None] + block_q) & ~full, full


def _slot_owners(inputs: Inputs, page_table: Tensor) -> Tensor:
    """The sequence that each slot of the page pool belongs to, or -1."""
    page = inputs.case.page
    slots = (page_table[:, :, None] * page + torch.arange(page, device=page_table.device)).flatten(1)
    owners = page_table.new_full((len(inputs.k) * page,), -1)
    for sequence, length in enumerate(inputs.lengths):
        owners[slots[sequence, :length]] = sequence
    return owners


def row_shape(inputs: Inputs) -> tuple[int, int, int]:
    """The batch size, queries and keys that `row_mask` spans. Only paged and changing masks differ by batch."""
    case = inputs.case
    return case.b if case.page or case.changing else 1, case.sq, len(inputs.k) * case.page or case.sk


def evaluate(keep: MaskMod | None, inputs: Inputs, start: int, stop: int) -> Tensor:
    """The mask of some queries, as booleans `[b, hq or 1, stop - start, sk]`."""
    batch, _, sk = row_shape(inputs)
    heads = inputs.case.hq if inputs.case.mask == "selected" else 1
    spans = (0, batch), (0, heads), (start, stop), (0, sk)
    b, h, i, j = (torch.arange(*span, dtype=torch.int32, device=inputs.q.device) for span in spans)
    kept: Tensor = j >= 0 if keep is None else keep(b[:, None, None, None], h[:, None, None], i[:, None], j)
    return kept.expand(batch, heads, stop - start, sk)


def classify_blocks(keep: MaskMod | None, inputs: Inputs, block_q: int, block_k: int) -> tuple[Tensor, Tensor]:
    """Which blocks are partly kept and which wholly: booleans `[b, 1, query blocks, key blocks]`."""
    batch, sq, sk = row_shape(inputs)
    rows = block_q * max(CHUNK_ENTRIES // (batch * block_q * sk), 1)
    some, every = [], []
    for start in range(0, sq, rows):
        kept = evaluate(keep, inputs, start, min(start + rows, sq))
        # Fewer queries than a block are left unpadded: a decode step's blocks are then full, not partial.
        height = min(block_q, sq)
        kept = pad(kept, (0, -sk % block_k, 0, -kept.shape[2] % height))
        blocks = kept.reshape(batch, 1, kept.shape[2] // height, height, -1, block_k)
        some.append(blocks.any(dim=(3, 5)))
        every.append(blocks.all(dim=(3, 5)))
    full = torch.cat(every, 2)
    return torch.cat(some, 2) & ~full, full


def block_list(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of marked blocks, and its column numbers with the marked ones first."""
    marked = blocks.to(torch.int32).contiguous()
    return marked.sum(-1, dtype=torch.int32), marked.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


def block_lists(partial: Tensor, full: Tensor, *, train: bool) -> list[Tensor]:
    """The `block_list` of partial and of full blocks by query, and for training by key too."""
    sides = (partial, full, partial.mT, full.mT) if train else (partial, full)
    return [part for side in sides for part in block_list(side)]


def compiled_lists(
    inputs: Inputs, block_q: int, block_k: int, *, each_head: bool = False
) -> Callable[[], tuple[Tensor, list[Tensor]]]:
    """Builds a changing mask's `key_table` and `block_lists`."""

    def build() -> tuple[Tensor, list[Tensor]]:
        table = key_table(inputs)
        blocks = table_blocks(inputs.case, table, block_q, block_k, each_head=each_head)
        return table, block_lists(*blocks, train=inputs.dout is not None)

    return torch.compile(build, dynamic=False, fullgraph=True)
