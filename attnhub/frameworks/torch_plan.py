"""Binds a torch call ahead, and gives a function that recognises a repeated call without building its key."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from attnhub.dispatch import history, tuning
from attnhub.dispatch.naming import named
from attnhub.frameworks import torch_eager
from attnhub.frameworks.batch import batch_of
from attnhub.frameworks.seeds import DROPOUT
from attnhub.frameworks.torch_arrays import tf32
from attnhub.frameworks.torch_call import Call, apply_attention, forwards
from attnhub.frameworks.torch_key import Described, Key, key_of
from attnhub.frameworks.torch_private import (
    any_autocast,
    deterministic,
    dispatch_modes,
    forward_mode,
    is_plain,
    tensor_guard,
    transforming,
)
from attnhub.spec.problem import ArrayInfo
from attnhub.spec.spec import Spec


def bind_ahead(key: Key) -> None:
    """The call's own kernels, then those that serve it once its lengths vary. Meta tensors stand for a device's."""
    given = Described.of(key)
    if given.q.device.type == "meta":
        there = torch.empty(
            0, dtype=given.q.dtype, device=torch.accelerator.current_accelerator(check_available=True) or "cpu"
        )
        q, k, v, *arrays = (x._replace(device=there.device) for x in (given.q, given.k, given.v, *given.arrays))
        given = given._replace(q=q, k=k, v=v, arrays=tuple(arrays), tf32=tf32(there))
        key = tuple(given)
    for varying in (False, True):
        call = Call(key, *forwards.bind(key, given.name))
        problems = [call.relative]
        if call.facts.training:
            dout = ArrayInfo.contiguous(call.relative.out.shape, "").strides, 0
            stored = [(x.strides, x.misalignment) for x in (given.q, given.k, given.v, *given.arrays)]
            problems.append(call.bind_backward((False, *stored[:3], dout, *stored[3:]))[2])
        if not varying:
            if not tuning.on_first_use():  # That needs the contents, and waits for a call that is not yet bound.
                torch_eager.calls.add(key, call)
            for problem in problems:
                history.expect_many(problem)


class _Last(NamedTuple):
    state: Any
    same_tensors: Callable[..., bool]
    call: Any


def planned(attend: Callable[..., Any], default: str | None) -> Callable[..., Any]:
    """`attend` is `attnhub.attention`, which runs every call but the repeats of a plain one."""
    last, shapes = _Last(None, bool, None), None

    def attention(
        spec: Spec,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        return_lse: bool = False,
        backend: str | None = default,
        out: Tensor | None = None,
    ) -> Any:
        nonlocal last, shapes
        if is_dynamo_compiling() or out is not None or not (type(spec) is Spec and type(q) is Tensor):
            return attend(spec, q, k, v, return_lse=return_lse, backend=backend, out=out)
        tensors, (known, same_tensors, call) = (q, k, v, *spec.arrays), last
        # The guard covers autocast and torch.func too, since it compares the dispatch keys in force.
        state = (
            spec.key,
            return_lse,
            named(backend),
            is_grad_enabled(),
            deterministic(),
            q.dtype is torch.float32 and tf32(q),
        )
        unwatched = not (dispatch_modes() or forward_mode())
        if (
            state == known
            and unwatched
            and same_tensors(*tensors)
            and math.gcd(16, *map(Tensor.data_ptr, tensors)) == 16
        ):
            results = apply_attention(call, *tensors) if call.facts.training else call.forward(q, k, v, spec.arrays)
            return results if return_lse else results[0]
        results = attend(spec, q, k, v, return_lse=return_lse, backend=backend)
        before, shapes = shapes, (q.shape, k.shape)
        if shapes == before and unwatched and (call := _plain_call(spec, tensors, bool(return_lse), state[2])):
            last = _Last(state, tensor_guard(tensors), call)
        return results

    return attention


def _plain_call(spec: Spec, tensors: tuple[Tensor, ...], lse: bool, name: str | None) -> Call | None:
    """The call that has just run, if it needed nothing but its launch. The guard refuses a tensor given twice."""
    if any_autocast() or transforming() or spec.key[DROPOUT] is not None or batch_of(spec, tensors[0]) is not None:
        return None
    if len({*map(id, tensors)}) < len(tensors) or any(not is_plain(x) or x.data_ptr() & 15 for x in tensors):
        return None
    q, k, v = tensors[:3]
    call = torch_eager.calls.get(key_of(spec, q, k, v, lse, name, None))
    return None if call is None or call.facts.copies or call.facts.reads_contents else call
