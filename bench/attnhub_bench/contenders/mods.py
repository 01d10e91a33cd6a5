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
    width, block = case.grid[1], case.sq // case.sk

    def causal(b: Any, h: Any, i: Any, j: Any) -> Any:
        return j <= i + shift

    def sliding(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (j <= i + shift) & (j >= i + (shift - window))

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
        "window": sliding,
        "prefix": prefixed,
        "neighborhood": neighborhood,
        "compressed": compressed,
    }[case.mask]


def row_mask(inputs: Inputs) -> MaskMod | None:
    """The whole mask, over the rows of `layouts.on_bhsd`."""
    by_position, ids = position_mask(inputs.case), inputs.segment_ids
    if inputs.page_table is not None:
        owners = _slot_owners(inputs, inputs.page_table)
        return lambda b, h, i, j: owners[j] == b
    if ids is None:
        return by_position
    if by_position is None:
        return lambda b, h, i, j: ids[i] == ids[j]
    return lambda b, h, i, j: (ids[i] == ids[j]) & by_position(b, h, i, j)


def _slot_owners(inputs: Inputs, page_table: Tensor) -> Tensor:
    """The sequence that each slot of the page pool belongs to, or -1."""
    page = inputs.case.page
    slots = (page_table[:, :, None] * page + torch.arange(page, device=page_table.device)).flatten(1)
    owners = page_table.new_full((len(inputs.k) * page,), -1)
    for sequence, length in enumerate(inputs.lengths):
        owners[slots[sequence, :length]] = sequence
    return owners


def row_shape(inputs: Inputs) -> tuple[int, int, int]:
    """The batch size, queries and keys that `row_mask` spans. Only a paged mask differs along the batch."""
    case = inputs.case
    return (case.b, case.sq, len(inputs.k) * case.page) if case.page else (1, case.sq, case.sk)


def evaluate(keep: MaskMod | None, inputs: Inputs, start: int, stop: int) -> Tensor:
    """The mask of some queries, as booleans `[b, 1, stop - start, sk]`."""
    batch, _, sk = row_shape(inputs)
    spans = (0, batch), (start, stop), (0, sk)
    b, i, j = (torch.arange(*span, dtype=torch.int32, device=inputs.q.device) for span in spans)
    kept: Tensor = j >= 0 if keep is None else keep(b[:, None, None, None], 0, i[:, None], j)
    return kept.expand(batch, 1, stop - start, sk)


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
