"""attention from JAX: a custom_vjp around the backends, chosen while tracing."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from attnhub.dispatch import tuning
from attnhub.dispatch.backend import Gradients
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.call import bind_backward, bind_forward
from attnhub.dispatch.capabilities import interpreting
from attnhub.dispatch.offers import eligible
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks.jax_rig import JaxRig
from attnhub.spec.check import Context, check, check_residuals, for_backward, refuse_gradients
from attnhub.spec.problem import ArrayInfo, Device, Problem
from attnhub.spec.record import Array
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec

# The values of jax_default_matmul_precision under which XLA itself multiplies float32 as tf32 on a GPU.
_TF32 = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")

_calls: BoundedCache[tuple[Problem, Callable[..., Any]]] = BoundedCache(128)
_backward_calls: BoundedCache[Callable[..., Any]] = BoundedCache(64)


def attention(spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None) -> Any:
    q, k, v, *arrays = _arrays(spec, q=q, k=k, v=v)
    context = _context(q, lse)
    key = (spec.key, name, context, interpreting(), *[(x.shape, x.dtype) for x in (q, k, v, *arrays)])
    found = _calls.get(key)
    if found is None:
        problem = check(spec, _info(q), _info(k), _info(v), [_info(array) for array in arrays], context)
        eligible(problem, name)
        tune_first = _tuner(problem, name, q, arrays)
        found = _calls.add(key, (problem, jax.jit(_differentiable(problem, name, tune_first))))
    problem, function = found
    _check_contents(problem, arrays)
    return function(q, k, v, arrays)


def backward(spec: Spec, q: Array, k: Array, v: Array, residuals: dict[str, Array], name: str | None) -> Gradients:
    problem, _ = describe(spec, q, k, v, True)
    given = {label: _array(label, x) for label, x in residuals.items()}
    check_residuals(problem, {label: _info(x) for label, x in given.items()})
    q, k, v, *arrays = _arrays(spec, q=q, k=k, v=v)
    _check_contents(problem, arrays)
    problem = for_backward(problem, dlse="dlse" in given)
    key = (problem, name, interpreting())
    run = _backward_calls.get(key) or _backward_calls.add(key, jax.jit(_opaque(bind_backward(problem, name))))
    return Gradients(*run(q, k, v, arrays, given["out"], given["lse"], given["dout"], given.get("dlse")))


def describe(spec: Spec, q: Array, k: Array, v: Array, lse: bool) -> tuple[Problem, tuple[str, ...]]:
    q_info, k_info, v_info, *arrays = map(_info, _arrays(spec, q=q, k=k, v=v))
    return check(spec, q_info, k_info, v_info, arrays, _context(q, lse)), ()


def tune(spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None, backward: bool) -> None:
    problem, _ = describe(spec, q, k, v, lse)
    arrays = _arrays(spec)
    if _traced(arrays):
        raise SpecError("tune needs the contents of the spec's arrays, and these are traced. Call it outside jax.jit.")
    _check_contents(problem, arrays)
    try:
        tuning.tune(problem, arrays, name, JaxRig(_placement(q)), backward=backward)
    finally:
        _calls.clear()
        _backward_calls.clear()


def devices() -> list[Device]:
    return [_device(device) for device in jax.local_devices()]


def _tuner(problem: Problem, name: str | None, q: Array, arrays: Sequence[Array]) -> Callable[..., None]:
    """What ATTNHUB_TUNE asks for ahead of a choice. Only the trace shows whether the call is differentiated."""
    if not tuning.on_first_use() or _traced(arrays):
        return lambda training: None
    return functools.partial(tuning.tune_if_new, problem, jax.device_get(arrays), name, JaxRig(_placement(q)))


def _differentiable(problem: Problem, name: str | None, tune_first: Callable[..., None]) -> Callable[..., Any]:
    def results(out: Array, lse: Array | None) -> tuple[Array, Array | None]:
        return out, lse if "lse" in problem.features else None

    @jax.custom_vjp
    def attention(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array | None]:
        tune_first(training=False)
        return results(*bind_forward(problem, name, training=False)(q, k, v, arrays))

    def forward(q: CustomVJPPrimal, k: CustomVJPPrimal, v: CustomVJPPrimal, arrays: Sequence[CustomVJPPrimal]) -> Any:
        refuse_gradients(problem, [array.perturbed for array in arrays])
        tune_first(training=True)
        inputs = (q.value, k.value, v.value, [array.value for array in arrays])
        with_lse = dataclasses.replace(problem, features=problem.features | {"lse"})
        out, lse = _opaque(bind_forward(with_lse, name, training=True))(*inputs)
        return results(out, lse), (*inputs, out, lse)

    def backward(saved: tuple[Any, ...], cotangents: tuple[Any, Any]) -> Any:
        dout, dlse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
        dout = jnp.zeros(problem.out.shape, problem.out_dtype) if dout is None else dout
        run = _opaque(bind_backward(for_backward(problem, dlse=dlse is not None), name))
        dq, dk, dv, dsinks = run(*saved, dout, dlse)
        return dq, dk, dv, [dsinks if slot == problem.slots.sinks else None for slot in range(len(problem.arrays))]

    attention.defvjp(forward, backward, symbolic_zeros=True)
    return attention


def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps JAX from differentiating a backend's insides, so that all backends refuse alike."""
    wrapped = jax.custom_jvp(lambda *args: tuple(function(*args)))

    @wrapped.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError("attention has no second derivative.")

    return wrapped


