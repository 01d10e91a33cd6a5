"""attention from JAX: checks a call, and hands it to the primitives."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from attnhub.dispatch import tuning
from attnhub.dispatch.backend import Gradients
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.capabilities import interpreting
from attnhub.dispatch.naming import find, named
from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.jax_devices import described, placement
from attnhub.frameworks.jax_passes import Pass
from attnhub.frameworks.jax_primitives import run
from attnhub.frameworks.jax_rig import JaxRig
from attnhub.frameworks.seeds import seeded
from attnhub.spec.check import Context, check, check_residuals, for_backward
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
    key = (spec.key, name, context, _tf32(), interpreting(), *[(x.shape, x.dtype) for x in (q, k, v, *arrays)])
    found = _calls.get(key)
    if found is None:
        problem = check(spec, _info(q), _info(k), _info(v), [_info(array) for array in arrays], context)
        found = _calls.add(key, (problem, _jitted(problem, name, _tuner(problem, q, arrays))))
    problem, function = found
    _check_contents(problem, arrays)
    out, *rest = function(q, k, v, *arrays)
    return out, rest[0] if rest else None


def attention_into(out: Array, attend: Callable[[], Any], spec: Spec, q: Array, k: Array, v: Array) -> NoReturn:
    raise SpecError("JAX's arrays are immutable, so out= is for torch only.")


def plan(attend: Callable[..., Any], spec: Spec, q: Array, k: Array, v: Array, lse: bool, backend: str | None) -> Any:
    jitted = jax.jit(attend, static_argnames=("return_lse", "backend"))
    jitted.lower(spec, q, k, v, return_lse=lse, backend=named(backend)).compile()

    def planned(*call: Any, return_lse: bool = False, backend: str | None = backend, **others: Any) -> Any:
        return jitted(*call, return_lse=return_lse, backend=named(backend), **others)

    return planned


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
    key = (problem, name, _tf32(), interpreting())
    function = _backward_calls.get(key) or _backward_calls.add(key, _jitted(problem, name))
    dq, dk, dv, *others = function(q, k, v, *arrays, *given.values())
    return Gradients(dq, dk, dv, None if problem.slots.sinks is None else others.pop(0), tuple(others))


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
            problem, arrays, name, JaxRig(placement(q)), backward=backward, differentiated=learned(spec, problem)
        )
    finally:
        _calls.clear()
        _backward_calls.clear()


def devices() -> list[Device]:
    return [described(device) for device in jax.local_devices()]


def _jitted(problem: Problem, name: str | None, tune_first: Callable[[Pass], None] | None = None) -> Callable[..., Any]:
    if name is not None:
        find(name)
    step = Pass(problem, name, _tf32(), tune_first=tune_first)

    def attnhub(*operands: Array) -> list[Array]:
        return run(step, *operands)

    return jax.jit(attnhub)


def _tuner(checked: Problem, q: Array, arrays: Sequence[Array]) -> Callable[[Pass], None] | None:
    """What ATTNHUB_TUNE asks for ahead of a choice. It needs the device, and the contents of the pass's arrays."""
    if not tuning.on_first_use() or _traced(arrays):
        return None
    contents, rig = jax.device_get(arrays), JaxRig(placement(q))

    def tune_first(step: Pass) -> None:
        p, training = step.problem, step.training
        if p.device == checked.device and p.arrays == checked.arrays:
            tuning.tune_if_new(
                p, contents, step.name, rig, training=training is not None, differentiated=training or ()
            )

    return tune_first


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
    device = described(placement(q))
    tf32 = device.is_gpu and _tf32()
    has_float64 = jax.dtypes.canonicalize_dtype(float) == "float64"
    return Context("jax", device, lse, deterministic is not None, tf32, batch, has_float64)


def _tf32() -> bool:
    return jax.config.jax_default_matmul_precision in _TF32
