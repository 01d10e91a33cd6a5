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
from attnhub.dispatch.call import bind_backward, bind_forward, by_slot
from attnhub.dispatch.capabilities import interpreting
from attnhub.dispatch.offers import eligible
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.jax_rig import JaxRig
from attnhub.frameworks.seeds import seeded
from attnhub.spec.check import Context, check, check_residuals, differentiated, for_backward
from attnhub.spec.dropout import seed_words
from attnhub.spec.problem import ArrayInfo, Device, Problem
from attnhub.spec.record import Array
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec

# The values of jax_default_matmul_precision under which XLA itself multiplies float32 as tf32 on a GPU.
_TF32 = (None, "default", "high", "bfloat16", "tensorfloat32", "TF32_TF32_F32")

_calls: BoundedCache[tuple[Problem, Callable[..., Any]]] = BoundedCache(128)
_backward_calls: BoundedCache[Callable[..., Any]] = BoundedCache(64)


def attention(spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None, batch: Batch) -> Any:
    spec = seeded(spec, _seed)
    q, k, v, *arrays = _arrays(spec, q=q, k=k, v=v)
    context = _context(q, lse, batch)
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


def backward(
    spec: Spec, q: Array, k: Array, v: Array, residuals: dict[str, Array], name: str | None, batch: Batch
) -> Gradients:
    spec = seeded(spec, _seed)
    problem, _ = describe(spec, q, k, v, True, batch)
    given = {label: _array(label, x) for label, x in residuals.items()}
    check_residuals(problem, {label: _info(x) for label, x in given.items()})
    q, k, v, *arrays = _arrays(spec, q=q, k=k, v=v)
    _check_contents(problem, arrays)
    problem = for_backward(problem, dlse="dlse" in given, differentiated=problem.differentiable)
    key = (problem, name, interpreting())
    run = _backward_calls.get(key) or _backward_calls.add(key, jax.jit(_opaque(bind_backward(problem, name))))
    return Gradients(*run(q, k, v, arrays, given["out"], given["lse"], given["dout"], given.get("dlse")))


def describe(
    spec: Spec, q: Array, k: Array, v: Array, lse: bool, batch: Batch = None
) -> tuple[Problem, tuple[str, ...]]:
    spec = seeded(spec, _seed)
    q_info, k_info, v_info, *arrays = map(_info, _arrays(spec, q=q, k=k, v=v))
    return check(spec, q_info, k_info, v_info, arrays, _context(q, lse, batch)), ()


def learned(spec: Spec, problem: Problem) -> tuple[int, ...]:
    return problem.differentiable


def tune(spec: Spec, q: Array, k: Array, v: Array, lse: bool, name: str | None, backward: bool, batch: Batch) -> None:
    spec = seeded(spec, _seed)
    problem, _ = describe(spec, q, k, v, lse, batch)
    arrays = _arrays(spec)
    if _traced(arrays):
        raise SpecError("tune needs the contents of the spec's arrays, and these are traced. Call it outside jax.jit.")
    _check_contents(problem, arrays)
    try:
        tuning.tune(
            problem, arrays, name, JaxRig(_placement(q)), backward=backward, differentiated=learned(spec, problem)
        )
    finally:
        _calls.clear()
        _backward_calls.clear()


def devices() -> list[Device]:
    return [_device(device) for device in jax.local_devices()]


def _tuner(problem: Problem, name: str | None, q: Array, arrays: Sequence[Array]) -> Callable[..., None]:
    """What ATTNHUB_TUNE asks for ahead of a choice. Only the trace shows whether the call is differentiated."""
    if not tuning.on_first_use() or _traced(arrays):
        return lambda **_: None
    return functools.partial(tuning.tune_if_new, problem, jax.device_get(arrays), name, JaxRig(_placement(q)))


def _differentiable(problem: Problem, name: str | None, tune_first: Callable[..., None]) -> Callable[..., Any]:
    def results(out: Array, lse: Array | None) -> tuple[Array, Array | None]:
        return out, lse if "lse" in problem.features else None

    @jax.custom_vjp
    def attention(q: Array, k: Array, v: Array, arrays: Sequence[Array]) -> tuple[Array, Array | None]:
        tune_first(training=False)
        return results(*bind_forward(problem, name, training=False)(q, k, v, arrays))

    def forward(q: CustomVJPPrimal, k: CustomVJPPrimal, v: CustomVJPPrimal, arrays: Sequence[CustomVJPPrimal]) -> Any:
        slots = differentiated(problem, [array.perturbed for array in arrays])
        tune_first(training=True, differentiated=slots)
        inputs = (q.value, k.value, v.value, [array.value for array in arrays])
        with_lse = dataclasses.replace(problem, features=problem.features | {"lse"})
        out, lse = _opaque(bind_forward(with_lse, name, training=True, differentiated=slots))(*inputs)
        return results(out, lse), (dict.fromkeys(slots), *inputs, out, lse)  # A dict's keys stay static.

    def backward(saved: tuple[Any, ...], cotangents: tuple[Any, Any]) -> Any:
        dout, dlse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
        dout = jnp.zeros(problem.out.shape, problem.out_dtype) if dout is None else dout
        slots = tuple(saved[0])
        run = _opaque(bind_backward(for_backward(problem, dlse=dlse is not None, differentiated=slots), name))
        dq, dk, dv, dsinks, darrays = run(*saved[1:], dout, dlse)
        return dq, dk, dv, by_slot(problem, slots, dsinks, darrays)

    attention.defvjp(forward, backward, symbolic_zeros=True)
    return lambda *inputs: attention(*_varying_alike(inputs))


def _varying_alike(inputs: tuple[Any, ...]) -> Any:
    """Under shard_map, this makes JAX sum a replicated array's gradient over the shards that read it."""

    def axes(x: Array) -> Any:
        return jax.typeof(x).manual_axis_type.varying

    varying = frozenset().union(*map(axes, jax.tree.leaves(inputs)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(varying - axes(x)), to="varying"), inputs)


def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps JAX from differentiating a backend's insides, so that all backends refuse alike."""
    wrapped = jax.custom_jvp(lambda *args: tuple(function(*args)))

    @wrapped.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError("attention has no second derivative.")

    return wrapped


def _seed(seed: int | Array | None) -> Array:
    """An integer or a key as its low and high word. `jax.random.key(n)` is then the same seed as n."""
    if seed is None:
        raise SpecError("JAX has no global generator, so Dropout needs a seed: an integer, a 0-d array or a key.")
    if isinstance(seed, int):
        return np.array(seed_words(seed), np.int32)
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise SpecError(f"Dropout's seed holds keys of shape {list(seed.shape)}. Use one key.")
        words = jax.random.key_data(seed)
        seed = words if words.shape == (2,) else jax.random.bits(seed, (2,), jnp.uint32)
    return seed[::-1].astype(np.int32) if seed.shape == (2,) and seed.dtype == np.uint32 else seed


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


def _context(q: Array, lse: bool, batch: Batch) -> Context:
    flags = os.environ.get("XLA_FLAGS", "")
    deterministic = re.search(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1)?(\s|$)", flags, re.I)
    device = _device(_placement(q))
    tf32 = device.platform in ("cuda", "rocm") and jax.config.jax_default_matmul_precision in _TF32
    return Context("jax", device, lse, deterministic is not None, tf32, batch)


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
