"""Masks and scores as functions of indices, for the contenders that take them so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnhub_bench.cases import Case
from attnhub_bench.inputs import Inputs

MaskMod = Callable[[Any, Any, Any, Any], Any]
"""`keep(b, h, i, j)`, on torch tensors or CuTe values."""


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


def score_mod(inputs: Inputs) -> Any:
    case, slopes, bias = inputs.case, inputs.slopes, None if inputs.bias is None else inputs.bias.squeeze(0)
    softcap, shift, causal = case.softcap, case.sk - case.sq, case.causal
    scale = for_each_head(case, inputs.q_scale, inputs.k_scale)

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if scale is not None:
            s = s.float() * scale[h]  # Flex traces s in q's dtype, and would round the scale to fp8 beside it.
        if softcap:
            s = softcap * torch.tanh(s * (1 / softcap))
        if slopes is not None:
            distance = i + shift - j
            s = s - slopes[h] * (distance if causal else distance.abs())
        return s if bias is None else s + bias[h, i, j]

    return score if softcap or case.alibi or case.bias or case.scaled else None


def for_each_head(case: Case, *scales: Tensor | None) -> Tensor | None:
    """The product of those that are given, as `[hq]`."""
    given = [scale for scale in scales if scale is not None]
    return torch.stack(given).prod(0).repeat_interleave(case.hq // case.hk) if given else None
