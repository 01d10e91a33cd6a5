"""Swin's shifted-window attention, with its learned bias for each relative place in a window."""

from typing import Any

import torch
from torch import Tensor

from attnhub import Spec, attention, masks, scores

SIDE, SHIFT = 7, 3  # of a window


def relative_bias(s: Any, b: Any, h: Any, i: Any, j: Any, table: Any) -> Any:
    return s + table[h, i // SIDE - j // SIDE + SIDE - 1, i % SIDE - j % SIDE + SIDE - 1]


def to_windows(x: Tensor) -> Tensor:
    """`[b, height, width, ...]` to `[b, windows down, windows across, SIDE * SIDE, ...]`."""
    b, height, width, *rest = x.shape
    x = x.roll((-SHIFT, -SHIFT), (1, 2)).reshape(b, height // SIDE, SIDE, width // SIDE, SIDE, *rest)
    return x.transpose(2, 3).flatten(3, 4)


def from_windows(x: Tensor) -> Tensor:
    x = torch.unflatten(x, 3, (SIDE, SIDE)).transpose(2, 3)
    return x.flatten(3, 4).flatten(1, 2).roll((SHIFT, SHIFT), (1, 2))


def swin(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """q, k and v are `[b, height, width, h, d]`, and table is `[h, 2 * SIDE - 1, 2 * SIDE - 1]`."""
    # The shift wraps the first rows and columns around, into windows with pixels that are not their neighbours.
    rows, columns = (torch.arange(size, device=q.device) < SHIFT for size in q.shape[1:3])
    regions = to_windows((2 * rows[:, None] + columns)[None])
    spec = Spec(mask=masks.segments(regions), score=scores.custom(relative_bias, table))
    return from_windows(attention(spec, to_windows(q), to_windows(k), to_windows(v)))  # with three batch axes


def dense(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """Over the whole image, where a pixel sees those in its own cell of the shifted grid."""
    pixels = torch.cartesian_prod(*(torch.arange(size, device=q.device) for size in q.shape[1:3]))
    cells = (pixels - SHIFT) // SIDE
    down, across = (pixels[:, None] - pixels + SIDE - 1).clamp(0, 2 * SIDE - 2).unbind(-1)
    s = torch.einsum("bihd,bjhd->bhij", q.flatten(1, 2), k.flatten(1, 2)) / q.shape[-1] ** 0.5 + table[:, down, across]
    weights = s.where((cells[:, None] == cells).all(-1), -torch.inf).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v.flatten(1, 2)).reshape(v.shape)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = [(2, 14, 21, 3, 32)] * 3 + [(3, 2 * SIDE - 1, 2 * SIDE - 1)]
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    outs = swin(*inputs), dense(*inputs)
    found, wanted = ((out, *torch.autograd.grad(out.square().sum(), inputs)) for out in outs)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    print("The output and the gradients of q, k, v and the table match the dense computation.")


if __name__ == "__main__":
    main()
