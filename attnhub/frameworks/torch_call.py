"""One exact call from torch, bound to its kernels, and its nodes in autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from attnhub.dispatch.backend import Forward, Gradients
from attnhub.dispatch.call import by_slot, require_backward
from attnhub.dispatch.choice import Choice
from attnhub.dispatch.families import Bound, Families
from attnhub.errors import UnsupportedError
from attnhub.frameworks.torch_arrays import autocasting, make_contiguous, make_readable, without_autocast
from attnhub.frameworks.torch_key import Described, Key
from attnhub.frameworks.torch_private import any_autocast, forward_mode, plain_apply
from attnhub.spec.check import differentiated, for_backward
from attnhub.spec.expr import FALSE
from attnhub.spec.problem import Problem

_LAYOUTS = 8  # of the backward pass's inputs, that one call remembers


class Facts(NamedTuple):
    """What a call needs as it runs, none of which depends on its sizes."""

    copies: tuple[str, ...]  # of "q", "k" and "v"
    training: bool
    reads_contents: bool
    differentiated: tuple[int, ...]
    own_residuals: bool


def describe_forward(key: Key) -> tuple[Problem, Facts]:
    call = Described.of(key)
    problem = call.problem(lse=call.lse or call.training)
    slots = differentiated(problem, [array.requires_grad for array in call.arrays] if call.training else ())
    if call.training:
        require_backward(problem, call.name, slots)
    return problem, Facts(call.copied, call.training, reads_contents(problem), slots, own_residuals=True)


def _describe_backward(key: Key) -> tuple[Problem, bool]:
    """With whether some input must be copied."""
    forward, slots, own, (dlse, *stored) = key
    call = Described.of(forward)
    problem = call.problem(lse=True)
    out = call.q._replace(shape=problem.out.shape, dtype=getattr(torch, problem.out_dtype))
    q, k, v, dout, *arrays = (
        x._replace(strides=strides, misalignment=misalignment)
        for x, (strides, misalignment) in zip((call.q, call.k, call.v, out, *call.arrays), stored, strict=True)
    )
    problem = problem.with_strides(
        q.info_when_readable, k.info_when_readable, v.info_when_readable, [x.info for x in arrays]
    )
    copies = not all(x.readable for x in (q, k, v, dout))
    return for_backward(problem, dout.info_when_readable, dlse=dlse, differentiated=slots, own_residuals=own), copies


def _bind(problem: Problem, choice: Choice) -> Callable[..., Any]:
    """Binds and runs with the tensors' GPU current, where there is a choice of GPUs."""
    bind = choice.backend.forward if problem.which == "forward" else choice.backend.backward
    if not problem.device.is_gpu or torch.cuda.device_count() == 1:
        return bind(problem, choice.config)
    ordinal = problem.device.ordinal
    return functools.partial(_on_device, ordinal, _on_device(ordinal, bind, problem, choice.config))


def _on_device(ordinal: int, function: Callable[..., Any], *args: Any) -> Any:
    if torch.cuda.current_device() == ordinal:
        return function(*args)
    with torch.cuda.device(ordinal):
        return function(*args)


forwards = Families(describe_forward, _bind)
backwards = Families(_describe_backward, _bind)


class Call:
    """One exact call: these shapes, strides, numbers and switches. `relative` is its problem, but for the sizes."""

    __slots__ = ("_backwards", "_problem", "facts", "forward", "key", "relative")

    def __init__(self, key: Key, forward: Forward, facts: Facts, relative: Problem) -> None:
        self.key, self.forward, self.facts, self.relative = key, forward, facts, relative
        self._problem: Problem | None = None
        self._backwards: dict[Key, Bound[bool]] = {}

    @property
    def problem(self) -> Problem:
        if self._problem is None:
            self._problem = describe_forward(self.key)[0]
        return self._problem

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
        if any_autocast() and autocasting(q):
            return without_autocast(q, self.backward, q, k, v, arrays, out, lse, dout, dlse)
        # Saved-tensor hooks, such as offloading's, may hand back other strides than the forward pass saw.
        stored = (dlse is not None, *[(x.stride(), x.data_ptr() & 15) for x in (q, k, v, dout, *arrays)])
        run, copies, _ = self._backwards.get(stored) or self.bind_backward(stored)
        if copies:
            q, k, v, dout = map(make_readable, (q, k, v, dout))
        dlse = None if dlse is None else make_contiguous(dlse)
        gradients: Gradients = run(q, k, v, arrays, make_contiguous(out), make_contiguous(lse), dout, dlse)
        return gradients

    def bind_backward(self, stored: Key) -> Bound[bool]:
        key = self.key, self.facts.differentiated, self.facts.own_residuals, stored
        found = backwards.find(key) or backwards.bind(key, Described.of(self.key).name)
        if len(self._backwards) >= _LAYOUTS:
            self._backwards.clear()
        self._backwards[stored] = found
        return found


def reads_contents(problem: Problem) -> bool:
    return problem.device.platform == "cpu" and problem.sequences.faulty is not FALSE


class FirstOrder(torch.autograd.Function):
    """The forward pass overrides `backward`."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedError("attention has no second derivative.")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise UnsupportedError("attention has no forward-mode derivative.")


class Attention(FirstOrder):
    @staticmethod
    def forward(ctx: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, *arrays: Tensor) -> tuple[Tensor, Tensor | None]:
        out, lse = call.forward(q, k, v, arrays)
        ctx.call = call
        ctx.save_for_backward(q, k, v, out, lse, *arrays)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *arrays = ctx.saved_tensors
        call: Call = ctx.call
        dout = torch.zeros_like(out) if dout is None else dout
        dq, dk, dv, dsinks, darrays = gradients_of(call, q, k, v, arrays, out, lse, dout, dlse)
        return None, dq, dk, dv, *by_slot(call.relative, call.facts.differentiated, dsinks, darrays)


class FirstGradients(FirstOrder):
    """The backward pass as a node of the graph, so that a second derivative raises and is not silently zero."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, dout, dlse, *arrays = tensors
        dq, dk, dv, dsinks, darrays = call.backward(q, k, v, arrays, out, lse, dout, dlse)
        return dq, dk, dv, dsinks, *darrays


apply_attention, _apply_gradients = plain_apply(Attention), plain_apply(FirstGradients)


def gradients_of(call: Call, q: Tensor, k: Tensor, v: Tensor, arrays: Sequence[Tensor], *residuals: Any) -> Gradients:
    """`call.backward`, as a node of the graph if one is being recorded."""
    if not (is_grad_enabled() or forward_mode()):
        return call.backward(q, k, v, arrays, *residuals)
    dq, dk, dv, dsinks, *darrays = _apply_gradients(call, q, k, v, *residuals, *arrays)
    return Gradients(dq, dk, dv, dsinks, tuple(darrays))
