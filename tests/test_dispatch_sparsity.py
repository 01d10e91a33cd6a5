"""The share of tiles that `explain` says are visited."""

import pytest
import torch

import attnhub
from attnhub import Dense, Spec, masks


def explain(spec, tokens, b=1):
    x = torch.zeros(8).expand(b, tokens, 2, 8)
    return attnhub.explain(spec, x, x, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, i, j: j <= i,
        lambda b, h, i, j: (j <= i) & ((i - j < 100) | (j < 4)),
        lambda b, h, i, j: abs(i - j) < 300.0 * h + 1,
        lambda b, h, i, j: (j < 200 * b) & (i > 500),
    ],
)
def test_the_share_is_that_of_tiles_with_a_visible_pair(function):
    b, h, i, j = (torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate((2, 2, 1000, 1000)))
    tiles = torch.nn.functional.max_pool2d(function(b, h, i, j).expand(2, 2, -1, -1).float(), 128, ceil_mode=True)
    assert explain(Spec(mask=masks.custom(function)), 1000, b=2).tiles_visited == pytest.approx(tiles.mean().item())


def test_a_long_sequence_is_sampled():
    assert "visits   50% of the 128 x 128 tiles" in str(explain(Spec(mask=masks.causal()), 2**29))
    streaming = Spec(mask=masks.causal() & (masks.sliding_window(1024) | masks.prefix(4)))
    assert explain(streaming, 2**20).tiles_visited == pytest.approx(10 / 8192, rel=0.01)


@pytest.mark.parametrize(
    "spec",
    [
        Spec(),
        Spec(mask=masks.segments(torch.arange(9))),
        Spec(mask=masks.causal(), layout=Dense(lengths=torch.tensor([3]))),
    ],
)
def test_nothing_is_said_without_a_mask_or_where_arrays_decide(spec):
    report = explain(spec, 9)
    assert report.tiles_visited is None and "visits" not in str(report)
