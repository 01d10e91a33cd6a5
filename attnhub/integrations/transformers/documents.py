"""Keeps apart the documents that are packed into one row, where the mask does not tell of them."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from attnhub import UnsupportedError, masks
from attnhub.masks import Mask


def by_offsets(q_offsets: Tensor, kv_offsets: Tensor | None, q: Tensor, k: Tensor) -> Mask:
    """The offsets count tokens through the whole batch."""
    if q.shape[1] != k.shape[1]:
        raise UnsupportedError("attnhub cannot serve cu_seq_lens_q with cached keys. Pass use_cache=False.")
    tokens = torch.arange(q.shape[0] * q.shape[1], device=q.device).view(q.shape[:2])
    sides = [q_offsets] if kv_offsets is None or kv_offsets is q_offsets else [q_offsets, kv_offsets]
    return masks.segments(*(torch.bucketize(tokens, x.to(q.device), out_int32=True, right=True) for x in sides))


def by_positions(positions: Tensor, keep: Tensor | None) -> Mask | None:
    """A document starts at each token that has its row's lowest position, padding aside. None if no row has two."""
    starts = positions == positions.amin(-1, keepdim=True)
    ids = (starts if keep is None else starts & keep.to(starts.device, torch.bool)).cumsum(-1, dtype=torch.int32)
    # Models always pass positions, so only reading them back, as transformers does, keeps a plain mask plain.
    return masks.segments(ids) if is_tracing(ids) or ids.is_meta or ids[:, -1].max() > 1 else None
