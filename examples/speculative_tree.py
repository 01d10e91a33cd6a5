"""Speculative decoding: one call verifies a tree of draft tokens. Each sees the context, its ancestors and itself."""

from typing import Any

import torch
from torch import Tensor

from attnhub import Spec, attention, masks

PARENTS = [-1, 0, 0, 1, 1, 2, 3, 3]  # of each draft token; a parent comes before its children


def ancestry(parents: list[int]) -> Tensor:
    """`[n, n]`: whether the column's token is the row's, or one of its ancestors."""
    table = torch.eye(len(parents), dtype=torch.bool)
    for token, parent in enumerate(parents):
        if parent >= 0:
            table[token] |= table[parent]
    return table


def in_tree(b: Any, h: Any, i: Any, j: Any, table: Any, *, q_len: Any, kv_len: Any) -> Any:
    context = kv_len - q_len  # The draft's keys follow the context's.
    return (j < context) | table[i, j - context]


def verify(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q is the draft's, `[b, n, h, d]`. k and v are `[b, context + n, h, d]`."""
    return attention(Spec(mask=masks.custom(in_tree, ancestry(PARENTS).to(q.device))), q, k, v)


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Decodes each draft token alone, after its own path from the root."""
    context, outs = k.shape[1] - q.shape[1], []
    for token in range(len(PARENTS)):
        path = [token]
        while PARENTS[path[-1]] >= 0:
            path.append(PARENTS[path[-1]])
        seen = [*range(context), *(context + n for n in path)]
        s = torch.einsum("bhd,bjhd->bhj", q[:, token], k[:, seen]) / q.shape[-1] ** 0.5
        outs.append(torch.einsum("bhj,bjhd->bhd", s.softmax(-1), v[:, seen]))
    return torch.stack(outs, 1)


def main() -> None:
    torch.manual_seed(0)
    device, n = "cuda" if torch.cuda.is_available() else "cpu", len(PARENTS)
    print(masks.custom(in_tree, ancestry(PARENTS)).show(n, 4 + n))
    inputs = [torch.randn(2, tokens, 4, 32, device=device, requires_grad=True) for tokens in (n, 300 + n, 300 + n)]
    outs = verify(*inputs), dense(*inputs)
    found, wanted = ((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outs)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    print("The output and the gradients of q, k and v match the dense computation.")


if __name__ == "__main__":
    main()
