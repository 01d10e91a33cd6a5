"""attention as torch operators, for all that looks at a call before it runs: compile, export, torch.func, fake tensors.

An operator costs more host time than the rest of an eager call, so plain eager calls do not come this way.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnhub.frameworks import torch_private, torch_unwrapped
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.torch_call import FirstOrder
from attnhub.frameworks.torch_unwrapped import Site
from attnhub.spec.check import differentiated
from attnhub.spec.spec import Spec
from attnhub.spec.text import to_text

_SITE = "str text, SymInt[] integers, float[] floats, str? backend, int depth"
_library = torch.library.Library("attnhub", "DEF")  # type: ignore[no-untyped-call]
# inputs: q, k, v and the spec's arrays. forward gives out and perhaps lse. backward takes out, lse, dout and perhaps
# dlse, and gives the gradients of q, k, v and the arrays that are wanted. own is `Problem.own_residuals`.
for _schema in (
    f"forward(Tensor[] inputs, bool lse, {_SITE}) -> Tensor[]",
    f"backward(Tensor[] inputs, Tensor[] residuals, bool[] wanted, {_SITE}, *, bool own=False) -> Tensor[]",
):
    _library.define(_schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
_forward, _backward = torch.ops.attnhub.forward.default, torch.ops.attnhub.backward.default


def site_of(spec: Spec, name: str | None, batch: Batch, shard: tuple[Any, ...] | None = None) -> Site:
    integers: list[int] = []
    floats: list[float] = []
    return Site(to_text((spec.key, batch, shard), integers, floats), integers, floats, name, 0)


def forward(inputs: list[Tensor], lse: bool, site: Site) -> Any:
    if torch_private.transforming():
        return _differentiable_forward(inputs, lse or torch.is_grad_enabled(), *site)
    return _forward(inputs, lse or _training(inputs), *site)


def backward(
    inputs: list[Tensor], residuals: list[Tensor], wanted: list[bool], site: Site, *, own: bool
) -> list[Tensor | None]:
    """A gradient, or None, for each input."""
    run = _differentiable_backward if torch_private.transforming() else _backward
    found = iter(run(inputs, residuals, wanted, *site, own=own))
    return [next(found) if asked else None for asked in (True, True, True, *wanted)]


def _training(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([x.requires_grad for x in tensors])  # noqa: C419


class _Opaque:
    """Keeps torch.func from looking into a call's other arguments."""

    def __init__(self, site: Sequence[Any], lse: bool = True, wanted: Sequence[bool] = (), own: bool = False) -> None:
        self.site, self.lse, self.wanted, self.own = Site(*site), lse, [*wanted], own


