"""Runs one pass on one device. Its operands are flat, and have a leading axis for each vmap around it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from attnhub.dispatch.call import bind_backward, bind_forward
from attnhub.frameworks.folded import Folded
from attnhub.spec.folding import fold
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import Array


@dataclasses.dataclass(frozen=True, repr=False)
class Pass:
    """Forward takes q, k, v and the spec's arrays, and gives out and perhaps lse.

    Backward takes those, out, lse, dout and perhaps dlse, and gives the gradients of the operands at `learned`.
    """

    problem: Problem
    name: str | None
    tf32: bool  # on a device that has it
    training: tuple[int, ...] | None = None  # if a backward pass follows, the arrays that it differentiates
    tune_first: Callable[[Pass], None] | None = None

    def __repr__(self) -> str:
        return f"{self.problem.layout}[{','.join(sorted(self.problem.features))}]"

    @property
    def learned(self) -> tuple[int, ...]:
        sinks = self.problem.slots.sinks
        return 0, 1, 2, *(3 + slot for slot in (sinks, *self.problem.differentiated) if slot is not None)

    def on(self, device: Device) -> Pass:
        tf32 = self.tf32 and self.problem.dtype == "float32" and device.is_gpu
        return self.of(dataclasses.replace(self.problem, device=device, tf32=tf32))

    def of(self, problem: Problem) -> Pass:
        return dataclasses.replace(self, problem=problem)

    def __call__(self, *operands: Array) -> list[Array]:
        return self._folded(operands) if operands[0].ndim > len(self.problem.q.shape) else self._run(operands)

    def _run(self, operands: Sequence[Array]) -> list[Array]:
        p, (q, k, v, *others) = self.problem, operands
        arrays, residuals = others[: len(p.arrays)], others[len(p.arrays) :]
        if p.which == "backward":
            dq, dk, dv, dsinks, darrays = bind_backward(p, self.name)(q, k, v, arrays, *[*residuals, None][:4])
            return [dq, dk, dv, *([] if p.slots.sinks is None else [dsinks]), *darrays]
        if self.tune_first is not None:
            self.tune_first(self)
        forward = bind_forward(p, self.name, training=self.training is not None, differentiated=self.training or ())
        return list(forward(q, k, v, arrays))[: 1 + ("lse" in p.features)]

    def _folded(self, operands: Sequence[Array]) -> list[Array]:
        p, count = self.problem, 3 + len(self.problem.arrays)
        folded, residuals = Folded(p, operands[:count], functools.partial(fold, p)), operands[count:]
        results = self.of(folded.whole)._run([*folded.qkv, *folded.arrays, *folded.residuals(residuals)])
        if p.which == "forward":
            return folded.results(*results)[: 1 + ("lse" in p.features)]
        if folded.sinks is not None:
            results.insert(3, folded.sink_gradients(*residuals))
        return [x.reshape(operands[n].shape) for x, n in zip(results, self.learned, strict=True)]
