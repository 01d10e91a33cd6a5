"""Where the sequences of one decoding step lie in a cache.

A GPU's indices are never read back. They are clamped, and a sequence with one out of range writes nothing and is given
the length -1, so that it comes out NaN. On a CPU it raises, before anything is written.
"""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from attnhub import SpecError
from attnhub.spec.record import brief


def capacity(cache: Tensor, table: Tensor | None) -> int:
    """The slots in a row."""
    return cache.shape[1] * (1 if table is None else table.shape[1])


class Step:
    """`used` counts each row's filled slots, of which there may be `most`. `rows` and `leftpad` may be None.

    With a page table, the rows are the table's.
    """

    def __init__(
        self,
        q: Tensor,
        caches: tuple[Tensor, Tensor],
        table: Tensor | None,
        used: Any,
        most: int,
        rows: Any,
        leftpad: Any,
    ) -> None:
        self._q, self._caches, self._table, self._slots = q, caches, table, capacity(caches[0], table)
        if used is None or isinstance(used, numbers.Integral):
            used = torch.full(q.shape[:1], self._slots if used is None else int(used), device=q.device)
        room = ", to leave the new tokens room in the cache and in any rotary table" if most < self._slots else ""
        self._used, self._fits = self._clamped("cache_seqlens", used, most, room)
        self._rows = self._leftpad = None
        if rows is not None:
            self._rows, fits = self._clamped("cache_batch_idx", rows, len(caches[0] if table is None else table) - 1)
            self._fits &= fits
        if leftpad is not None:
            self._leftpad, fits = self._clamped("cache_leftpad", leftpad, self._slots)
            self._fits &= fits & _require(leftpad <= used, "cache_leftpad must not pass cache_seqlens", leftpad)

    def _clamped(self, name: str, indices: Any, most: int, reason: str = "") -> tuple[Tensor, Tensor]:
        q = self._q
        if not isinstance(indices, Tensor) or indices.shape != q.shape[:1] or indices.device != q.device:
            raise SpecError(f"{name} must be a tensor of shape [b] = [{len(q)}] on {q.device}, got {brief(indices)}.")
        return _within(name, indices, most, reason)

    def positions(self, count: int) -> Tensor:
        """`[b, count]`, from each row's first free slot on."""
        first = self._used.unsqueeze(1)
        return first if count == 1 else first + torch.arange(count, device=first.device)

    def append(self, positions: Tensor, k: Tensor, v: Tensor) -> None:
        rows = torch.arange(k.shape[0], device=k.device) if self._rows is None else self._rows
        at = rows.unsqueeze(1), positions
        if self._table is not None:
            pages, size = self._caches[0].shape[:2]
            page, exists = _within("A new token's page", self._table[at[0], positions // size], pages - 1)
            at, self._fits = (page, positions % size), self._fits & exists.all(1)
        fits = self._fits
        if not _readable(fits) and len(fits) > 1 and (self._table is not None or self._rows is not None):
            # Clamped indices may name another sequence's slot. So a misfit repeats the write of one that fits.
            source = torch.where(fits, torch.arange(len(k), device=k.device), fits.max(0).indices)
            at, fits, k, v = (at[0][source], at[1][source]), fits[source], k[source], v[source]
        fits = fits.view(-1, 1, 1, 1)
        for cache, new in zip(self._caches, (k, v), strict=True):
            cache.index_put_(at, torch.where(fits, new, cache[at]))
        self._used = self._used + k.shape[1]

    def contents(self) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
        """The keys, the values and the layout's arrays.

        Left-padded rows are packed sequences with gaps between them. Unlike what a mask hides, a gap may hold NaN.
        """
        (b, sq), pad = self._q.shape[:2], self._leftpad
        rows = slice(b) if self._rows is None else self._rows
        lengths = torch.where(self._fits, self._used if pad is None else self._used - pad, -1)
        if self._table is not None:
            return *self._caches, (self._table[rows], lengths)
        keys, values = self._caches
        if self._rows is not None or keys.shape[0] != b:
            keys, values = keys[rows], values[rows]
        if pad is None:
            return keys, values, (None, lengths)
        count = torch.arange(b + 1, device=pad.device)
        starts = count * self._slots + torch.nn.functional.pad(pad, (0, 1))
        return keys.flatten(0, 1), values.flatten(0, 1), (None, lengths, None, count * sq, starts)


def _within(name: str, indices: Tensor, most: int, reason: str = "") -> tuple[Tensor, Tensor]:
    """The indices in [0, most], and whether each already was."""
    rule = f"{name} must lie in [0, {most}]{reason}"
    if indices.dtype not in (torch.int32, torch.int64):
        raise SpecError(f"{name} has dtype {indices.dtype}. Use int32 or int64.")
    if most < 0:
        raise SpecError(f"{rule}, and no value does.")
    clamped = indices.clamp(0, most)
    return clamped, _require(clamped == indices, rule, indices)


def _require(holds: Tensor, rule: str, given: Tensor) -> Tensor:
    if _readable(holds) and not holds.all():
        raise SpecError(f"{rule}, got {given[~holds][0].item()}.")
    return holds


def _readable(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()
