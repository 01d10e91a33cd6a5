"""attention on DTensors. Shards of the batch and the heads run in place, and any other placement is gathered first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnhub.errors import SpecError
from attnhub.frameworks import torch_operators, torch_unwrapped
from attnhub.frameworks.torch_unwrapped import Site
from attnhub.spec.record import rebuild
from attnhub.spec.sharding import Axes, Factors
from attnhub.spec.text import from_text


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def forward(inputs: list[Any], lse: bool, *arguments: Any) -> list[Tensor]:
    """`arguments` are a Site's. A plain tensor among the inputs counts as the same on every rank."""
    site, mesh = Site(*arguments), inputs[0].device_mesh
    if any(isinstance(x, DTensor) and x.device_mesh != mesh for x in inputs):
        raise SpecError("q, k, v and the spec's arrays must lie on one device mesh.")
    factors = Factors(torch_unwrapped.example(site, inputs))
    parts, splits = _split(factors, inputs[0])

    def placements(axes: Axes, otherwise: Placement) -> list[Placement]:
        """An axis that has the major factor of the heads, but not the group, is needed whole by a group's ranks."""
        found = [[n for n, axis in enumerate(axes) if factor in axis] for factor in splits]
        return [
            Shard(at[0]) if at else otherwise if factor else Replicate()
            for factor, at in zip(splits, found, strict=True)
        ]

    def local(x: Any, axes: Axes) -> Tensor:
        whole = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh)
        # Ranks that all read an array each hold a part of its gradient.
        own = whole.redistribute(mesh, placements(axes, Replicate()))
        return own.to_local(grad_placements=placements(axes, Partial()))

    shards = [*map(local, inputs, (factors.q, factors.k, factors.k, *factors.arrays))]
    spec, batch, _ = from_text(site.text, site.integers, site.floats)
    shard = tuple(tuple(x.shape) for x in inputs), tuple(parts.items())
    site = torch_operators.site_of(rebuild(spec, ()), site.backend, batch, shard)
    results = torch_operators.forward([*shards, _firsts(factors, splits, inputs[0])], lse, site)
    return [
        DTensor.from_local(x, mesh, placements(axes, Replicate()))
        for x, axes in zip(results[: 1 + lse], (factors.q, factors.lse), strict=False)
    ]


def agreed(seed: Tensor, q: DTensor) -> Tensor:
    """One seed for all ranks, whatever their generators drew, so that replicas stay equal."""
    return DTensor.from_local(seed, q.device_mesh, [Partial("max")] * q.device_mesh.ndim).full_tensor()


def _split(factors: Factors, q: DTensor) -> tuple[dict[str, int], list[str | None]]:
    """Each factor's number of parts, and the factor that each of the mesh's axes splits, if any."""
    parts: dict[str, int] = dict.fromkeys(factors.sizes, 1)
    splits: list[str | None] = []
    for count, placement in zip(q.device_mesh.shape, q.placements, strict=True):
        axis = factors.q[placement.dim] if type(placement) is Shard else ()
        factor = next((factor for factor in axis if parts[factor] < factors.sizes[factor]), None)
        if factor is None or factor == "inner_batch" or factors.sizes[factor] % (parts[factor] * count):
            splits.append(None)
        else:
            splits.append(factor)
            parts[factor] *= count
    return parts, splits


def _firsts(factors: Factors, splits: Sequence[str | None], q: DTensor) -> Tensor:
    """This rank's first b and first h, made without a copy from the host, which a CUDA graph could not capture."""
    firsts, mesh = [], q.device_mesh
    for size, names in (
        (q.shape[0], ["batch"]),
        (factors.sizes["key_heads"] * factors.sizes["group"], ["key_heads", "group"]),
    ):
        first = 0
        for axis, factor in enumerate(splits):
            if factor in names:
                size //= mesh.size(axis)
                first += mesh.get_local_rank(axis) * size
        firsts.append(first)
    return torch.arange(2, dtype=torch.int32, device=q.device) * (firsts[1] - firsts[0]) + firsts[0]
