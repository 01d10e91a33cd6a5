"""Checks attention on DTensors, in four gloo processes. Run as a script, with a folder in which they meet."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import attnhub
from attnhub import Dense, Dropout, Packed, Spec, SpecError, masks, scores

BATCH, TOKENS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def attend(q, k, v, sinks, bias, weights):
    spec = Spec(
        layout=Dense(lengths=torch.arange(q.shape[0]) + 2),
        mask=masks.causal(),
        sinks=sinks,
        bias=bias,
        score=scores.custom(lambda s, b, h, i, j, w: s * w[h] + w[(b + h + j) % 4], weights),
        dropout=Dropout(0.2, 7),
    )
    return attnhub.attention(spec, q, k, v, return_lse=True)


def whole_of(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def results(function, leaves):
    leaves = [x.detach().requires_grad_() for x in leaves]
    out, lse = whole_of(function(*leaves))
    return out, lse, *whole_of(torch.autograd.grad(out.square().sum() + lse.clamp(-9).sum(), leaves))


def matches(mesh, placements, *, hk=2, b=4, function=attend):
    """The sinks are a DTensor, and the other arrays are plain."""
    whole = [normal(b, 6, 4, 8), normal(b, 6, hk, 8), normal(b, 6, hk, 4), normal(4), normal(1, 4, 6, 6), normal(4) + 1]
    keys = [WHOLE if placement == HEADS and hk == 1 else placement for placement in placements]
    spread = [
        distribute_tensor(x, mesh, at) for x, at in zip(whole, (placements, keys, keys, [WHOLE] * 2), strict=False)
    ]
    torch.testing.assert_close(results(function, [*spread, *whole[4:]]), results(attend, whole))
    return [*spread, *whole[4:]]


def check(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=300), world_size=4, rank=rank)
    mesh = init_device_mesh("cpu", (2, 2))
    for placements, hk in (([BATCH, HEADS], 2), ([BATCH, BATCH], 2), ([WHOLE, HEADS], 1)):
        inputs = matches(mesh, placements, hk=hk)
        with CommDebugMode() as communication:
            out, _ = attend(*inputs)
        assert (communication.get_total_counts(), [*out.placements]) == (0, placements)
    matches(mesh, [TOKENS, BATCH], b=3)  # Neither can run in place.
    matches(mesh, [HEADS, HEADS])  # Each key head is needed by two ranks.
    matches(mesh, [BATCH, HEADS], function=torch.compile(attend, backend="aot_eager", fullgraph=True))

    x, packed = normal(9, 4, 8), Spec(layout=Packed(torch.tensor([0, 4, 9])))
    spread = distribute_tensor(x, mesh, [WHOLE, Shard(1)])
    torch.testing.assert_close(
        attnhub.attention(packed, *[spread] * 3).full_tensor(), attnhub.attention(packed, x, x, x)
    )
    with pytest.raises(SpecError, match="q is not"):
        attnhub.attention(packed, x, spread, spread)

    torch.manual_seed(rank)
    replicas = [torch.empty_like(x) for _ in range(4)]
    dist.all_gather(replicas, attnhub.attention(packed.replace(dropout=Dropout(0.5)), *[spread] * 3).full_tensor())
    assert all(replica.equal(replicas[0]) for replica in replicas)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.compile(lambda x: attnhub.attention(Spec(), x, x, x), backend="aot_eager")(normal(1, 1, 1, 1))  # imports once
    torch.multiprocessing.start_processes(check, (sys.argv[1],), nprocs=4, start_method="fork")
