"""Runs an operator's tensors as one eager call: copies under vmap folded into the batch, or a DTensor's shard."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.dispatch.naming import from_variable
from attnhub.frameworks import torch_eager, torch_private
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.folded import Folded
from attnhub.frameworks.torch_arrays import without_autocast
from attnhub.frameworks.torch_key import Key, Origin, derive
from attnhub.spec.arguments import dtype_name
from attnhub.spec.check import Context
from attnhub.spec.expr import FALSE
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import rebuild
from attnhub.spec.sequences import check_contents
from attnhub.spec.spec import Spec
from attnhub.spec.text import from_text


class Site(NamedTuple):
    """A call less its tensors, as operators take it. Its tensors lead with `depth` axes, one for each vmap."""

    text: str  # of the Spec's key, the batch axes, and for a shard the whole's shapes and its parts
    integers: Sequence[int]
    floats: Sequence[float]
    backend: str | None
    depth: int


class _Call(NamedTuple):
    spec: Spec
    qkv: Sequence[Tensor]
    batch: Batch
    origin: Origin | None


_read = functools.lru_cache(maxsize=1024)(from_text)


@functools.lru_cache(maxsize=1024)
def _problem(spec: Key, batch: Batch, dtypes: tuple[torch.dtype, ...], origin: Origin) -> Problem:
    return derive(spec, origin, [*map(dtype_name, dtypes)], Context("torch", Device("meta"), batch=batch))


def example(site: Site, inputs: Sequence[Tensor]) -> Problem:
    """Checks one example's call, given q, k, v and the spec's arrays. Symbolic sizes count as what they now are."""
    hint = torch_private.hint
    spec, batch, shard = _read(site.text, tuple(map(hint, site.integers)), tuple(map(hint, site.floats)))
    shapes, parts = shard or (tuple(tuple(map(hint, x.shape[site.depth :])) for x in inputs), ())
    return _problem(spec, batch, tuple(x.dtype for x in inputs), Origin(shapes, parts))


def forward(site: Site, inputs: Sequence[Tensor], lse: bool) -> list[Tensor]:
    def run(call: _Call, with_lse: bool) -> list[Tensor]:
        spec, (q, k, v), batch, origin = call
        name = site.backend or from_variable()
        return [*torch_eager.forward(spec, q, k, v, with_lse, name, batch, origin)][: 1 + with_lse]

    def unwrapped() -> list[Tensor]:
        call, folded = _as_one(site, inputs)
        if folded is None:
            return run(call, lse)
        return folded.results(*run(call, lse or folded.sinks is not None))[: 1 + lse]

    return [x.contiguous() for x in without_autocast(inputs[0], unwrapped)]


def backward(
    site: Site, inputs: Sequence[Tensor], residuals: Sequence[Tensor], wanted: Sequence[bool], own: bool
) -> list[Tensor]:
    """The gradients of q, k, v and the wanted arrays."""

    def run(call: _Call, given: Sequence[Tensor], asked: Sequence[bool], own_residuals: bool) -> list[Any]:
        spec, qkv, batch, origin = call
        tensors, name = [*qkv, *given, None][:7], site.backend or from_variable()
        return torch_eager.backward(spec, tensors, tuple(asked), name, batch, origin, own_residuals)

    def unwrapped() -> list[Any]:
        call, folded = _as_one(site, inputs)
        if folded is None:
            return run(call, residuals, wanted, own)
        sinks = None if folded.sinks is None else example(site, inputs).slots.sinks
        asked = [wants and slot != sinks for slot, wants in enumerate(wanted)]
        found = run(call, folded.residuals(residuals), asked, own and folded.sinks is None)
        if sinks is not None and wanted[sinks]:
            found[3 + sinks] = folded.sink_gradients(*residuals)
        return found

    pairs = itertools.compress(
        zip(without_autocast(inputs[0], unwrapped), inputs, strict=False), (True, True, True, *wanted)
    )
    return [
        (gradient if gradient.shape == x.shape else gradient.reshape(x.shape)).contiguous() for gradient, x in pairs
    ]


def _as_one(site: Site, inputs: Sequence[Tensor]) -> tuple[_Call, Folded | None]:
    spec, batch, shard = _read(site.text, tuple(site.integers), tuple(site.floats))
    if not site.depth:
        return _Call(rebuild(spec, inputs[3:]), inputs[:3], batch, shard and Origin(*shard)), None
    p, (q, k, v, *arrays), dtypes = example(site, inputs), inputs, tuple(x.dtype for x in inputs)
    if q.is_cpu and p.sequences.faulty is not FALSE:
        _check_each(p, q.shape[: site.depth], arrays)
    for axis in range(site.depth if p.pages else 0):
        if k.stride(axis) == v.stride(axis) == 0:  # The examples share the pools, which must not be copied.
            k, v = k.narrow(axis, 0, 1), v.narrow(axis, 0, 1)
    shapes, parts = shard or (tuple(tuple(x.shape[site.depth :]) for x in inputs), ())
    folded = Folded(p, [q, k, v, *arrays], lambda copies: _problem(spec, batch, dtypes, Origin(shapes, parts, copies)))
    return _Call(rebuild(spec, folded.arrays), folded.qkv, batch, Origin(shapes, parts, folded.copies)), folded


def _check_each(p: Problem, axes: Sequence[int], arrays: Sequence[Tensor]) -> None:
    """So that an error speaks of one example's offsets and pages, not of the folded ones."""
    spread = [x.expand(*axes, *info.shape) for x, info in zip(arrays, p.arrays, strict=True)]
    for place in itertools.product(*map(range, axes)):
        check_contents(p, lambda slot, place=place: spread[slot][place].tolist())  # type: ignore[misc]
