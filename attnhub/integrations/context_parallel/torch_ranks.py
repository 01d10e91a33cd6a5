"""A process group of torch.distributed. With NCCL, transfers run on a stream of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnhub.errors import SpecError, UnsupportedError
from attnhub.frameworks.torch_arrays import autocast
from attnhub.integrations.context_parallel.ranks import Arrival, Method, Option, T, refuse_mask_gradients
from attnhub.spec.record import brief


class Group:
    xp = torch

    def __init__(self, group: Any) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise SpecError("Context parallelism needs torch.distributed. Call init_process_group first.")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise SpecError(f"group must be a process group that this rank is in, or None, got {brief(group)}.")
        self._group, self._rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def inputs(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        return autocast(q, k, v)

    def repeat(self, turns: int, function: Callable[[int, T], T], state: T) -> T:
        for turn in range(turns):
            state = function(turn, state)
        return state

    def own(self, values: Sequence[int], turn: int = 0) -> int:
        return values[turn * self.size + self._rank]

    def select(self, options: Sequence[Option], turn: int, function: Callable[[Option, T], T], state: T) -> T:
        return function(options[self.own(range(len(options)), turn)], state)

    def narrow(self, x: Tensor, start: int, size: int) -> Tensor:
        return x.narrow(-1, start, size)

    def pass_on(self, arrays: Sequence[Tensor], hops: int) -> Arrival:
        if hops == 0:
            return lambda: list(arrays)
        sent = [x.contiguous() for x in arrays]
        received = [torch.empty_like(x) for x in sent]
        to, source = ((self._rank + n) % self.size for n in (hops, -hops))
        operations = [dist.P2POp(dist.isend, x, group=self._group, group_peer=to) for x in sent]
        operations += [dist.P2POp(dist.irecv, x, group=self._group, group_peer=source) for x in received]
        works = dist.batch_isend_irecv(operations)

        def arrival() -> list[Tensor]:
            while works:
                works.pop().wait()
            sent.clear()  # They had to outlive the transfer.
            return received

        return arrival

    def exchange(self, x: Tensor, split: int, join: int) -> Arrival:
        sent = x.unflatten(split, (self.size, x.shape[split] // self.size)).movedim(split, 0).contiguous()  # type: ignore[no-untyped-call]
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(received, sent, group=self._group, async_op=True)

        def arrival() -> Tensor:
            work.wait()
            return received.movedim(0, join).flatten(join, join + 1)

        return arrival

    def together(self, arrays: T) -> T:
        return arrays

    def differentiable(self, method: Method, inputs: Sequence[Tensor], sinks: bool) -> tuple[Tensor, Tensor | None]:
        refuse_mask_gradients([torch.is_grad_enabled() and x.requires_grad for x in inputs], sinks)
        results: tuple[Tensor, Tensor | None] = _Attention.apply(method, *inputs)  # type: ignore[no-untyped-call]
        return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, method: Method, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        out, lse, saved = method.forward(inputs)
        ctx.method, ctx.arrays, ctx.out = method, len(inputs) - 3, (out.shape, out.dtype)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("attention has no second derivative, so it takes no create_graph=True here.")
        saved, (shape, dtype) = ctx.saved_tensors, ctx.out
        dout = saved[-1].new_zeros(shape, dtype=dtype) if dout is None else dout
        with torch.autocast(dout.device.type, enabled=False):
            dq, dk, dv, dsinks = ctx.method.backward(saved, dout, dlse)
        return None, dq, dk, dv, *([None] * (ctx.arrays - 1) + [dsinks])[: ctx.arrays]
