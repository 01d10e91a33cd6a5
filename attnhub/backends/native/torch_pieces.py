"""Runs torch's CPU kernel on each of a call's pieces, with its mask and bias as the kernel's additive mask."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from attnhub.backends.native.pieces import Cutter, Piece
from attnhub.backends.native.torch_views import turner
from attnhub.frameworks.torch_private import cpu_flash, cpu_flash_backward
from attnhub.plugin import Array, Gradients, Problem, hiding_bias


class PiecewisePasses:
    """Inside, tensors are [b, h, s, d] views."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._cutter, self._turn_dense = problem, Cutter(problem), turner(problem)
        self._wide, self._with_lse = getattr(torch, problem.lse.dtype), "lse" in problem.features
        self._out_shape, self._lse_shape = problem.out.shape, problem.lse.shape

    def forward(self, q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        p = self._problem
        out = q.new_zeros(self._out_shape)
        lse = q.new_full(self._lse_shape, -math.inf, dtype=self._wide) if self._with_lse else None
        queries, outs = self._turn(q), self._turn(out)
        keys, values = (k, v) if p.pages else (self._turn(k), self._turn(v))
        for piece in self._pieces(arrays):
            q_tile = _rows(queries, piece)
            single = q_tile.shape[2] == 1  # On one query, the 16-bit kernel is 3 times as slow as copying and float32.
            dtype = self._wide if single or lse is not None else q.dtype
            tiles = self._gathered(piece, arrays, k, v) if p.pages else (_columns(x, piece) for x in (keys, values))
            added = self._added(piece, arrays)
            if single:  # A group's heads stand in for queries, so that k and v are read once.
                q_tile = q_tile.reshape(-1, p.hk, p.group, p.d)
                added = added if added is None or added.shape[1] == 1 else added.reshape(len(added), p.hk, p.group, -1)
            q_tile, k_tile, v_tile = (x.to(dtype) for x in (q_tile, *tiles))
            out_tile, lse_tile = cpu_flash(q_tile, k_tile, v_tile, 0.0, piece.causal, attn_mask=added, scale=p.scale)
            _rows(outs, piece).copy_(out_tile.reshape(-1, p.hq, 1, p.d) if single else out_tile)
            if lse is not None:
                if added is not None:  # The kernel gives 0 for a row that sees no key.
                    lse_tile.masked_fill_(added.amax(3) == -math.inf, -math.inf)
                _rows(lse.view(-1, p.hq, p.sq), piece).copy_(lse_tile.reshape(len(lse_tile), p.hq, -1))
        return out, lse

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        arrays: Sequence[Tensor],
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: object,
    ) -> Gradients:
        p, wide = self._problem, self._wide
        gradients = q.new_zeros(q.shape), k.new_zeros(k.shape, dtype=wide), v.new_zeros(v.shape, dtype=wide)
        dq, dk, dv, q, k, v, out, dout = map(self._turn, (*gradients, q, k, v, out, dout))
        lse = lse.view(-1, p.hq, p.sq)
        for piece in self._pieces(arrays):
            dout_tile, q_tile, out_tile, lse_tile = (_rows(x, piece).to(wide) for x in (dout, q, out, lse))
            k_tile, v_tile = (_columns(x, piece).to(wide) for x in (k, v))
            added = self._added(piece, arrays)
            if added is not None and (blind := lse_tile == -math.inf).any():
                lse_tile = lse_tile.masked_fill(blind, 0)
                dout_tile, q_tile = (x.masked_fill(blind[..., None], 0) for x in (dout_tile, q_tile))
            dq_tile, *tiles = cpu_flash_backward(
                dout_tile, q_tile, k_tile, v_tile, out_tile, lse_tile, 0.0, piece.causal, attn_mask=added, scale=p.scale
            )
            _rows(dq, piece).copy_(dq_tile)
            for total, tile in zip((dk, dv), tiles, strict=True):
                if isinstance(piece.keys, slice):
                    _columns(total, piece).add_(tile)
                else:
                    _entries(total, piece).index_add_(2, _places(piece), tile)
        return Gradients(gradients[0], gradients[1].to(q.dtype), gradients[2].to(q.dtype))

    def _pieces(self, arrays: Sequence[Tensor]) -> Iterator[Piece]:
        read: dict[int, Array] = {}

        def contents(slot: int) -> Array:
            if slot not in read:
                x = arrays[slot].detach()
                read[slot] = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
            return read[slot]

        return self._cutter.pieces(contents)

    def _turn(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1)[None] if self._problem.layout == "packed" else self._turn_dense(x)

    def _gathered(self, piece: Piece, arrays: Sequence[Tensor], *pools: Tensor) -> Iterator[Tensor]:
        pages, slot, keys = self._problem.pages, self._problem.slots.page_table, piece.keys
        assert pages is not None and slot is not None
        table, by_head = arrays[slot][piece.sequences.start], pages.order == "bhsd"
        if isinstance(keys, slice):
            used, first = table[keys.start // pages.size : -(-keys.stop // pages.size)], keys.start % pages.size
            for whole in (pool.index_select(0, used) for pool in pools):
                tokens = whole.transpose(0, 1).flatten(1, 2) if by_head else whole.flatten(0, 1).transpose(0, 1)
                yield tokens[None, :, first : first + keys.stop - keys.start]
        else:
            page, place = table[_places(piece) // pages.size], _places(piece) % pages.size
            for pool in pools:
                yield (pool[page, :, place] if by_head else pool[page, place]).contiguous().transpose(0, 1)[None]

    def _added(self, piece: Piece, arrays: Sequence[Tensor]) -> Tensor | None:
        p, slot = self._problem, self._problem.slots.bias
        keep = None if piece.keep is None else torch.from_numpy(piece.keep)
        if slot is None:
            # 1 - 1 / keep is 0 or -inf, and takes a tenth of the time of torch.where.
            added = None if keep is None else 1 - keep.view(torch.uint8).to(self._wide).reciprocal_()
        else:
            added = torch.threshold(self._bias(piece, arrays[slot]), hiding_bias(p.arrays[slot].dtype), -math.inf)
            added = added if keep is None else torch.where(keep, added, -math.inf)
        return None if added is None else added.contiguous()

    def _bias(self, piece: Piece, bias: Tensor) -> Tensor:
        batch = self._problem.batch
        if bias.shape[-2] > 1:
            bias = bias[..., piece.queries, :]
        if bias.shape[-1] > 1:
            bias = bias[..., piece.keys]
        if math.prod(bias.shape[:-3]) == 1:
            bias = bias.reshape(1, -1, *bias.shape[-2:])
        elif len(batch) == 1:
            bias = bias[piece.sequences]
        else:
            entries = np.unravel_index(np.arange(piece.sequences.start, piece.sequences.stop), batch)
            bias = bias.expand(*batch, -1, -1, -1)[tuple(map(torch.from_numpy, entries))]
        return bias.to(self._wide)


def _rows(x: Tensor, piece: Piece) -> Tensor:
    return _tokens(x, piece, piece.q_start, piece.queries)


def _columns(x: Tensor, piece: Piece) -> Tensor:
    if isinstance(piece.keys, slice):
        return _tokens(x, piece, piece.kv_start, piece.keys)
    return _entries(x, piece).index_select(2, _places(piece))


def _tokens(x: Tensor, piece: Piece, start: int, tokens: slice) -> Tensor:
    return _entries(x, piece).narrow(2, start + tokens.start, tokens.stop - tokens.start)


def _entries(x: Tensor, piece: Piece) -> Tensor:
    """Packed sequences share one batch entry."""
    return x if x.shape[0] == 1 else x[piece.sequences]


def _places(piece: Piece) -> Tensor:
    return torch.from_numpy(piece.keys) + piece.kv_start
