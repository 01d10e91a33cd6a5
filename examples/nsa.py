"""Native Sparse Attention: a gated sum of attention over compressed keys, selected blocks and a sliding window.

No array has sq x sk entries, except in the dense computation that checks the result.
"""

import math

import torch
from torch import Tensor

from attnhub import Spec, attention, masks

BLOCK = 16  # keys in each compressed or selected block
TOP = 4  # blocks that a query selects
WINDOW = 32
CHUNK = 64  # queries whose blocks are scored at once


def compress(x: Tensor) -> Tensor:
    """Each whole block's mean. The paper learns this map."""
    return torch.unflatten(x[:, : x.shape[1] // BLOCK * BLOCK], 1, (-1, BLOCK)).mean(2)


@torch.no_grad()
def select(q: Tensor, compressed_k: Tensor, lse: Tensor) -> Tensor:
    """`[b, hk, sq, TOP]`: each query's own block, and the earlier ones that its group of heads weighs most."""
    hk, d = compressed_k.shape[2:]
    blocks = torch.arange(compressed_k.shape[1], device=q.device)
    chosen = []
    for start in range(0, q.shape[1], CHUNK):
        chunk = torch.unflatten(q[:, start : start + CHUNK], 2, (hk, -1))
        own = torch.arange(start, start + chunk.shape[1], device=q.device)[:, None] // BLOCK
        s = torch.einsum("bihgd,bjhd->bhgij", chunk, compressed_k) / d**0.5
        weights = torch.exp(s - torch.unflatten(lse[..., start : start + CHUNK, None], 1, (hk, -1))).sum(2)
        best, indices = weights.where(blocks < own, -1).topk(TOP - 1)
        chosen.append(torch.cat([own.expand(*best.shape[:-1], 1), indices.where(best >= 0, -1)], -1))
    return torch.cat(chosen, 2)


def nsa(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    """q is `[b, s, hq, d]`, k and v are `[b, s, hk, d]`, and gates is `[b, s, hq, 3]`."""
    compressed_k = compress(k)
    coarse, lse = attention(Spec(mask=masks.compressed(BLOCK)), q, compressed_k, compress(v), return_lse=True)
    fine = attention(Spec(mask=masks.selected(select(q, compressed_k, lse), BLOCK) & masks.causal()), q, k, v)
    local = attention(Spec(mask=masks.sliding_window(WINDOW)), q, k, v)
    return (torch.stack([coarse, fine, local], -1) * gates.sigmoid()[..., None, :]).sum(-1)


def dense(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
    group = q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)

    def weigh(k: Tensor, keep: Tensor) -> Tensor:
        s = torch.einsum("bihd,bjhd->bhij", q, k) / math.sqrt(q.shape[-1])
        return s.where(keep, -1e30).softmax(-1) * keep

    j = torch.arange(q.shape[1], device=q.device)
    i, blocks = j[:, None], j[: len(j) // BLOCK]
    coarse = weigh(compress(k), (blocks + 1) * BLOCK - 1 <= i)
    importance = torch.unflatten(coarse, 1, (-1, group)).sum(2).repeat_interleave(group, 1)
    best = importance.where(blocks < i // BLOCK, -1).topk(TOP - 1).indices
    selected = (best[..., None] == j // BLOCK).any(-2) | (j // BLOCK == i // BLOCK)
    branches = (coarse, compress(v)), (weigh(k, selected & (j <= i)), v), (weigh(k, (j <= i) & (j > i - WINDOW)), v)
    outs = torch.stack([torch.einsum("bhij,bjhd->bihd", weights, values) for weights, values in branches])
    return torch.einsum("nbihd,bihn->bihd", outs, gates.sigmoid())


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = (2, 200, 8, 32), (2, 200, 2, 32), (2, 200, 2, 32), (2, 200, 8, 3)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    outs = nsa(*inputs), dense(*inputs)
    found, wanted = ((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outs)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    print("The output and the gradients of q, k, v and the gates match the dense computation.")


if __name__ == "__main__":
    main()
