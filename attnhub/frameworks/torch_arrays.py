"""Reads torch's tensors, devices and switches into a Problem."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks import torch_private
from attnhub.frameworks.batch import Batch
from attnhub.spec.arguments import dtype_name
from attnhub.spec.check import Context, check
from attnhub.spec.problem import ArrayInfo, Device, Problem
from attnhub.spec.spec import Spec


def signature(x: Tensor) -> tuple[Any, ...]:
    """All that a bound call assumes of a tensor."""
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad


def tf32(q: Tensor) -> bool:
    return q.dtype is torch.float32 and q.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"


def describe(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, batch: Batch) -> tuple[Problem, tuple[str, ...]]:
    inputs = {"q": q, "k": k, "v": v}
    check_tensors(inputs | {f"spec.arrays[{slot}]": array for slot, array in enumerate(spec.arrays)}, q.device)
    context = Context("torch", device_of(q.device), lse, torch.are_deterministic_algorithms_enabled(), tf32(q), batch)
    copied = tuple(name for name, x in inputs.items() if not readable(x))
    q_info, k_info, v_info = (info_when_readable(x) if copied else info(x) for x in (q, k, v))
    problem = check(spec, q_info, k_info, v_info, [info(array) for array in spec.arrays], context)
    return problem, copied


def check_tensors(tensors: dict[str, Tensor], device: torch.device) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise SpecError(f"{name} must be a torch tensor, as q is, got {type(x).__module__}.{type(x).__qualname__}.")
        if not torch_private.is_plain(x):
            raise UnsupportedError(
                f"{name} is not a plain strided tensor. Sparse, nested and distributed tensors, and those inside "
                "torch.func transforms, are not supported."
            )
        if x.device != device:
            raise SpecError(f"{name}, of shape {list(x.shape)}, is on {x.device}, but q is on {device}. Move it there.")


def info(x: Tensor) -> ArrayInfo:
    return ArrayInfo(tuple(x.shape), dtype_name(x.dtype), x.stride(), x.data_ptr() % 16 == 0)


def info_when_readable(x: Tensor) -> ArrayInfo:
    return info(x) if readable(x) else ArrayInfo.contiguous(tuple(x.shape), dtype_name(x.dtype))


def readable(x: Tensor) -> bool:
    """Whether q, k, v or dout keeps the promise that `Problem` makes of strides and alignment."""
    if x.numel() == 0 or x.ndim == 0:
        return True
    if x.stride(-1) != 1 and x.shape[-1] != 1:
        return False
    if not x.is_cuda:
        return True
    unit = math.gcd(x.shape[-1], 16 // x.element_size())
    strides = (stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1)
    return x.data_ptr() % 16 == 0 and all(stride % unit == 0 for stride in strides)


def make_readable(x: Tensor) -> Tensor:
    return x if readable(x) else x.clone(memory_format=torch.contiguous_format)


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
    return is_autocast_available(q.device.type) and torch.is_autocast_enabled(q.device.type)


def autocast(q: Tensor, *others: Tensor) -> list[Tensor]:
    """As for torch's SDPA: every float but float64 takes autocast's dtype."""
    if not autocasting(q):
        return [q, *others]
    dtype = torch.get_autocast_dtype(q.device.type)
    casts = (torch.float16, torch.bfloat16, torch.float32)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in casts else x for x in (q, *others)]
