"""attention from torch: finds or binds the exact call, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from attnhub.dispatch import tuning
from attnhub.dispatch.backend import Gradients
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.call import bind_forward
from attnhub.dispatch.capabilities import interpreting
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks import torch_arrays
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.seeds import DROPOUT, seeded
from attnhub.frameworks.torch_arrays import autocast, autocasting, make_readable, signature, tf32
from attnhub.frameworks.torch_call import Attention, Call, FirstGradients, on_device, reads_contents
from attnhub.frameworks.torch_private import any_autocast, forward_mode
from attnhub.frameworks.torch_rig import TorchRig, capturing
from attnhub.spec.check import check_residuals, differentiated
from attnhub.spec.problem import Device, Problem
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec

_calls: BoundedCache[Call] = BoundedCache()
_backward_calls: BoundedCache[Call] = BoundedCache(64)


def attention(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch) -> Any:
    if is_dynamo_compiling():
        return torch.compiler.disable(attention)(spec, q, k, v, lse, name, batch)  # type: ignore[no-untyped-call]
    if any_autocast() and autocasting(q):
        q, k, v = autocast(q, k, v)
        with torch.autocast(q.device.type, enabled=False):
            return attention(spec, q, k, v, lse, name, batch)
    if spec.key[DROPOUT] is not None:
        spec = seeded(spec, functools.partial(_seed, q.device))
    key = _key(spec, q, k, v, lse, name, batch)
    call = _calls.get(key) or _calls.add(key, _bind(spec, q, k, v, lse, name, batch))
    arrays = spec.arrays
    if call.reads_contents:
        _check_contents(call.problem, spec)
    if call.copies:
        q, k, v = make_readable(q), make_readable(k), make_readable(v)
    if call.training or forward_mode():
        return Attention.apply(call, q, k, v, *arrays)  # type: ignore[no-untyped-call]
    return call.forward(q, k, v, arrays)


def _key(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch) -> Hashable:
    """All that a `Call` depends on. A repeated call spends most of its time here."""
    try:
        return (
            spec.key,
            name,
            lse,
            batch,
            is_grad_enabled(),
            are_deterministic_algorithms_enabled(),
            tf32(q),
            name and q.is_cpu and interpreting(),
            signature(q),
            signature(k),
            signature(v),
            spec.arrays and tuple(map(signature, spec.arrays)),
        )
    except (AttributeError, RuntimeError, TypeError):
        describe(spec, q, k, v, lse, batch)  # names the argument that is no plain tensor
        raise


def _bind(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch) -> Call:
    training = is_grad_enabled() and any(x.requires_grad for x in (q, k, v, *spec.arrays))
    problem, copied = torch_arrays.describe(spec, q, k, v, lse or training, batch)
    slots = differentiated(problem, [array.requires_grad for array in spec.arrays] if training else ())
    if tuning.on_first_use() and not capturing(q.device):
        _check_contents(problem, spec)
        tuning.tune_if_new(problem, spec.arrays, name, TorchRig(q.device), training=training, differentiated=slots)
    call = Call(problem, name, slots, copies=bool(copied), training=training)
    call.forward = on_device(problem, lambda: bind_forward(problem, name, training=training, differentiated=slots))
    return call


def backward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, residuals: dict[str, Tensor], name: str | None, batch: Batch
) -> Gradients:
    spec = seeded(spec, functools.partial(_known_seed, q.device))
    q, k, v = autocast(q, k, v)
    key = _key(spec, q, k, v, True, name, batch)
    if (call := _backward_calls.get(key)) is None:
        problem, _ = describe(spec, q, k, v, True, batch)
        call = _backward_calls.add(key, Call(problem, name, problem.differentiable))
    torch_arrays.check_tensors(residuals, q.device)
    check_residuals(call.problem, {label: torch_arrays.info(x) for label, x in residuals.items()})
    _check_contents(call.problem, spec)
    tensors = (q, k, v, residuals["out"], residuals["lse"], residuals["dout"], residuals.get("dlse"), *spec.arrays)
    dq, dk, dv, dsinks, *darrays = FirstGradients.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return Gradients(dq, dk, dv, dsinks, tuple(darrays))


def tune(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, backward: bool, batch: Batch
) -> None:
    spec = _with_any_seed(spec, q)
    problem, _ = describe(spec, q, k, v, lse, batch)
    if capturing(q.device):
        raise UnsupportedError("tune waits for the GPU, which a CUDA graph cannot capture. Call it before the capture.")
    _check_contents(problem, spec)
    try:
        tuning.tune(
            problem, spec.arrays, name, TorchRig(q.device), backward=backward, differentiated=learned(spec, problem)
        )
    finally:
        _calls.clear()
        _backward_calls.clear()


def describe(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, batch: Batch = None
) -> tuple[Problem, tuple[str, ...]]:
    q, k, v = autocast(q, k, v)
    return torch_arrays.describe(_with_any_seed(spec, q), q, k, v, lse, batch)


def learned(spec: Spec, problem: Problem) -> tuple[int, ...]:
    return tuple(slot for slot in problem.differentiable if spec.arrays[slot].requires_grad)


def devices() -> list[Device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = [torch.device(accelerator.type, n) for n in range(torch.accelerator.device_count())] if accelerator else []
    return [torch_arrays.device_of(device) for device in (*found, torch.device("cpu"))]


def _seed(device: torch.device, seed: int | Tensor | None) -> Tensor:
    """Neither way copies from the host, so a CUDA graph can capture both, and draws afresh on each replay."""
    if seed is None:
        return torch.empty((), dtype=torch.int64, device=device).random_()
    if isinstance(seed, int):
        return torch.full((), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)
    return seed


def _known_seed(device: torch.device, seed: int | Tensor | None) -> Tensor:
    if seed is None:
        raise SpecError("attention_backward needs the seed that the forward call's Dropout had. Give both calls one.")
    return _seed(device, seed)


def _with_any_seed(spec: Spec, q: Tensor) -> Spec:
    """For calls whose results nobody sees, which must leave torch's generator as it is."""
    return seeded(spec, lambda seed: _seed(q.device, 0 if seed is None else seed))


def _check_contents(problem: Problem, spec: Spec) -> None:
    if reads_contents(problem):
        check_contents(problem, lambda slot: spec.arrays[slot].tolist())
