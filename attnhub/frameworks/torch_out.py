"""attention into a tensor of the caller's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks import torch_private
from attnhub.frameworks.torch_arrays import check_tensors
from attnhub.frameworks.torch_runner import destination


def write(out: Tensor, attend: Callable[[], Any], inputs: Sequence[Tensor], *, in_place: bool) -> Any:
    """`attend` gives out and lse. With `in_place` the tensors are plain, and kernels may write straight to `out`."""
    q, _, v, *_ = inputs
    check_tensors({"out": out}, q.device, wrapped=True)
    if out.shape != (shape := (*q.shape[:-1], *v.shape[-1:])):
        raise SpecError(f"out has shape {list(out.shape)}, but this call's is {list(shape)}.")
    if torch.is_grad_enabled() and any([x.requires_grad for x in (out, *inputs)]):  # noqa: C419
        raise UnsupportedError("A call with out= has no gradients. Leave it out, or use torch.no_grad().")
    if in_place:
        start, stop = _stretch(out)
        if any(max(start, first) < min(stop, last) for first, last in map(_stretch, inputs)):
            raise SpecError("out overlaps q, k, v or one of the spec's arrays in memory. Give it memory of its own.")
        if out.is_contiguous() and start % 16 == 0 and not torch_private.forward_mode():
            destination.tensor = out
    try:
        result, lse = attend()
    finally:
        if in_place:
            destination.tensor = None
    if result.dtype != out.dtype:
        raise SpecError(f"out is {out.dtype}, but this call's is {result.dtype}. The spec's out_dtype can set that.")
    if in_place and result.data_ptr() == out.data_ptr():
        increment_version(out)  # A graph that saved its old contents must notice.
    else:
        out.copy_(result)
    return out, lse


def _stretch(x: Tensor) -> tuple[int, int]:
    """The addresses from its first byte to past its last."""
    start = x.data_ptr()
    return start, start + _reach(x.shape, x.stride()) * x.itemsize


@functools.lru_cache(maxsize=256)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
