"""Runs an operator's tensors as one eager call: copies under vmap folded into the batch, or a DTensor's shard."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnhub.dispatch.naming import from_variable
from attnhub.frameworks import torch_eager, torch_private
from attnhub.frameworks.batch import Batch
from attnhub.frameworks.torch_arrays import without_autocast
from attnhub.frameworks.torch_key import Key, Origin, derive
from attnhub.spec.arguments import dtype_name
from attnhub.spec.check import Context
from attnhub.spec.problem import Device, Problem
from attnhub.spec.record import rebuild
from attnhub.spec.text import from_text


class Site(NamedTuple):
    """A call less its tensors, as operators take it. Its tensors lead with `depth` axes, one for each vmap."""

    text: str  # of the Spec's key, the batch axes, and for a shard the whole's shapes and its parts
    integers: Sequence[int]
    floats: Sequence[float]
    backend: str | None
    depth: int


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
    def run(spec: Any, tensors: Sequence[Tensor], batch: Batch, origin: Origin | None) -> list[Tensor]:
        q, k, v = tensors
        return [*torch_eager.forward(spec, q, k, v, lse, site.backend or from_variable(), batch, origin)][: 1 + lse]

    return _unwrapped(run, site, inputs, (), None)


def backward(site: Site, inputs: Sequence[Tensor], residuals: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    """The gradients of q, k, v and the wanted arrays."""

    def run(spec: Any, tensors: Sequence[Any], batch: Batch, origin: Origin | None) -> list[Any]:
        found = torch_eager.backward(
            spec, [*tensors, None][:7], tuple(wanted), site.backend or from_variable(), batch, origin
        )
        return [*itertools.compress(found, (True, True, True, *wanted))]

    return _unwrapped(run, site, inputs, residuals, [*itertools.compress(inputs, (True, True, True, *wanted))])


def _unwrapped(
    run: Callable[..., list[Tensor]],
    site: Site,
    inputs: Sequence[Tensor],
    residuals: Sequence[Tensor],
    learned: Sequence[Tensor] | None,
) -> list[Tensor]:
    spec, batch, shard = _read(site.text, tuple(site.integers), tuple(site.floats))
    origin = shard and Origin(*shard)
    if not site.depth:
        results = without_autocast(inputs[0], run, rebuild(spec, inputs[3:]), [*inputs[:3], *residuals], batch, origin)
        return [x.contiguous() for x in results]

    p, depth, axes = example(site, inputs), site.depth, tuple(inputs[0].shape[: site.depth])
    leading = tuple(tuple(x.shape[:depth]) for x in inputs[3:])
    if p.layout == "packed" or p.pages or (p.slots.sinks is not None and math.prod(leading[p.slots.sinks]) > 1):
        # Kernels take one set of sinks, and packed or paged copies would need their offsets or tables rewritten.
        each = [
            _unwrapped(
                run,
                site._replace(depth=depth - 1),
                _copy(inputs, n),
                _copy(residuals, n),
                learned and _copy(learned, n),
            )
            for n in range(axes[0])
        ]
        results = [torch.stack(copies) for copies in zip(*each, strict=True)]
        return results if learned is None else [x.sum_to_size(y.shape) for x, y in zip(results, learned, strict=True)]

    origin = (origin or Origin(tuple(tuple(x.shape[depth:]) for x in inputs), ()))._replace(axes=axes, leading=leading)
    whole = _problem(spec, batch, tuple(x.dtype for x in inputs), origin)
    arrays = [
        (x.expand(*axes, -1) if slot in (p.slots.lengths, p.slots.kv_lengths) else x).reshape(info.shape)
        for slot, (x, info) in enumerate(zip(inputs[3:], whole.arrays, strict=True))
    ]
    flat = [x.flatten(0, depth) for x in (*inputs[:3], *residuals)]
    results = without_autocast(inputs[0], run, rebuild(spec, arrays), flat, batch, origin)
    shapes = [x.shape for x in learned] if learned else [(*axes, *x.shape) for x in (p.out, p.lse)]
    return [x.reshape(shape).contiguous() for x, shape in zip(results, shapes, strict=False)]


def _copy(tensors: Sequence[Tensor], n: int) -> list[Tensor]:
    """An axis of size 1 is one that all copies share."""
    return [x[min(n, len(x) - 1)] for x in tensors]