def _arrays(spec: Spec, **inputs: Array) -> list[Array]:
    inputs |= {f"spec.arrays[{slot}]": array for slot, array in enumerate(spec.arrays)}
    return [_array(name, x) for name, x in inputs.items()]


def _array(name: str, x: Array) -> Array:
    if isinstance(x, jax.Array):
        return x
    if not isinstance(x, np.ndarray):
        raise SpecError(f"{name} must be a JAX array, as q is, got {type(x).__module__}.{type(x).__qualname__}.")
    held = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
    if x.dtype.kind in "iu" and not np.array_equal(held, x):
        raise SpecError(f"{name} holds integers that do not fit {held.dtype}, and jax_enable_x64 is off.")
    return held


def _info(x: Array) -> ArrayInfo:
    if not all(isinstance(size, int) for size in x.shape):
        raise UnsupportedError(f"Symbolic shapes such as {x.shape} are not supported.")
    return ArrayInfo.contiguous(tuple(x.shape), x.dtype.name)


def _traced(arrays: Sequence[Array]) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def _check_contents(problem: Problem, arrays: Sequence[Array]) -> None:
    if problem.device.platform == "cpu" and not _traced(arrays):
        check_contents(problem, lambda slot: arrays[slot].tolist())


def _context(q: Array, lse: bool) -> Context:
    flags = os.environ.get("XLA_FLAGS", "")
    deterministic = re.search(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1)?(\s|$)", flags, re.I)
    device = _device(_placement(q))
    tf32 = device.platform in ("cuda", "rocm") and jax.config.jax_default_matmul_precision in _TF32
    return Context("jax", device, lse, deterministic is not None, tf32)


def _placement(q: Array) -> Any:
    if not isinstance(q, jax.core.Tracer):
        return min(q.devices(), key=lambda device: device.id)
    default = jax.config.jax_default_device
    return jax.local_devices(backend=default)[0] if default is None or isinstance(default, str) else default


@functools.cache
def _device(device: Any) -> Device:
    if device.platform == "cpu":
        return Device("cpu", cores=os.cpu_count() or 1)
    if device.platform != "gpu":
        return Device(device.platform, device.device_kind)
    version = str(device.compute_capability)
    platform, arch = ("rocm", version) if version.startswith("gfx") else ("cuda", f"sm{version.replace('.', '')}")
    return Device(platform, device.device_kind, arch, device.core_count, device.local_hardware_id)
