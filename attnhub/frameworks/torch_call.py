"""One exact call from torch, bound to its kernels, and its nodes in autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from attnhub.dispatch.backend import Backward, Forward, Gradients
from attnhub.dispatch.bounded import BoundedCache
from attnhub.dispatch.call import bind_backward, by_slot
from attnhub.errors import UnsupportedError
from attnhub.frameworks import torch_arrays
from attnhub.frameworks.torch_arrays import autocasting, make_contiguous, make_readable
from attnhub.frameworks.torch_private import any_autocast
from attnhub.spec.check import for_backward
from attnhub.spec.expr import FALSE
from attnhub.spec.problem import Problem

_F = TypeVar("_F", bound=Callable[..., Any])


class Call:
    """One exact call: these shapes, strides, numbers and switches."""

    def __init__(
        self,
        problem: Problem,
        name: str | None,
        differentiated: tuple[int, ...],
        *,
        copies: bool = False,
        training: bool = False,
    ) -> None:
        self.problem, self.name, self.copies, self.training = problem, name, copies, training
        self.differentiated, self.reads_contents = differentiated, reads_contents(problem)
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
        if any_autocast() and autocasting(q):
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
        problem = for_backward(problem, dout_info, dlse=dlse is not None, differentiated=self.differentiated)
        run = on_device(problem, lambda: bind_backward(problem, self.name))
        if all(map(torch_arrays.readable, large)):
            return run
        return lambda q, k, v, arrays, out, lse, dout, dlse: run(
            make_readable(q), make_readable(k), make_readable(v), arrays, out, lse, make_readable(dout), dlse
        )


def reads_contents(problem: Problem) -> bool:
    return problem.device.platform == "cpu" and problem.sequences.faulty is not FALSE


def on_device(problem: Problem, bind: Callable[[], _F]) -> _F:
    """Binds and runs with the tensors' GPU current, where there is a choice of GPUs."""
    if problem.device.platform not in ("cuda", "rocm") or torch.cuda.device_count() == 1:
        return bind()
    ordinal = problem.device.ordinal

    def within(function: Callable[..., Any], *args: Any) -> Any:
        if torch.cuda.current_device() == ordinal:
            return function(*args)
        with torch.cuda.device(ordinal):
            return function(*args)

    return functools.partial(within, within(bind))  # type: ignore[return-value]


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise UnsupportedError("attention has no forward-mode derivative.")


class Attention(_FirstOrder):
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
        darrays: Sequence[Tensor]
        if is_grad_enabled():
            dq, dk, dv, dsinks, *darrays = FirstGradients.apply(call, q, k, v, out, lse, dout, dlse, *arrays)  # type: ignore[no-untyped-call]
        else:
            dq, dk, dv, dsinks, darrays = call.backward(q, k, v, arrays, out, lse, dout, dlse)
        return None, dq, dk, dv, *by_slot(call.problem, call.differentiated, dsinks, darrays)


class FirstGradients(_FirstOrder):
    """The backward pass as a node of the graph, so that a second derivative raises and is not silently zero."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, dout, dlse, *arrays = tensors
        dq, dk, dv, dsinks, darrays = call.backward(q, k, v, arrays, out, lse, dout, dlse)
        return dq, dk, dv, dsinks, *darrays

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise UnsupportedError("attention has no second derivative.")
