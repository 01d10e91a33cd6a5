"""Every use of torch's private API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import register_pytree_node

__all__ = [
    "any_autocast",
    "cpu_flash",
    "cpu_flash_backward",
    "cudnn",
    "cudnn_backward",
    "current_stream",
    "empty_on_gpu",
    "forward_mode",
    "is_plain",
    "plain_apply",
    "register_pytree_node",
]

any_autocast = torch._C._is_any_autocast_enabled
# (shape, strides, dtype), on the current GPU. It skips the dispatcher, which is half of what torch.empty costs.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# The kernels behind scaled_dot_product_attention, which neither returns lse nor takes it back.
cpu_flash = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cudnn = torch._scaled_dot_product_cudnn_attention
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


def current_stream(device_index: int) -> int:
    """The raw handle, without the microseconds that building a `torch.cuda.Stream` takes."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def forward_mode() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside torch.func, without the microseconds that its Python half spends looking for that."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is its own strided storage, and not a wrapper such as DTensor or those of torch.func."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    strided = tensor.layout == torch.strided and not tensor.is_nested
    return strided and not wraps and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
