"""Runs a pass on plain tensors: finds or binds the exact call, and launches it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnhub.dispatch import tuning
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.call import by_slot
from attnhub.dispatch.families import Bound
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.torch_arrays import Signature, check_tensors, make_readable, signature
from attnhub.frameworks.torch_call import (
    Call,
    Facts,
    apply_attention,
    backwards,
    describe_forward,
    forwards,
    gradients_of,
    reads_contents,
)
from attnhub.frameworks.torch_key import Described, Key, Origin, check_inputs, key_of
from attnhub.frameworks.torch_private import forward_mode
from attnhub.frameworks.torch_rig import TorchRig, capturing
from attnhub.spec.check import check_residuals, differentiated
from attnhub.spec.problem import Problem
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec

RESIDUALS = ("out", "lse", "dout", "dlse")

calls: BoundedCache[Call] = BoundedCache()
_backward_calls: BoundedCache[Call] = BoundedCache()


def forward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, batch: Batch, origin: Origin | None = None
) -> Any:
    key = key_of(spec, q, k, v, lse, name, batch, origin)
    call = calls.get(key) or calls.add(key, Call(key, *(forwards.find(key) or _bind(key, spec, q, k, v, name))))
    copies, training, checks_contents, _, _ = call.facts
    if checks_contents:
        check_spec_contents(call.problem, spec)
    if copies:
        q, k, v = (make_readable(x) if label in copies else x for label, x in zip("qkv", (q, k, v), strict=True))
    if training or forward_mode():
        return apply_attention(call, q, k, v, *spec.arrays)
    return call.forward(q, k, v, spec.arrays)


def _bind(key: Key, spec: Spec, q: Tensor, k: Tensor, v: Tensor, name: str | None) -> Bound[Facts]:
    check_inputs(spec, q, k, v)
    if tuning.on_first_use() and not capturing(q.device):
        problem, facts = describe_forward(key)
        check_spec_contents(problem, spec)
        rig, slots = TorchRig(q.device), facts.differentiated
        tuning.tune_if_new(problem, spec.arrays, name, rig, training=facts.training, differentiated=slots)
    return forwards.bind(key, name)


def backward(
    spec: Spec,
    tensors: Sequence[Any],
    wanted: tuple[bool, ...],
    name: str | None,
    batch: Batch,
    origin: Origin | None = None,
    own_residuals: bool = False,
) -> list[Tensor | None]:
    """From q, k, v, out, lse, dout and dlse, the gradients of q, k, v and the spec's arrays: at least those wanted."""
    q, k, v = tensors[:3]
    key = key_of(spec, q, k, v, True, name, batch, origin)
    residuals = {label: x for label, x in zip(RESIDUALS, tensors[3:], strict=True) if x is not None or label != "dlse"}
    check_tensors(residuals, q.device)
    whole_key = key, wanted, own_residuals, *[(x.shape, x.dtype) for x in residuals.values()]
    if (call := _backward_calls.get(whole_key)) is None:
        check_inputs(spec, q, k, v)
        problem = Described.of(key).problem(lse=True)
        facts = Facts((), True, reads_contents(problem), differentiated(problem, wanted), own_residuals)
        check_residuals(problem, {label: Signature(*signature(x)).info for label, x in residuals.items()})
        call = _backward_calls.add(whole_key, Call(key, NotImplemented, facts, problem))
    if call.facts.reads_contents:
        check_spec_contents(call.relative, spec)
    dq, dk, dv, dsinks, darrays = gradients_of(call, q, k, v, spec.arrays, *tensors[3:])
    return [dq, dk, dv, *by_slot(call.relative, call.facts.differentiated, dsinks, darrays)]


def check_spec_contents(problem: Problem, spec: Spec) -> None:
    if reads_contents(problem):
        check_contents(problem, lambda slot: spec.arrays[slot].tolist())


def forget() -> None:
    """Drops every choice made so far."""
    for cache in (calls, _backward_calls, forwards, backwards):
        cache.clear()
