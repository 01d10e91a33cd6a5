"""The calls that users make."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar, overload

from attnhub.dispatch.backend import Gradients
from attnhub.dispatch.naming import named
from attnhub.dispatch.report import Report, report
from attnhub.errors import SpecError
from attnhub.frameworks import framework_of
from attnhub.frameworks.batch import batch_of, copied_by_flattening, flatten, flatten_call, restore
from attnhub.spec.record import brief
from attnhub.spec.spec import Spec

A = TypeVar("A")


@overload
def attention(
    spec: Spec, q: A, k: A, v: A, *, return_lse: Literal[False] = ..., backend: str | None = ..., out: A | None = ...
) -> A: ...
@overload
def attention(
    spec: Spec, q: A, k: A, v: A, *, return_lse: Literal[True], backend: str | None = ..., out: A | None = ...
) -> tuple[A, A]: ...
@overload
def attention(
    spec: Spec, q: A, k: A, v: A, *, return_lse: bool, backend: str | None = ..., out: A | None = ...
) -> A | tuple[A, A]: ...
def attention(
    spec: Spec, q: Any, k: Any, v: Any, *, return_lse: bool = False, backend: str | None = None, out: Any = None
) -> Any:
    """Attention over torch tensors or JAX arrays, differentiable in q, k, v, sinks, bias and a score's float arrays.

    Args:
        spec: the layout, mask and the rest.
        q: `[b, sq, hq, d]` under the default layout. Dense layouts take any number of axes in place of b.
        k: `[b, sk, hk, d]`, where hk divides hq.
        v: `[b, sk, hk, d_v]`.
        return_lse: also return each row's natural log-sum-exp, `[b, hq, sq]` (`[hq, total]` under Packed).
        backend: runs both passes, or raises. By default the fastest is chosen for each.
        out: a torch tensor to hold the result, for a call without gradients. It may not overlap an input.

    Returns:
        out in q's layout, or (out, lse).

    Raises:
        SpecError: the call is wrong.
        UnsupportedError: the named backend cannot run it.
    """
    if type(spec) is not Spec:
        _not_a_spec(spec)
    framework = framework_of(q)
    if out is not None:
        attend = functools.partial(_attend, spec, q, k, v, bool(return_lse), named(backend))
        results = framework.attention_into(out, attend, spec, q, k, v)
    elif q.ndim == 4:  # the usual call, spared a few frames
        results = framework.attention(spec, q, k, v, bool(return_lse), named(backend), None)
    else:
        results = _attend(spec, q, k, v, bool(return_lse), named(backend))
    return results if return_lse else results[0]


def _attend(spec: Spec, q: Any, k: Any, v: Any, lse: bool, name: str | None) -> tuple[Any, Any]:
    if (batch := batch_of(spec, q)) is None:
        return framework_of(q).attention(spec, q, k, v, lse, name, None)
    results = framework_of(q).attention(*flatten_call(batch, spec, q, k, v), lse, name, batch)
    return restore(batch, results[0]), restore(batch, results[1])


def plan(spec: Spec, q: A, k: A, v: A, *, return_lse: bool = False, backend: str | None = None) -> Callable[..., Any]:
    """Checks and compiles a call ahead, and runs nothing. Gives a function that is called as `attention` is.

    That takes any batch size and lengths, and `backend` is its default. The arrays here may be shapes alone: torch's
    meta tensors, which stand for the current accelerator's, or `jax.ShapeDtypeStruct`. In torch, the backward pass is
    compiled too if one of them requires a gradient.
    """
    if type(spec) is not Spec:
        _not_a_spec(spec)
    return framework_of(q).plan(attention, spec, q, k, v, bool(return_lse), backend)


def attention_backward(
    spec: Spec, q: A, k: A, v: A, out: A, lse: A, dout: A, dlse: A | None = None, *, backend: str | None = None
) -> Gradients:
    """The gradients `(dq, dk, dv, dsinks, darrays)`, given an out and lse that may cover more keys than k holds.

    `darrays` holds those of the score's float arrays, in order, and then the bias's. Dropout needs its seed.
    """
    if type(spec) is not Spec:
        _not_a_spec(spec)
    residuals = {"out": out, "lse": lse, "dout": dout} | ({} if dlse is None else {"dlse": dlse})
    framework, batch = framework_of(q), batch_of(spec, q)
    call = flatten_call(batch, spec, q, k, v)
    residuals = {name: flatten(batch, name, x, 2 if name.endswith("lse") else 3) for name, x in residuals.items()}
    dq, dk, dv, dsinks, darrays = framework.backward(*call, residuals, named(backend), batch)
    return Gradients(restore(batch, dq), restore(batch, dk), restore(batch, dv), dsinks, darrays)


def explain(spec: Spec, q: A, k: A, v: A, *, return_lse: bool = False, backend: str | None = None) -> Report:
    """Reports who would run this call, who cannot, and why. Runs nothing."""
    if type(spec) is not Spec:
        _not_a_spec(spec)
    framework, batch = framework_of(q), batch_of(spec, q)
    problem, copied = framework.describe(*flatten_call(batch, spec, q, k, v), bool(return_lse), batch)
    copied = tuple(dict.fromkeys((*copied, *copied_by_flattening(batch, q=q, k=k, v=v))))
    return report(problem, named(backend), copied, framework.learned(spec, problem))


def tune(
    spec: Spec, q: A, k: A, v: A, *, return_lse: bool = False, backward: bool = True, backend: str | None = None
) -> Report:
    """Times every candidate for this call on q's device, and remembers the results for this and later processes.

    It runs on random arrays of its own, and reads only the shapes and dtypes of q, k and v. A candidate whose answer is
    wrong is not chosen afterwards. Functions that JAX has already compiled keep the choice that they made.

    Args:
        return_lse: as the call will be made.
        backward: also tune for training. False saves two thirds of the time.
        backend: times only this backend's candidates.

    Returns:
        What `explain` now says.
    """
    if type(spec) is not Spec:
        _not_a_spec(spec)
    framework, batch = framework_of(q), batch_of(spec, q)
    framework.tune(*flatten_call(batch, spec, q, k, v), bool(return_lse), named(backend), bool(backward), batch)
    return explain(spec, q, k, v, return_lse=return_lse, backend=backend)


def _not_a_spec(spec: object) -> NoReturn:
    raise SpecError(f"The first argument must be an attnhub.Spec, such as Spec(), got {brief(spec)}.")
