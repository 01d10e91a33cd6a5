"""What the conformance suite cannot see of `native` on a CPU: the work that it skips, and its rarer cuts."""

import math

import pytest
import torch

import attnhub
from attnhub import Dense, Packed, Paged, Spec, masks
from attnhub.backends.native import pieces

TOKENS = 1536
PLACES = torch.arange(TOKENS)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def results(backend, spec, *inputs):
    inputs = [x.clone().requires_grad_(not isinstance(spec.layout, Paged)) for x in inputs]
    out, lse = attnhub.attention(spec, *inputs, return_lse=True, backend=backend)
    return out, lse, torch.autograd.grad(out, inputs, out) if out.requires_grad else ()


def assert_agrees(spec, *inputs):
    torch.testing.assert_close(results("native", spec, *inputs), results("portable", spec, *inputs))


SPARSE = {
    "window": Spec(mask=masks.sliding_window(64)),
    "documents": Spec(mask=masks.causal() & masks.segments(PLACES // 100)),
    "union": Spec(mask=masks.sliding_window(64) | masks.prefix(4)),
    "key_padding": Spec(mask=masks.key_padding(PLACES % 8 == 3)),
    "array": Spec(mask=masks.array(PLACES[:, None] // 96 * 7 % 16 == PLACES // 96)),
    "rows": Spec(mask=masks.custom(lambda b, h, i, j: (i < 100) & (i % 2 == h))),
    "lengths": Spec(layout=Dense(kv_lengths=torch.tensor([128]))),
    "packed": Spec(layout=Packed(torch.tensor([0, 36, 36, TOKENS])), mask=masks.window(9, 0) | masks.prefix(2)),
}


@pytest.mark.parametrize("name", SPARSE)
def test_hidden_keys_are_left_out(name):
    spec = SPARSE[name]
    lead = (TOKENS,) if name == "packed" else (1, TOKENS)
    q, k = randn(*lead, 2, 4), randn(*lead, 1, 4)
    cut = pieces.Cutter(attnhub.explain(spec, q, k, k).problem).pieces(lambda slot: spec.arrays[slot].numpy())
    assert 0 < sum(len(PLACES[piece.queries]) * len(PLACES[piece.keys]) for piece in cut) <= TOKENS**2 / 5
    assert_agrees(spec, q, k, k.flip(-1))


def test_a_mask_too_large_to_hold_is_evaluated_in_parts(monkeypatch):
    monkeypatch.setattr(pieces, "_EVALUATED", 2000)
    x = randn(2, 21, 2, 4)
    assert_agrees(Spec(mask=masks.custom(lambda b, h, i, j: (i * j + b + h) % 3 == 0)), x, x, x)


@pytest.mark.parametrize("order", ["bshd", "bhsd"])
@pytest.mark.parametrize("sq", [1, 5])
def test_scattered_keys_are_gathered_from_pages(order, sq):
    layout = Paged(torch.arange(24).flip(0).view(2, 12), torch.tensor([83, 40]), order=order)
    q, k = (x if order == "bshd" else x.transpose(1, 2) for x in (randn(2, sq, 4, 4), randn(24, 7, 2, 4)))
    mask = masks.custom(lambda b, h, i, j: j % 16 == h) | masks.sliding_window(3)
    assert_agrees(Spec(layout=layout, mask=mask), q, k, k.flip(-1))


@pytest.mark.parametrize("shape", [(9, 9), (3, 1, 2, 9, 9), (1, 2, 1, 1, 9), (3, 2, 2, 9, 1)])
def test_a_bias_broadcasts_over_several_batch_axes_and_hides(shape):
    x, bias = randn(3, 2, 9, 2, 4), randn(*shape)
    assert_agrees(Spec(bias=bias.masked_fill(bias > 0.5, -1e9)), x, x, x)


def test_nan_in_a_bias_is_discarded_where_the_mask_hides_it():
    x = randn(1, 9, 2, 4)
    assert_agrees(Spec(mask=masks.causal(), bias=torch.full((9, 9), math.nan).triu(1)), x, x, x)


@pytest.mark.parametrize(("length", "backend"), [(1, "portable"), (64, "native")])
def test_only_very_short_sequences_are_left_to_portable(length, backend):
    x = torch.zeros(1024, 2, 16)
    assert attnhub.explain(Spec(layout=Packed(torch.arange(0, 1025, length))), x, x, x).forward == backend