class _Forward(FirstOrder):
    @staticmethod
    def forward(call: _Opaque, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_below_autograd(_forward, inputs, call.lse, *call.site))

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        ctx.call, *inputs = arguments
        ctx.save_for_backward(*inputs[:3], *[*results, None][:2], *inputs[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *arrays = ctx.saved_tensors
        inputs, site = [q, k, v, *arrays], ctx.call.site
        if lse is None:  # The call was exported without gradients.
            out, lse = forward(inputs, True, site)
        residuals = [out, lse, torch.zeros_like(out) if dout is None else dout, *([] if dlse is None else [dlse])]
        return None, *backward(inputs, residuals, [*ctx.needs_input_grad[4:]], site, own=True)

    @staticmethod
    def vmap(info: Any, places: tuple[Any, ...], call: _Opaque, *inputs: Tensor) -> tuple[Any, int]:
        stacked = _stacked(info.batch_size, inputs, places[1:], [False] * (len(inputs) - 3))
        return tuple(forward(stacked, call.lse, call.site._replace(depth=call.site.depth + 1)))[: 1 + call.lse], 0


class _Backward(FirstOrder):
    @staticmethod
    def forward(call: _Opaque, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = 3 + len(call.wanted)
        return tuple(
            _below_autograd(_backward, tensors[:inputs], tensors[inputs:], call.wanted, *call.site, own=call.own)
        )

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, results: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, places: tuple[Any, ...], call: _Opaque, *tensors: Tensor) -> tuple[Any, int]:
        """Each example gets its own gradient, even of an array that all share."""
        inputs, site = 3 + len(call.wanted), call.site._replace(depth=call.site.depth + 1)
        stacked = _stacked(info.batch_size, tensors, places[1:], [*call.wanted, *[True] * (len(tensors) - inputs)])
        gradients = backward(stacked[:inputs], stacked[inputs:], call.wanted, site, own=call.own)
        return tuple(x for x in gradients if x is not None), 0


def _stacked(size: int, tensors: Sequence[Tensor], places: Sequence[int | None], own: Sequence[bool]) -> list[Tensor]:
    """With the mapped axis first. It has size 1 where an array is shared, unless each example is to have its `own`."""
    return [
        x.expand(size if spread else 1, *x.shape) if place is None else x.movedim(place, 0)
        for x, place, spread in zip(tensors, places, (True, True, True, *own), strict=True)
    ]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _differentiable_forward(inputs: Sequence[Tensor], lse: bool, *site: Any) -> Any:
    """torch.func differentiates and maps a Function only where it stands in front of the operator."""
    return _Forward.apply(_Opaque(site, lse=lse), *inputs)  # type: ignore[no-untyped-call]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _differentiable_backward(
    inputs: Sequence[Tensor], residuals: Sequence[Tensor], wanted: list[bool], *site: Any, own: bool
) -> Any:
    return _Backward.apply(_Opaque(site, wanted=wanted, own=own), *inputs, *residuals)  # type: ignore[no-untyped-call]


def _forward_with_autograd(keys: Any, inputs: list[Tensor], *others: Any) -> Any:
    if _training(inputs) or torch_private.forward_mode():
        return [*_differentiable_forward(inputs, *others)]
    if torch_private.kernel_is_next(keys):  # A second trip through the dispatcher takes as long as the call itself.
        return _run_forward(inputs, *others)
    return _below_autograd(_forward, inputs, *others)


def _backward_with_autograd(
    keys: Any, inputs: list[Tensor], residuals: list[Tensor], *others: Any, own: bool = False
) -> Any:
    if _training([*inputs, *residuals]) or torch_private.forward_mode():
        return [*_differentiable_backward(inputs, residuals, *others, own=own)]
    if torch_private.kernel_is_next(keys):
        return _run_backward(inputs, residuals, *others, own=own)
    return _below_autograd(_backward, inputs, residuals, *others, own=own)


def _below_autograd(operator: Any, *arguments: Any, **keywords: Any) -> Any:
    with torch_private.below_autograd():
        return operator(*arguments, **keywords)


def _forward_shapes(inputs: list[Tensor], lse: bool, *site: Any) -> list[Tensor]:
    p, (q, _, v, *_) = torch_unwrapped.example(Site(*site), inputs), inputs
    *batch, first, second, _ = q.shape
    rows = (first, second) if p.layout == "bhsd" else (second, first)
    results = [((*q.shape[:-1], v.shape[-1]), p.out_dtype), ((*batch, *rows), p.lse.dtype)]
    return [q.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in results[: 1 + lse]]


def _backward_shapes(
    inputs: list[Tensor], residuals: list[Tensor], wanted: list[bool], *site: Any, own: bool = False
) -> list[Tensor]:
    differentiated(torch_unwrapped.example(Site(*site), inputs), wanted)
    return [x.new_empty(x.shape) for x in itertools.compress(inputs, (True, True, True, *wanted))]


def _run_forward(inputs: list[Tensor], lse: bool, *site: Any) -> list[Tensor]:
    if 0 in inputs[0].shape[: site[-1]]:  # a vmap over nothing
        return _forward_shapes(inputs, lse, *site)
    return torch_unwrapped.forward(Site(*site), inputs, lse)


def _run_backward(
    inputs: list[Tensor], residuals: list[Tensor], wanted: list[bool], *site: Any, own: bool = False
) -> list[Tensor]:
    if 0 in inputs[0].shape[: site[-1]]:
        return [x.zero_() for x in _backward_shapes(inputs, residuals, wanted, *site)]
    return torch_unwrapped.backward(Site(*site), inputs, residuals, wanted, own)


for _operator, _run, _with_autograd, _shapes in (
    (_forward, _run_forward, _forward_with_autograd, _forward_shapes),
    (_backward, _run_backward, _backward_with_autograd, _backward_shapes),
):
    _library.impl(_operator, _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _library.impl(_operator, _with_autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, _shapes, lib=_library)
    torch_private.never_compile(_run)
    torch_private.never_compile(_with_autograd)
