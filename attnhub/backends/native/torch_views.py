"""Shows tensors to torch's kernels in the order that those expect, [b, h, s, d]."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from attnhub.plugin import ArrayInfo, Problem


def turner(problem: Problem) -> Callable[[Tensor], Tensor]:
    """Turns the problem's layout into the kernels' order, and back."""
    return (lambda x: x.transpose(1, 2)) if problem.layout == "bshd" else (lambda x: x)


def plain_viewer(problem: Problem, info: ArrayInfo, *, in_order: bool = False) -> Callable[[Tensor], Tensor]:
    """Turns a tensor into the kernels' order, with strides that are all positive and reach less than 2^31 elements.

    A tensor that has others is copied, as is one whose strides do not fall from axis to axis, if `in_order`.
    """
    steps = [(size, stride) for size, stride in zip(info.shape, info.strides, strict=True) if size > 1]
    used = [stride for _, stride in steps]
    reach = max(size * stride for size, stride in steps)
    copy = 0 in used or reach > max(2**31 - 1, math.prod(info.shape))
    copy |= in_order and used != sorted(set(used), reverse=True)
    shape, strides = list(info.shape), list((ArrayInfo.contiguous(info.shape, info.dtype) if copy else info).strides)
    for axis in (2, 1, 0):
        if shape[axis] == 1:  # torch leaves any stride at all on such an axis, and cuDNN checks it.
            strides[axis] = shape[axis + 1] * strides[axis + 1]
    if problem.layout == "bshd":
        shape[1], shape[2], strides[1], strides[2] = shape[2], shape[1], strides[2], strides[1]
    return lambda x: (x.contiguous() if copy else x).as_strided(shape, strides)
