"""Masks as lists of blocks, for the peers that take them so."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnhub_bench.cases import Case
from attnhub_bench.contenders.mods import MaskMod, evaluate, key_table, row_shape
from attnhub_bench.inputs import Inputs

CHUNK_ENTRIES = 1 << 26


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
