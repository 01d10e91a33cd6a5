"""Makes torch's memory unforgiving: awkward strides, and NaN wherever nothing has been written."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attnhub_conformance.call import View

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def _spoil(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.fill_(math.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


class _SpoilAllocations(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation imports Dynamo, which takes every worker seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return _spoil(result) if func.overloadpacket.__name__ in _ALLOCATIONS and result.numel() else result


@contextlib.contextmanager
def poisoned(like: Sequence[torch.Tensor]) -> Iterator[None]:
    """Inside, `torch.empty` and its relatives give NaN.

    What a C++ operator allocates for itself is out of that reach, so the allocator is first handed back blocks of NaN
    in the sizes of `like`, which it tends to reuse.
    """
    blocks = [_spoil(tensor.new_empty(tensor.shape)) for tensor in like]
    del blocks
    with _SpoilAllocations():  # type: ignore[no-untyped-call]
        yield


def viewed(tensor: torch.Tensor, view: View) -> torch.Tensor:
    """The same values with other strides, and NaN in the gaps between them."""
    if view == "scalar":
        return tensor.flatten()[0].clone().expand(tensor.shape)
    if view == "expanded":
        return tensor[:1].clone().expand(tensor.shape)
    if view == "transposed":  # swaps tokens and heads in storage
        axes = (1, 2) if tensor.ndim == 4 else (0, 1)
        return tensor.transpose(*axes).contiguous().transpose(*axes)
    if view == "mirrored":  # swaps the last two axes in storage
        return tensor.mT.contiguous().mT
    *outer, last = tensor.shape
    if view == "far":  # the third batch entry starts 2^31 elements in
        room = tensor.new_empty_strided(tensor.shape, (2**30, *tensor.stride()[1:]))
    elif view == "interleaved":  # one half of a pool whose pages hold k and v in turn
        room = _spoil(tensor.new_empty((len(tensor), 2, *tensor.shape[1:])))[:, 1]
    elif view == "shifted":
        room = _spoil(tensor.new_empty(tensor.numel() + 1))[1:].view(tensor.shape)
    else:
        width, columns = {
            "stepped": (2 * last, slice(0, None, 2)),
            "padded": (last + 1, slice(0, last)),
            "fused": (3 * last, slice(last, 2 * last)),  # the middle of a joint q, k and v projection
        }[view]
        room = _spoil(tensor.new_empty((*outer, width)))[..., columns]
    return room.copy_(tensor)
