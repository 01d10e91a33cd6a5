"""attention from torch: finds or binds the exact call, and runs it."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhub.dispatch import tuning
from attnhub.dispatch.backend import Gradients
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.families import Bound
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks import torch_arrays
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.seeds import DROPOUT, seeded
from attnhub.frameworks.torch_arrays import Signature, autocast, autocasting, make_readable, signature
from attnhub.frameworks.torch_call import (
    Call,
    Facts,
    FirstGradients,
    apply_attention,
    backwards,
    describe_forward,
    forwards,
    reads_contents,
)
from attnhub.frameworks.torch_key import Described, Key, check_inputs, key_of
from attnhub.frameworks.torch_private import any_autocast, forward_mode
from attnhub.frameworks.torch_rig import TorchRig, capturing
from attnhub.spec.check import check_residuals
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
    key = key_of(spec, q, k, v, lse, name, batch)
    call = _calls.get(key) or _calls.add(key, Call(key, *(forwards.find(key) or _bind(key, spec, q, k, v, name))))
    copies, training, checks_contents, _ = call.facts
    if checks_contents:
        _check_contents(call.problem, spec)
    if copies:
        q, k, v = make_readable(q), make_readable(k), make_readable(v)
    if training or forward_mode():
        return apply_attention(call, q, k, v, *spec.arrays)
    return call.forward(q, k, v, spec.arrays)


def _bind(key: Key, spec: Spec, q: Tensor, k: Tensor, v: Tensor, name: str | None) -> Bound[Facts]:
    check_inputs(spec, q, k, v)
    if tuning.on_first_use() and not capturing(q.device):
        problem, facts = describe_forward(key)
        _check_contents(problem, spec)
        rig, slots = TorchRig(q.device), facts.differentiated
        tuning.tune_if_new(problem, spec.arrays, name, rig, training=facts.training, differentiated=slots)
    return forwards.bind(key, name)


def backward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, residuals: dict[str, Tensor], name: str | None, batch: Batch
) -> Gradients:
    spec = seeded(spec, functools.partial(_known_seed, q.device))
    q, k, v = autocast(q, k, v)
    key = key_of(spec, q, k, v, True, name, batch)
    if (call := _backward_calls.get(key)) is None:
        problem, _ = _describe(spec, q, k, v, True, batch)
        facts = Facts(False, True, reads_contents(problem), problem.differentiable)
        call = _backward_calls.add(key, Call(key, NotImplemented, facts, problem))
    torch_arrays.check_tensors(residuals, q.device)
    check_residuals(call.relative, {label: Signature(*signature(x)).info for label, x in residuals.items()})
    _check_contents(call.relative, spec)
    tensors = (q, k, v, residuals["out"], residuals["lse"], residuals["dout"], residuals.get("dlse"), *spec.arrays)
    dq, dk, dv, dsinks, *darrays = FirstGradients.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return Gradients(dq, dk, dv, dsinks, tuple(darrays))


def tune(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, backward: bool, batch: Batch
) -> None:
    spec = _with_any_seed(spec, q)
    problem, _ = _describe(spec, q, k, v, lse, batch)
    if capturing(q.device):
        raise UnsupportedError("tune waits for the GPU, which a CUDA graph cannot capture. Call it before the capture.")
    _check_contents(problem, spec)
    try:
        tuning.tune(
            problem, spec.arrays, name, TorchRig(q.device), backward=backward, differentiated=learned(spec, problem)
        )
    finally:
        forget()


def forget() -> None:
    """Drops every choice made so far."""
    for cache in (_calls, _backward_calls, forwards, backwards):
        cache.clear()


def describe(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, batch: Batch = None
) -> tuple[Problem, tuple[str, ...]]:
    return _describe(_with_any_seed(spec, q), q, k, v, lse, batch)


def _describe(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, batch: Batch) -> tuple[Problem, tuple[str, ...]]:
    q, k, v = autocast(q, k, v)
    check_inputs(spec, q, k, v)
    call = Described.of(key_of(spec, q, k, v, lse, None, batch))
    return call.problem(lse=lse), call.copied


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
