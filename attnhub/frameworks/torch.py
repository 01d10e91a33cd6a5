"""attention from torch: the cached call, autocast and autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, are_deterministic_algorithms_enabled, is_grad_enabled
from torch.amp.autocast_mode import is_autocast_available
from torch.compiler import is_dynamo_compiling

from attnhub.dispatch import tuning
from attnhub.dispatch.backend import Backward, Forward, Gradients
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.call import bind_backward, bind_forward
from attnhub.dispatch.capabilities import interpreting
from attnhub.errors import UnsupportedError
from attnhub.frameworks import torch_arrays
from attnhub.frameworks.torch_arrays import make_contiguous, make_readable, signature, tf32
from attnhub.frameworks.torch_private import any_autocast, forward_mode
from attnhub.frameworks.torch_rig import TorchRig, capturing
from attnhub.spec.check import check_residuals, for_backward, refuse_gradients
from attnhub.spec.expr import FALSE
from attnhub.spec.problem import Device, Problem
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec

_F = TypeVar("_F", bound=Callable[..., Any])


class _Call:
    """One exact call: these shapes, strides, numbers and switches."""

    def __init__(self, problem: Problem, name: str | None, *, copies: bool = False, training: bool = False) -> None:
        self.problem, self.name, self.copies, self.training = problem, name, copies, training
        self.reads_contents = _reads_contents(problem)
        self.forward: Forward
        self._backwards: BoundedCache[Backward] = BoundedCache(8)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        arrays: Sequence[Tensor],
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
    ) -> Gradients:
        if any_autocast() and _autocasting(q):
            with torch.autocast(q.device.type, enabled=False):
                return self.backward(q, k, v, arrays, out, lse, dout, dlse)
        # Saved-tensor hooks, such as offloading's, may hand back other strides than the forward pass saw.
        key = (dlse is None, *[(x.stride(), x.data_ptr() & 15) for x in (q, k, v, dout, *arrays)])
        run = self._backwards.get(key) or self._backwards.add(key, self._bind_backward(q, k, v, arrays, dout, dlse))
        dlse = None if dlse is None else make_contiguous(dlse)
        return run(q, k, v, arrays, make_contiguous(out), make_contiguous(lse), dout, dlse)

    def _bind_backward(
        self, q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor], dout: Tensor, dlse: Tensor | None
    ) -> Backward:
        large = (q, k, v, dout)
        q_info, k_info, v_info, dout_info = map(torch_arrays.info_when_readable, large)
        problem = self.problem.with_strides(q_info, k_info, v_info, [torch_arrays.info(array) for array in arrays])
        problem = for_backward(problem, dout_info, dlse=dlse is not None)
        run = _on_device(problem, lambda: bind_backward(problem, self.name))
        if all(map(torch_arrays.readable, large)):
            return run
        return lambda q, k, v, arrays, out, lse, dout, dlse: run(
            make_readable(q), make_readable(k), make_readable(v), arrays, out, lse, make_readable(dout), dlse
        )


_calls: BoundedCache[_Call] = BoundedCache()
_backward_calls: BoundedCache[_Call] = BoundedCache(64)


def attention(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None) -> Any:
    if is_dynamo_compiling():
        return torch.compiler.disable(attention)(spec, q, k, v, lse, name)  # type: ignore[no-untyped-call]
    if any_autocast() and _autocasting(q):
        q, k, v = _autocast(q, k, v)
        with torch.autocast(q.device.type, enabled=False):
            return attention(spec, q, k, v, lse, name)
    key = _key(spec, q, k, v, lse, name)
    call = _calls.get(key) or _calls.add(key, _bind(spec, q, k, v, lse, name))
    arrays = spec.arrays
    if call.reads_contents:
        _check_contents(call.problem, spec)
    if call.copies:
        q, k, v = make_readable(q), make_readable(k), make_readable(v)
    if call.training or forward_mode():
        return _Attention.apply(call, q, k, v, *arrays)  # type: ignore[no-untyped-call]
    return call.forward(q, k, v, arrays)


def _key(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None) -> Hashable:
    """All that a `_Call` depends on. A repeated call spends most of its time here."""
    try:
        return (
            spec.key,
            name,
            lse,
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
        describe(spec, q, k, v, lse)  # names the argument that is no plain tensor
        raise


def _bind(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None) -> _Call:
    training = is_grad_enabled() and any(x.requires_grad for x in (q, k, v, *spec.arrays))
    problem, copied = torch_arrays.describe(spec, q, k, v, lse or training)
    refuse_gradients(problem, [array.requires_grad for array in spec.arrays] if training else ())
    if tuning.on_first_use() and not capturing(q.device):
        _check_contents(problem, spec)
        tuning.tune_if_new(problem, spec.arrays, name, TorchRig(q.device), training=training)
    call = _Call(problem, name, copies=bool(copied), training=training)
    call.forward = _on_device(problem, lambda: bind_forward(problem, name, training=training))
    return call


def backward(spec: Spec, q: Tensor, k: Tensor, v: Tensor, residuals: dict[str, Tensor], name: str | None) -> Gradients:
    q, k, v = _autocast(q, k, v)
    key = _key(spec, q, k, v, True, name)
    call = _backward_calls.get(key) or _backward_calls.add(key, _Call(describe(spec, q, k, v, True)[0], name))
    torch_arrays.check_tensors(residuals, q.device)
    check_residuals(call.problem, {label: torch_arrays.info(x) for label, x in residuals.items()})
    _check_contents(call.problem, spec)
    tensors = (q, k, v, residuals["out"], residuals["lse"], residuals["dout"], residuals.get("dlse"), *spec.arrays)
    return Gradients(*_Gradients.apply(call, *tensors))  # type: ignore[no-untyped-call]


def tune(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool, name: str | None, backward: bool) -> None:
    problem, _ = describe(spec, q, k, v, lse)
    if capturing(q.device):
        raise UnsupportedError("tune waits for the GPU, which a CUDA graph cannot capture. Call it before the capture.")
    _check_contents(problem, spec)
    try:
        tuning.tune(problem, spec.arrays, name, TorchRig(q.device), backward=backward)
    finally:
        _calls.clear()
        _backward_calls.clear()


def describe(spec: Spec, q: Tensor, k: Tensor, v: Tensor, lse: bool) -> tuple[Problem, tuple[str, ...]]:
    q, k, v = _autocast(q, k, v)
    return torch_arrays.describe(spec, q, k, v, lse)


def devices() -> list[Device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = [torch.device(accelerator.type, n) for n in range(torch.accelerator.device_count())] if accelerator else []
    return [torch_arrays.device_of(device) for device in (*found, torch.device("cpu"))]


def _reads_contents(problem: Problem) -> bool:
    return problem.device.platform == "cpu" and problem.sequences.faulty is not FALSE


def _check_contents(problem: Problem, spec: Spec) -> None:
    if _reads_contents(problem):
        check_contents(problem, lambda slot: spec.arrays[slot].tolist())


def _autocasting(q: Tensor) -> bool:
    return is_autocast_available(q.device.type) and torch.is_autocast_enabled(q.device.type)


def _autocast(q: Tensor, *others: Tensor) -> list[Tensor]:
    """As for torch's SDPA: every float but float64 takes autocast's dtype."""
    if not _autocasting(q):
        return [q, *others]
    dtype = torch.get_autocast_dtype(q.device.type)
    casts = (torch.float16, torch.bfloat16, torch.float32)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in casts else x for x in (q, *others)]


def _on_device(problem: Problem, bind: Callable[[], _F]) -> _F:
    """Binds and runs with the tensors' GPU current, where there is a choice of GPUs."""
    if problem.device.platform not in ("cuda", "rocm") or torch.cuda.device_count() == 1:
        return bind()
    ordinal = problem.device.ordinal

    def on_device(function: Callable[..., Any], *args: Any) -> Any:
        if torch.cuda.current_device() == ordinal:
            return function(*args)
        with torch.cuda.device(ordinal):
            return function(*args)

    return functools.partial(on_device, on_device(bind))  # type: ignore[return-value]


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise UnsupportedError("attention has no forward-mode derivative.")


class _Attention(_FirstOrder):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor, *arrays: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = call.forward(q, k, v, arrays)
        ctx.call = call
        ctx.save_for_backward(q, k, v, out, lse, *arrays)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *arrays = ctx.saved_tensors
        call: _Call = ctx.call
        dout = torch.zeros_like(out) if dout is None else dout
        if is_grad_enabled():
            dq, dk, dv, dsinks = _Gradients.apply(call, q, k, v, out, lse, dout, dlse, *arrays)  # type: ignore[no-untyped-call]
        else:
            dq, dk, dv, dsinks = call.backward(q, k, v, arrays, out, lse, dout, dlse)
        return None, dq, dk, dv, *[dsinks if slot == call.problem.slots.sinks else None for slot in range(len(arrays))]


class _Gradients(_FirstOrder):
    """The backward pass as a node of the graph, so that a second derivative raises and is not silently zero."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, dout, dlse, *arrays = tensors
        return tuple(call.backward(q, k, v, arrays, out, lse, dout, dlse))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError("attention has no second derivative.")
