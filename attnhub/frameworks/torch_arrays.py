"""Reads torch's tensors, devices and switches."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks import torch_private
from attnhub.spec.arguments import dtype_name
from attnhub.spec.problem import ArrayInfo, Device

_T = TypeVar("_T")


class Signature(NamedTuple):
    """All that a bound call assumes of a tensor."""

    kind: type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int
    requires_grad: bool

    @property
    def info(self) -> ArrayInfo:
        return ArrayInfo(tuple(self.shape), dtype_name(self.dtype), self.strides, self.misalignment == 0)

    @property
    def info_when_readable(self) -> ArrayInfo:
        return self.info if self.readable else ArrayInfo.contiguous(tuple(self.shape), dtype_name(self.dtype))

    @property
    def readable(self) -> bool:
        return self.info.readable(on_gpu=self.device.type == "cuda")


def signature(x: Tensor) -> tuple[Any, ...]:
    """The fields of a `Signature`, which takes longer to build than they do to read."""
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad


def tf32(q: Tensor) -> bool:
    return q.dtype is torch.float32 and q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def check_tensors(tensors: dict[str, Tensor], device: torch.device, *, wrapped: bool = False) -> None:
    """With `wrapped`, a tensor may be any that can stand for a strided one."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise SpecError(f"{name} must be a torch tensor, as q is, got {type(x).__module__}.{type(x).__qualname__}.")
        if x.layout != torch.strided or x.is_nested:
            raise UnsupportedError(
                f"{name} is not a plain strided tensor. Sparse and nested tensors are not supported."
            )
        if not wrapped and not torch_private.is_plain(x):
            raise UnsupportedError(f"{name} is not a plain strided tensor, as it must be here, but a wrapper of one.")
        if x.device != device:
            raise SpecError(f"{name}, of shape {list(x.shape)}, is on {x.device}, but q is on {device}. Move it there.")


def make_readable(x: Tensor) -> Tensor:
    return x if Signature(*signature(x)).readable else x.clone(memory_format=torch.contiguous_format)


def make_contiguous(x: Tensor) -> Tensor:
    """Contiguous, and aligned."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@functools.cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type, cores=torch.get_num_threads() if device.type == "cpu" else 1)
    gpu = torch.cuda.get_device_properties(device)
    hip = torch.version.hip is not None
    platform, arch = ("rocm", gpu.gcnArchName.split(":")[0]) if hip else ("cuda", f"sm{gpu.major}{gpu.minor}")
    return Device(platform, gpu.name, arch, gpu.multi_processor_count, device.index)


def autocasting(q: Tensor) -> bool:
    """Dynamo cannot ask a device whether it has autocast."""
    known = not q.is_meta if torch.compiler.is_dynamo_compiling() else is_autocast_available(q.device.type)
    return known and torch.is_autocast_enabled(q.device.type)


def without_autocast(q: Tensor, function: Callable[..., _T], *args: Any) -> _T:
    if not (torch_private.any_autocast() and autocasting(q)):
        return function(*args)
    with torch.autocast(q.device.type, enabled=False):
        return function(*args)


def autocast(q: Tensor, k: Tensor, v: Tensor, *, paged: bool = False) -> list[Tensor]:
    """As for torch's SDPA: 16- and 32-bit floats take autocast's dtype. But a pool is never copied, so q takes its."""
    if not autocasting(q):
        return [q, k, v]
    dtype, casts = torch.get_autocast_dtype(q.device.type), (torch.float16, torch.bfloat16, torch.float32)
    if paged and isinstance(k, Tensor) and k.dtype in casts:
        return [q.to(k.dtype) if q.dtype in casts else q, k, v]
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in casts else x for x in (q, k, v)]
