"""attention from torch. A plain call runs at once, and one that something is watching goes through an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attnhub.dispatch import tuning
from attnhub.dispatch.backend import Gradients
from attnhub.dispatch.naming import named
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks import torch_arrays, torch_eager, torch_out, torch_plan, torch_private
from attnhub.frameworks.batch import Batch, batch_of, flatten_call
from attnhub.frameworks.seeds import DROPOUT, seeded
from attnhub.frameworks.torch_arrays import autocast, check_tensors, without_autocast
from attnhub.frameworks.torch_eager import RESIDUALS, forward
from attnhub.frameworks.torch_key import Described, check_inputs, key_of
from attnhub.frameworks.torch_private import any_autocast, dispatch_modes, transforming
from attnhub.frameworks.torch_rig import TorchRig, capturing
from attnhub.spec.layouts import is_paged
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import count_arrays
from attnhub.spec.spec import Spec

_SINKS, _BIAS = (1 + list(Spec().fields()).index(name) for name in ("sinks", "bias"))  # places in `Spec.key`


def attention(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch) -> Any:
    if (
        is_dynamo_compiling()
        or not type(q) is type(k) is type(v) is Tensor
        or q.is_meta
        or transforming()
        or dispatch_modes()
        or any_autocast()
        or spec.key[DROPOUT] is not None
    ):
        return _with_care(spec, q, k, v, lse, name, batch)
    return forward(spec, q, k, v, lse, name, batch)


def _with_care(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch) -> Any:
    if any_autocast():
        q, k, v = autocast(q, k, v, paged=is_paged(spec.key))
    if spec.key[DROPOUT] is not None:
        spec = seeded(spec, functools.partial(_seed, q))
    if not _needs_operator(q, k, v):
        return without_autocast(q, forward, spec, q, k, v, lse, name, batch)
    from attnhub.frameworks import torch_operators  # It imports Dynamo, which takes seconds.

    check_inputs(spec, q, k, v, wrapped=True)
    inputs, site = [q, k, v, *spec.arrays], torch_operators.site_of(spec, name, batch)
    if _distributed(q):
        from attnhub.frameworks import torch_sharding

        return [*torch_sharding.forward(inputs, lse, *site), None][:2]
    if any([_distributed(x) for x in inputs]):  # noqa: C419
        raise SpecError("k, v or one of the spec's arrays is a DTensor, and q is not. Make q one too.")
    return [*torch_operators.forward(inputs, lse, site), None][:2]


def _needs_operator(q: Tensor, *others: Any) -> bool:
    if is_dynamo_compiling() or q.is_meta or transforming() or (dispatch_modes() and torch_private.watched()):
        return True
    return any(type(x) is not Tensor and isinstance(x, Tensor) and not torch_private.is_plain(x) for x in (q, *others))


def _distributed(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")


def attention_into(out: Tensor, attend: Callable[[], Any], spec: Spec, q: Tensor, k: Tensor, v: Tensor) -> Any:
    inputs = [q, k, v, *spec.arrays]
    if not all([type(x) is Tensor for x in inputs]):  # noqa: C419
        check_inputs(spec, q, k, v, wrapped=True)
    return torch_out.write(out, attend, inputs, in_place=not _needs_operator(*inputs, out))


def plan(
    attend: Callable[..., Any], spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, backend: str | None
) -> Any:
    batch = batch_of(spec, q)
    spec, q, k, v = flatten_call(batch, _with_any_seed(spec, q), *autocast(q, k, v, paged=is_paged(spec.key)))
    check_inputs(spec, q, k, v)
    torch_plan.bind_ahead(key_of(spec, q, k, v, lse, named(backend), batch))
    return torch_plan.planned(attend, backend)


def backward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, residuals: dict[str, Tensor], name: str | None, batch: Batch
) -> Gradients:
    spec = seeded(spec, functools.partial(_known_seed, q))
    q, k, v = autocast(q, k, v, paged=is_paged(spec.key))
    first, last = count_arrays(spec.key[:_SINKS]), count_arrays(spec.key[: _BIAS + 1])
    wanted = [first <= n < last and isinstance(x, Tensor) and x.is_floating_point() for n, x in enumerate(spec.arrays)]
    if _needs_operator(q, k, v, *residuals.values()):
        from attnhub.frameworks import torch_operators

        check_inputs(spec, q, k, v, wrapped=True)
        check_tensors(residuals, q.device, wrapped=True)
        inputs, site = [q, k, v, *spec.arrays], torch_operators.site_of(spec, name, batch)
        if any([_distributed(x) for x in (*inputs, *residuals.values())]):  # noqa: C419
            raise UnsupportedError("attention_backward takes no DTensor. Give it each rank's local tensors.")
        found = torch_operators.backward(inputs, [*residuals.values()], wanted, site, own=False)
    else:
        found = torch_eager.backward(spec, [q, k, v, *map(residuals.get, RESIDUALS)], tuple(wanted), name, batch)
    dq, dk, dv, *others = [x for x in found if x is not None]
    dsinks, *darrays = [None, *others] if spec.key[_SINKS] is None else others
    return Gradients(dq, dk, dv, dsinks, tuple(darrays))


def tune(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, backward: bool, batch: Batch
) -> None:
    spec = _with_any_seed(spec, q)
    problem, _ = _describe(spec, q, k, v, lse, batch)
    if capturing(q.device):
        raise UnsupportedError("tune waits for the GPU, which a CUDA graph cannot capture. Call it before the capture.")
    torch_eager.check_spec_contents(problem, spec)
    try:
        tuning.tune(
            problem, spec.arrays, name, TorchRig(q.device), backward=backward, differentiated=learned(spec, problem)
        )
    finally:
        torch_eager.forget()


def describe(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, batch: Batch = None
) -> tuple[Problem, tuple[str, ...]]:
    return _describe(_with_any_seed(spec, q), q, k, v, lse, batch)


def _describe(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, batch: Batch) -> tuple[Problem, tuple[str, ...]]:
    q, k, v = autocast(q, k, v, paged=is_paged(spec.key))
    check_inputs(spec, q, k, v)
    call = Described.of(key_of(spec, q, k, v, lse, None, batch))
    return call.problem(lse=lse), call.copied


def learned(spec: Spec, problem: Problem) -> tuple[int, ...]:
    return tuple(slot for slot in problem.differentiable if spec.arrays[slot].requires_grad)


def devices() -> list[Device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = [torch.device(accelerator.type, n) for n in range(torch.accelerator.device_count())] if accelerator else []
    return [torch_arrays.device_of(device) for device in (*found, torch.device("cpu"))]


def _seed(q: Any, seed: int | Tensor | None) -> Tensor:
    """Neither way copies from the host, so a CUDA graph can capture both, and draws afresh on each replay."""
    if seed is None:
        drawn = torch.randint(2**62, (), device=q.device)
        if not _distributed(q):
            return drawn
        from attnhub.frameworks import torch_sharding

        return torch_sharding.agreed(drawn, q)
    if not isinstance(seed, (int, torch.SymInt)):
        return seed
    return torch.full((), seed if seed < 2**63 else seed - 2**64, dtype=torch.int64, device=q.device)


def _known_seed(q: Tensor, seed: int | Tensor | None) -> Tensor:
    if seed is None:
        raise SpecError("attention_backward needs the seed that the forward call's Dropout had. Give both calls one.")
    return _seed(q, seed)


def _with_any_seed(spec: Spec, q: Tensor) -> Spec:
    """For calls whose results nobody sees, which must leave torch's generator as it is."""
    return seeded(spec, lambda seed: _seed(q, 0 if seed is None else seed))
